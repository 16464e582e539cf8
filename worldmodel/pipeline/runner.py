"""Decide which stages to run, refuse what would mix or lose results, and run them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import controllers
from controllers import Controller, continuous
from controllers.audit import SUPPORT
from evaluation.report import summary
from worldmodel.errors import InputError
from worldmodel.logs.given import PolicyFunction
from worldmodel.logs.reading import Logs
from worldmodel.pipeline import sources
from worldmodel.pipeline.base_stages import BaseStages
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.continuous_stages import ContinuousStages
from worldmodel.pipeline.fitting import CONTINUOUS_MODULES, MODULES, check_sections
from worldmodel.pipeline.folder import STAGES, RunFolder
from worldmodel.pipeline.stages import Stages
from worldmodel.pipeline.team import Team
from worldmodel.safety import GuardConfig
from worldmodel.storage import read_json

NEEDS = {
    "controller": ("model", "fit-model"),
    "finetune": ("controller", "fit-controller"),
    "evaluate": ("controller", "fit-controller"),
}
FEWEST_GROUPS = 3
UNGUARDED = {
    "constraints": {},
    "rules": {},
    "guard": GuardConfig(kind="none").model_dump(exclude_none=True),
}
"""What a folder that does not record these sections was trained with."""
BUILT_IN = {
    f"{module.__module__}.{module.__name__}"
    for module in (
        *(default for _, default in (*MODULES.values(), *CONTINUOUS_MODULES.values())),
        *(getattr(own, name) for own in (controllers, continuous) for name in own.__all__),
    )
}


def run_stages(
    config: Config,
    out: Path,
    only: str | None = None,
    overwrite: bool = False,
    frame: Any = None,
    policy: PolicyFunction | None = None,
) -> str:
    """Run one stage, or all that are unfinished. Returns what to tell the user."""
    folder = RunFolder(out)
    if config.seed is None:
        config = config.model_copy(update={"seed": folder.record().get("seed", 0)})
    fittings = check_sections(config, out)
    team = Team((fitting.trainer for fitting in fittings.values()), config.source)
    logs = sources.read(config, frame)
    given = sources.given_policy(config, logs, policy)
    _refuse_unlearnable(config, logs, given is not None)
    resolved = config.model_dump(exclude_none=True, exclude={"provenance"})
    resolved |= {stage: fitting.resolved for stage, fitting in fittings.items()}
    if frame is not None:
        resolved["data"].pop("path", None)
    kind = ContinuousStages if config.data.is_continuous else Stages
    stages = kind(config, logs, fittings, out, resolved, given)
    data_hash = logs.digest()
    if not team.leads:
        _follow(stages, team.orders(), data_hash)
        return ""

    with folder.locked():
        plans = isinstance(fittings["controller"].module, Controller | continuous.Backprop)
        todo = _to_run(folder, only, overwrite, given is not None, plans)
        kept = [s for s in folder.finished() if STAGES.index(s) < STAGES.index(todo[0])]
        if kept:
            record = UNGUARDED | folder.record()
            relied_on = [] if only else kept
            # A folder may name only our own classes. Any other must come from the config.
            if only == "finetune":
                relied_on = [s for s in kept if record[s]["class_path"] not in BUILT_IN]
            if "controller" in kept and "guard" not in config.model_fields_set:
                resolved["guard"] = record["guard"]
            _refuse_changes(folder, record, resolved, data_hash, relied_on, "controller" in kept)
            resolved |= {stage: record[stage] for stage in kept}
        for stage in todo:
            seed = (config.seed or 0) * len(STAGES) + STAGES.index(stage)
            if stage in fittings:
                fittings[stage].checkpoint = folder.checkpoint(stage, resolved, data_hash)
                if fittings[stage].trainer.world_size > 1:
                    team.tell((stage, seed, resolved, fittings[stage].checkpoint, data_hash))
            with folder.writing(stage, resolved, data_hash) as scratch:
                stages.run(stage, seed, scratch)
    team.dismiss()
    if "evaluate" not in todo:
        return f"Finished {out / todo[-1]}"
    return f"{summary(read_json(out / 'results.json'))}\nReport: {out / 'report.html'}"


def _follow(stages: BaseStages, orders: Iterator[Any], data_hash: str) -> None:
    """Train beside the first process. What this one would save is the same, and is dropped."""
    for stage, seed, resolved, checkpoint, first_hash in orders:
        if (first_hash, resolved["seed"]) != (data_hash, stages.config.seed):
            raise InputError("The processes have different logs or seeds. Give each the same.")
        stages.resolved, stages.fittings[stage].checkpoint = resolved, checkpoint
        with tempfile.TemporaryDirectory() as scratch:
            stages.run(stage, seed, Path(scratch))


def _to_run(
    folder: RunFolder, only: str | None, overwrite: bool, is_given: bool, plans: bool
) -> list[str]:
    finished = folder.finished()
    needs = NEEDS | ({"evaluate": NEEDS["controller"]} if is_given else {})
    if only in needs and needs[only][0] not in finished:
        raise InputError(f"{folder.path} has no {needs[only][0]} yet. Run {needs[only][1]} first.")
    skipped = ["controller", "finetune"] if is_given else [] if plans else ["finetune"]
    wanted = [only] if only else [stage for stage in STAGES if stage not in skipped]
    if overwrite:
        return wanted
    todo = [stage for stage in wanted if stage not in finished] or wanted
    if lost := [stage for stage in finished if STAGES.index(stage) >= STAGES.index(todo[0])]:
        raise InputError(
            f"{folder.path} already holds finished stages that this would replace: "
            f"{', '.join(lost)}. Choose another --out, or add --overwrite."
        )
    return todo


def _refuse_changes(
    folder: RunFolder,
    record: dict[str, Any],
    resolved: dict[str, Any],
    data_hash: str,
    sections: list[str],
    has_controller: bool,
) -> None:
    """A new split or new rewards under old weights would leak test episodes, or mislead."""
    keys = ["seed", "discount", *(UNGUARDED if has_controller else ())]
    changed = [key for key in keys if record.get(key) != resolved[key]]
    # Only the settings that were recorded count: an earlier release had fewer.
    changed += [s for s in sections if any(resolved[s].get(k) != v for k, v in record[s].items())]
    parts = slice(None if has_controller else 1)
    then = str(record["provenance"].get("data_hash"))
    if not changed and then.split("+")[parts] != data_hash.split("+")[parts]:
        changed = ["data"]
    if changed:
        raise InputError(
            f"{folder.path}: its finished stages were made with other `{changed[0]}` settings or "
            f"values. Use {folder.path / 'config.yaml'} as the config, choose another --out, "
            "or start again with run --overwrite."
        )


def _refuse_unlearnable(config: Config, logs: Logs, is_given: bool) -> None:
    episodes, source = logs.episodes, logs.table.source
    if SUPPORT in config.constraints:
        raise InputError(
            f"{config.source}: the guard's own limit is called {SUPPORT!r}. Rename yours."
        )
    if logs.schema.series:
        if not all((logs.rows(name) & episodes.acted).sum() >= 4 for name in logs.splits._fields):
            raise InputError(
                f"{source}: {int(episodes.acted.sum())} recorded actions are too few to split by "
                "time into train, validation and test. A series needs 50 or more, throughout."
            )
        return
    if (groups := len(episodes.group.unique())) < (
        3 * config.evaluate.folds if is_given else FEWEST_GROUPS
    ):
        raise InputError(
            f"{source}: {groups} groups cannot be split into train, validation and test. "
            "Check data.episode and data.group."
        )
    if config.evaluate.trust_annotations and logs.annotations is None:
        raise InputError(f"{config.source}: evaluate.trust_annotations needs data.annotations.")
    train = logs.split("train")
    if not logs.schema.levers and len(train.action[train.acted].unique()) < 2:
        raise InputError(
            f"{source}: the training split takes fewer than two different actions, so there is "
            "no choice to learn. Check data.actions with `worldmodel check`."
        )
    endless = config.data.horizon is None and not train.terminated.any()
    if endless and config.constraints:
        raise InputError(
            f"{source}: no training episode ends, so a constraint's total has no limit. "
            "Set data.horizon."
        )
    if endless and config.discount == 1:
        raise InputError(
            f"{source}: no training episode ends, so at discount 1 the value has no limit. "
            "Set data.horizon, or a discount below 1."
        )
