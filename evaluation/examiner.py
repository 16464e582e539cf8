"""What evaluation has to learn before it reads the test split."""

import torch

from evaluation.behaviour import behaviour, calibrate
from evaluation.evidence import Evidence
from evaluation.fqe import fit_q
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.reading import Logs
from worldmodel.networks import ActionValues
from worldmodel.rule import Rule


class Examiner:
    """Fits action values and calibrates the behaviour model, on train and validation.

    The values start from the controller's `critic`, and the logs then correct them.
    """

    @torch.no_grad()
    def __init__(
        self, model: WorldModel, rule: Rule, critic: ActionValues, logs: Logs, discount: float
    ) -> None:
        self.model, self.rule, self.discount = model, rule, discount
        self.calibration = calibrate(Beliefs.of(model, logs.split("validation"), discount))
        seen = Beliefs.of(model, logs.split("train", "validation"), discount)
        self.q = fit_q(seen, seen.apply(rule), critic, "policy Q")
        self.logged_q = fit_q(seen, seen.practice, critic, "logged Q")

    @torch.no_grad()
    def evidence(self, held_out: Episodes, annotations_follow_logged: bool = True) -> Evidence:
        logs = Beliefs.of(self.model, held_out, self.discount)
        return Evidence(
            logs,
            policy=logs.apply(self.rule),
            behaviour=behaviour(logs, self.calibration),
            q=logs.apply(self.q),
            logged_q=logs.apply(self.logged_q),
            annotations_follow_logged=annotations_follow_logged,
        )
