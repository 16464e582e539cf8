"""What both the training stages and `evaluate` make from the logs."""

import torch

from evaluation.annotations import Notes
from worldmodel.dynamics.model import WorldModel
from worldmodel.guardian import Guard, Guardian
from worldmodel.logs.reading import Logs
from worldmodel.logs.splits import Splits
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.fitting import Fitting


def fit_model(fitting: Fitting, logs: Logs, splits: Splits) -> WorldModel:
    train, validation = (logs.episodes.select(splits.of(name)) for name in ("train", "validation"))
    with torch.enable_grad():
        fitting.module.prepare(logs.schema, train, validation)
        fitting.fit()
    return fitting.module.model.eval()


def fit_guard(config: Config, logs: Logs) -> Guard:
    if config.guard.kind == "none":
        return Guard(logs.rulebook)
    train, held_out = (logs.split(n).within(config.data.horizon) for n in ("train", "validation"))
    return Guard(logs.rulebook, Guardian.fit(config.guard, logs.schema, train, held_out))


def notes_of(config: Config, logs: Logs, is_given: bool) -> Notes | None:
    if logs.annotations is None:
        return None
    follow = config.data.annotations_follow or ("target" if is_given else "logged")
    how = config.evaluate
    return Notes(
        logs.annotations, follow == "logged", how.impute_annotations, how.trust_annotations
    )
