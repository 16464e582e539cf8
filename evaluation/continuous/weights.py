"""Importance ratios for a deterministic policy: a kernel around its action, over the kernel's
mean under logged practice (Kallus and Zhou, 2018)."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.continuous.pilot import Pilot, guarded_steps
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.regressor import WIDEST
from worldmodel.logs.batches import CHUNK_ROWS
from worldmodel.networks import mlp, zeroed
from worldmodel.training import minimise

BANDWIDTHS = 0.25, 0.5, 0.75
"""In deviations of the part of practice that the history does not explain."""
RARE = 0.02
"""The share of the kernel's greatest mean below which practice hardly ever does the like."""


class Ratios(NamedTuple):
    log_ratio: Tensor
    """[N, bandwidths]"""
    rare: Tensor
    are_logged: bool


class Nearness(NamedTuple):
    """Of N logged actions to the policy's, for each bandwidth."""

    log_kernel: Tensor
    log_mean: Tensor
    """Of the kernel, if practice were Gaussian."""
    inputs: Tensor
    log_mass: Tensor
    """Of the kernel within the logged range, in the user's units."""


def _nearness(pilot: Pilot, logs: Recording, own: Tensor, free: Tensor) -> Nearness:
    """`free` [D] is the least deviation of practice that is assumed."""
    model, n, widths = pilot.model, pilot.actor.n_levers, torch.tensor(BANDWIDTHS)
    features = model.memory.features(logs.history)
    parts = [model.practice(part) for part in features.split(CHUNK_ROWS)]
    mean, noise = (torch.cat(part, 1)[0] for part in zip(*parts, strict=True))
    noise = noise[:, :n].maximum(free)
    width = widths[:, None] * noise[:, None]
    joint, logged = (guarded_steps(model, c[:, :0], c)[1] for c in (own, logs.control))
    log_kernel = -((logs.control - own)[:, None, :n] / width).square().sum(-1) / 2
    log_kernel = log_kernel.masked_fill((joint != logged)[:, None], -torch.inf)

    distance, spread = (own - mean)[:, :n] / noise, 1 + widths[:, None].square()
    log_mean = ((widths[:, None] / spread.sqrt()).log() - distance[:, None] ** 2 / spread / 2).sum(
        -1
    )
    log_mean = log_mean + (torch.nn.functional.logsigmoid(mean) * own)[:, n:].sum(-1, keepdim=True)
    inputs = [model.practice.scaling(features), own, distance, log_mean[:, 1:2] / 3]

    ends = [[(c.least - c.mean) / c.std, (c.most - c.mean) / c.std] for c in model.schema.levers]
    low, high = ((end - own[:, None, :n]) / width for end in torch.tensor(ends).view(-1, 2).T)
    inside = (torch.special.ndtr(high) - torch.special.ndtr(low)).clamp(min=1e-6)
    log_mass = (inside * width * pilot.figures[1].float() * (2 * torch.pi) ** 0.5).log().sum(-1)
    return Nearness(log_kernel, log_mean, torch.cat(inputs, -1).clamp(-WIDEST, WIDEST), log_mass)


def kernel_ratios(
    pilot: Pilot, train: Recording, test: Recording, own: tuple[Tensor, Tensor]
) -> Ratios:
    """On the test logs, given the policy's controls in both.

    The kernel's mean is regressed on the history, so practice may have any shape, with doses of
    exactly zero too. Logged densities replace it.
    """
    n, widths = pilot.actor.n_levers, torch.tensor(BANDWIDTHS)
    free = 0.25 * pilot.model.practice.unit[:n].clamp(min=1e-3)
    seen, new = (_nearness(pilot, *pair, free) for pair in zip((train, test), own, strict=True))
    network, rows = mlp(seen.inputs.shape[1], 32, 2), train.acted.nonzero()[:, 0]
    zeroed(network[-1])  # type: ignore[arg-type]

    def log_mean(near: Nearness, rows: Tensor | slice) -> Tensor:
        shift, slope = network(near.inputs[rows])[:, None].unbind(-1)
        return (near.log_mean[rows].clamp(min=-12) + shift + slope * widths.log()).clamp(max=0)

    def loss(batch: Tensor) -> Tensor:
        guess = log_mean(seen, rows[batch])
        return ((guess.exp() - seen.log_kernel[rows[batch]].exp() * guess) / widths**n).mean()

    batches = torch.randint(len(rows), (min(600, 20 + len(rows) // 30), 512)).unbind()
    minimise(loss, batches, network, 4e-3, 0.3)
    fitted = log_mean(new, slice(None)).detach()
    greatest = n * (widths / (1 + widths.square()).sqrt()).log()
    rare = fitted - greatest < torch.tensor(RARE / pilot.schema.n_actions).log()
    divisor = new.log_mass + test.propensity.log()[:, None]
    are_logged = bool(divisor.isfinite().all())
    return Ratios((new.log_kernel - (divisor if are_logged else fitted)).double(), rare, are_logged)
