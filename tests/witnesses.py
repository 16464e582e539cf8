"""Stages that write down what their process trained on. As a script, it is a hurried command."""

import hashlib
import json
import sys
from pathlib import Path

import pytest
from toys import hurry

import controllers
from controllers import continuous, finetune
from worldmodel.dynamics.training import FitModel
from worldmodel.pipeline.cli import main


class Witness:
    def on_train_start(self):
        super().on_train_start()
        self._seen = {"weights": [], "losses": [], "sizes": set(), "groups": set()}

    def on_train_batch_end(self, outputs, *others):
        super().on_train_batch_end(outputs, *others)
        weights = b"".join(p.detach().numpy().tobytes() for p in self.parameters())
        self._seen["weights"].append(hashlib.sha256(weights).hexdigest())
        self._seen["losses"].append(float(outputs["loss"]))

    def on_train_end(self):
        path = Path(f"{type(self).__name__.lower()}-{self.global_rank}.json")
        path.write_text(json.dumps(self._seen, default=sorted))
        super().on_train_end()


class Model(Witness, FitModel):
    def prepare(self, *logs):
        super().prepare(*logs)
        self.learner.encoder.register_forward_pre_hook(self.note)

    def note(self, _, batches):
        self._seen["sizes"].add(batches[0].n_rows)
        self._seen["groups"].update(batches[0].group.tolist())


class Controller(Witness, controllers.DoubleDQN):
    def on_train_end(self):
        self._seen["sizes"].add(len(self.imagination.latest.action))
        super().on_train_end()


class Finetune(Witness, finetune.FineTune):
    pass


class Cpo(Witness, controllers.CPO):
    pass


class Backprop(Witness, continuous.Backprop):
    pass


if __name__ == "__main__":
    hurry(patch := pytest.MonkeyPatch())
    patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    sys.exit(main())
