"""The inhalation of one breath, in the balloon and delay lungs of Suo et al. (2021)."""

import math
from typing import Literal

import torch
from torch import Tensor

from worldmodel.processes.driven import Drive, Driven, Signals

Lung = Literal["balloon", "delay", "family"]
DT, STEPS, DELAY, REST = 0.03, 34, 9, 1.5
PEAKS = torch.arange(10.0, 36.0, 5.0, dtype=torch.float64)
LOGGED_SETTINGS, NEW_SETTINGS = (0.6, 0.8, 1.0, 1.2, 1.4), (0.7, 0.9, 1.1, 1.3)
"""A lung of the family has one of these as its stiffness, and one as its airway's conductance."""
GAINS = [i / 10 for i in range(10)] + [float(i) for i in range(1, 11)]


def elastance(volume: Tensor) -> Tensor:
    rest, radius = ((3 * v / (4 * math.pi)) ** (1 / 3) for v in (REST, volume))
    return (1 - (rest / radius) ** 6) / (rest**2 * radius)


class Breaths(Driven):
    """Breaths take the peaks in turn. A step pays minus the pressure error that it starts with."""

    action, low, high, steps = "valve", 0.0, 100.0, STEPS

    def __init__(self, lung: Lung, n: int, settings: tuple[float, ...] = NEW_SETTINGS) -> None:
        each, zero = torch.arange(n), torch.zeros(n, dtype=torch.float64)
        self.lung, self.target = lung, PEAKS[each % len(PEAKS)]
        levels = zero.new_tensor(settings if lung == "family" else [1.0])
        kind = each // len(PEAKS)
        self.stiffness = levels[kind % len(levels)]
        self.conductance = levels[kind // len(levels) % len(levels)]
        self.volume, self.pressure, self.pipe, self.inputs = zero + REST, zero, zero, [zero] * DELAY

    @staticmethod
    def kinds(lung: Lung) -> int:
        """How many breaths hold each peak, and each new setting, once."""
        return len(PEAKS) * (len(NEW_SETTINGS) ** 2 if lung == "family" else 1)

    def at_effort(self, effort: Tensor) -> Tensor:
        if self.lung == "delay":
            return super().at_effort(effort)
        shut, saturated = 1 + math.tanh(-3.9), 2 / 15
        return ((shut + effort * (saturated - shut) - 1).atanh() / 0.03 + 130) / 3

    def see(self) -> Signals:
        return {"pressure": self.pressure, "target": self.target}

    def advance(self, action: Tensor) -> Signals:
        error = (self.target - self.pressure).abs()
        if self.lung == "delay":
            arriving, *self.inputs = [*self.inputs, action]
            self.volume = self.volume + DT * self.pressure / 10
            self.pipe = 0.995 * self.pipe + 0.02 * arriving
            self.pressure = (self.pipe - 6 * elastance(self.volume)).clamp(min=0)
        else:
            opening = (torch.tanh(0.03 * (3 * action - 130)) + 1).clamp(0, 1.72)
            self.volume = self.volume + DT * self.conductance * (15 * opening).clamp(0, 2)
            self.pressure = 40 * self.stiffness * elastance(self.volume)
        return {"reward": -error}


def pid(proportional: Tensor | float, integral: Tensor | float) -> Drive:
    """The leaky controller of Suo et al., with no derivative term."""
    mean_error = torch.zeros(())

    def drive(seen: Signals, step: int) -> Tensor:
        nonlocal mean_error
        error = seen["target"] - seen["pressure"]
        mean_error = mean_error + DT / (DT + 0.5) * (error - mean_error)
        return proportional * error + integral * mean_error

    return drive


def practice(n: int, seed: int) -> Drive:
    """A PID with gains drawn for each breath, plus triangular bumps of 0.1 to 0.5 s."""
    generator = torch.Generator().manual_seed(seed)
    proportional, integral = 10 * torch.rand(2, n, generator=generator).square()
    centre, width, height = torch.rand(3, n, 4, 1, generator=generator)
    distance = (torch.arange(STEPS) - (STEPS + 4) * centre + 2).abs() * DT
    bumps = (30 * (2 * height - 1) * (1 - distance / (0.05 + 0.2 * width)).clamp(min=0)).sum(1)
    feedback = pid(proportional, integral)
    return lambda seen, step: feedback(seen, step) + bumps[:, step]
