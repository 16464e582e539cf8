"""The steps that critics learn from."""

from typing import NamedTuple

from torch import Tensor

from worldmodel.networks import Situation


class Transition(NamedTuple):
    """B steps, imagined or logged."""

    now: Situation
    action: Tensor
    reward: Tensor
    carry: Tensor
    """The weight of the next value: the discount times the chance of going on."""
    next: Situation
    restarted: Tensor
    """True where the next batch does not go on from `next`."""
