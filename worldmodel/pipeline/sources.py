"""Where a config's logs come from: a table, or a built-in process."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.guardian import refuse_if_too_wide
from worldmodel.logs.given import PolicyFunction, from_columns, from_function
from worldmodel.logs.leaks import refuse_leaks
from worldmodel.logs.reading import Logs, read_logs
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.delivery import check_table_name, write_table
from worldmodel.processes.config import TABULAR

log = logging.getLogger(__name__)


def read(config: Config, frame: Any = None) -> Logs:
    """Simulated logs are a table like any other, and pass through the same reader."""
    seed = config.seed or 0
    if is_simulated := frame is None and config.data.path is None and config.process:
        assert config.process
        frame = config.process.simulate(seed)
    costs = {name: constraint.cost for name, constraint in config.constraints.items()}
    rules = {name: rule.condition for name, rule in config.rules.items()}
    # A limit on a continuous action's moves is kept exactly, with no search.
    rules = {name: text for name, text in rules.items() if name not in config.move_limits}
    logs = read_logs(config.data, seed, frame, config.evaluate.policy_columns or (), costs, rules)
    if logs.is_sampled:
        note = "%s: the stages work on a random sample of %s of its %s episodes. See data.sample."
        log.info(
            note, logs.table.source, f"{sum(map(len, logs.splits)):,}", f"{len(logs.episodes):,}"
        )
    refuse_if_too_wide(config.guard, logs.schema)
    if not is_simulated:
        refuse_leaks(logs, config.data)
    return logs


def given_policy(
    config: Config, logs: Logs, function: PolicyFunction | None = None
) -> Tensor | None:
    """[N, A] The policy that the user brought, if any."""
    columns = config.evaluate.policy_columns
    if config.data.is_continuous and (function is not None or columns):
        raise InputError(
            f"{config.source}: a given policy is judged on episodes with discrete actions. "
            "Name data.episode, and bin the actions."
        )
    if function is not None and columns:
        raise InputError(f"{config.source}: give evaluate.policy_columns or a policy, not both.")
    if function is not None:
        return from_function(logs, config.data, function)
    return from_columns(logs, columns) if columns else None


def write_simulated(config: Config, path: Path, annotations: Path | None, overwrite: bool) -> None:
    if config.process is None:
        raise InputError(f"{config.source}: simulate needs a preset, or a `process` section.")
    if annotations and annotations.resolve() == path.resolve():
        raise InputError(f"{path}: the logs and the annotations need a file each.")
    for file in filter(None, (path, annotations)):
        check_table_name(file, overwrite)
    seed = config.seed or 0
    if not annotations:
        write_table(config.process.simulate(seed), path)
        return
    if config.process.name not in TABULAR:
        raise InputError(f"Only {' and '.join(TABULAR)} have exact values to annotate with.")
    table, states = config.process.simulate_with_states(seed)
    write_table(table, path)
    write_table(config.process.annotate(table, states, config.discount, seed), annotations)
