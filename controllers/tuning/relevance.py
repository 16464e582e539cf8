"""Whether the model was spent on columns that do not matter to the decision, and on which."""

import torch
from torch import Tensor

from controllers.planning import Controller
from controllers.validation import mean_and_error
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.encoder import CLOCK_SIZE
from worldmodel.networks import mlp
from worldmodel.training import minimise

CLEAR = 3.0
"""Standard errors on the validation logs."""
MATERIAL = 0.002
"""The least share of a target's variance that counts."""
SLIGHT = 0.005
"""Of the most important column's importance."""
UPDATES, BATCH_ROWS, SPARSITY = 800, 512, 5e-4


@torch.no_grad()
def relevant_columns(controller: Controller) -> Tensor | None:
    """[observed columns] Those that the planner's values depend on, if they are at most half and
    the model has missed something that they show. Otherwise None.

    A probe reads the raw row and the action. It predicts what each step turned out to be worth,
    and the critic's error about that. A column is relevant if shuffling it spoils the first.
    """
    model, train = controller.imagination.simulator.model, controller.imagination.logs
    layout, n_observed = model.encoder.layout, len(model.schema.observed)

    def examples(logs: Beliefs) -> tuple[Tensor, Tensor]:
        (q, policy), n = controller.read(logs), logs.episodes.n_rows
        action = model.encoder.action.parts(logs.episodes.action)
        inputs = torch.cat([logs.state.known[:n], logs.state.belief[:n, -CLOCK_SIZE:], action], 1)
        realised = logs.targets(q, policy, trace=0.0)
        targets = torch.stack([realised - train.typical_value, realised - logs.logged(q)], 1)
        return inputs, targets * logs.episodes.acted[:, None]

    inputs, targets = examples(train)
    unit, probe = targets.std(0).clamp(min=1e-6 * train.scale), mlp(inputs.shape[1], 64, 2, 2)
    reads = next(probe.parameters())

    def loss(rows: Tensor) -> Tensor:
        lengths = reads[:, : layout.n_slots].norm(dim=0)
        return (
            probe(inputs[rows]) - targets[rows] / unit
        ).square().mean() + SPARSITY * lengths.sum()

    minimise(loss, torch.randint(len(inputs), (UPDATES, BATCH_ROWS)).unbind(), probe, 1e-2, 0.0)
    logs = controller.validation
    seen, wanted = examples(logs)
    wanted, errors = wanted / unit, (probe(seen) - wanted / unit).square()

    def if_clear(gain: Tensor) -> Tensor:
        """The mean of gains [N], or zero if it could be chance."""
        mean, error = mean_and_error(gain, logs)
        return gain.mean() * (mean > CLEAR * error)

    if not if_clear(wanted[:, 1].square() - errors[:, 1]) > MATERIAL:
        return None
    first, shuffled = probe[0](seen), seen[torch.randperm(len(seen))]

    def importance(column: int) -> Tensor:
        slots = (layout.column == column).nonzero()[:, 0]
        changed = torch.addmm(first, shuffled[:, slots] - seen[:, slots], reads[:, slots].T)
        return if_clear((probe[1:](changed)[:, 0] - wanted[:, 0]).square() - errors[:, 0])

    found = torch.stack([importance(column) for column in range(n_observed)])
    # The critic's own mistakes lend a little importance, and one such column spoils the prototypes.
    relevant = found > (SLIGHT * found.max()).clamp(min=MATERIAL)
    # The masks decide what can be chosen, whatever they are worth.
    relevant |= model.schema.needs[:n_observed].any(1)
    return relevant if 0 < relevant.sum() <= n_observed / 2 else None
