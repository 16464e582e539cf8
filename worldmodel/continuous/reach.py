"""How far back the memory must look, judged by linear fits to the training logs."""

import torch
from torch import Tensor

from worldmodel.continuous.linear import Sums, solve
from worldmodel.continuous.memory import Memory, Reach
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.regressor import Scaling
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.schema import Schema

SPANS = [3.0, 9.0, 27.0, 81.0]
INPUT_LAGS = [1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]
FEATURES, ROWS_PER_FEATURE = 160, 12
"""The memory of the observations, and that of the inputs, is kept to about this many numbers."""
MOST_ROWS, MOST_OUTPUTS, PENALTY = 40_000, 12, 3.0
WINDOW, SHORTEST_WINDOW = 100, 20
"""The steps over which a series is valued, unless the config says."""


def choose_reach(schema: Schema, episodes: Episodes, rows: Tensor, lags: int | None) -> Reach:
    """For the training `rows` [N]. `lags` fixes those of the inputs."""
    n, lengths = int(rows.sum()), episodes.total(rows.long())
    # The length of the run that a typical row is in.
    typical, longest = int(lengths.square().sum() / n), int(lengths.max())
    if schema.series:
        longest = max(1, min(WINDOW, n // 8, max(typical, SHORTEST_WINDOW)))
    least = Memory(schema, Reach(lags=1, input_lags=1, spans=[], longest=1))
    n_seen, n_inputs = least.widths[0], least.widths[2] + least.n_controls
    budget = min(FEATURES, n // ROWS_PER_FEATURE)
    each = max(2, budget // n_seen)
    spans = [span for span in SPANS if span <= typical / 2][: each // 2]
    most = min(typical, max(2, 2 * budget // n_inputs - len(spans)))
    reach = Reach(
        lags=min(4, typical, each - len(spans)),
        input_lags=lags or max(k for k in INPUT_LAGS if k <= most),
        spans=spans,
        longest=schema.horizon or longest,
    )
    if lags is None and reach.input_lags > 2:
        reach.input_lags = _input_lags(Memory(schema, reach), schema, episodes, rows)
    return reach


def _input_lags(memory: Memory, schema: Schema, episodes: Episodes, rows: Tensor) -> int:
    """The most that any observation asks for, by its likelihood less a charge for each weight."""
    rows = rows & (rows.cumsum(0) <= MOST_ROWS)
    logs, most = Recording.of(memory, episodes, rows, schema.series), memory.inputs.lags
    history, used = logs.history, logs.settled(most * schema.series)
    inputs = memory.features(memory.applied(history, logs.control))[used]
    change = (logs.following[:, : memory.widths[0]] - history.seen[..., 0])[used, :MOST_OUTPUTS]
    scaling = Scaling(memory.size).adapt(inputs, ~memory.reading(set(schema.setpoints)))
    sums, at = (
        Sums.of(scaling(inputs), torch.cat([change, logs.reward[used]], 1)),
        memory.positions(),
    )
    candidates, charged = [k for k in INPUT_LAGS if 2 <= k <= most], []
    for lags in candidates:
        kept = torch.ones(memory.size, dtype=torch.bool)
        kept[torch.cat([at.given, at.controls])[:, lags:most]] = False
        noise = solve(sums.among(kept)).noise
        # On large logs, a gain too small to matter is significant all the same.
        charge = PENALTY / sums.rows.clamp(1, 5000)
        charged.append((noise + 1e-8).log() + charge * kept.sum())
    return candidates[int(torch.stack(charged).argmin(0).max())]
