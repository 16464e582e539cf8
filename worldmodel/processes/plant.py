"""The van de Vusse reactor (A -> B -> C, 2A -> D), with the constants of Klatt and Engell.

Steam heats its jacket after a dead time. The concentration of A and the jacket's temperature are
not measured. The feed's temperature wanders, and is. A step is 18 s.
"""

import torch
from torch import Tensor

from worldmodel.processes.driven import Drive, Driven, Signals

HOURS, SUBSTEPS, DEAD_TIME = 0.005, 3, 4
DILUTION, FEED = 40.0, 5.1
"""Reactor volumes an hour, and mol/L of A."""
LIMIT, STEAM_PRICE = 121.0, 0.05
"""Degrees Celsius, and the yield that full steam is worth."""
FULL_STEAM, FIRST_STEAM = 20_000.0, 30.0
"""In kJ/h, and in percent."""
SETTLING, SCORED = 100, 400


def _slopes(state: Tensor, steam: Tensor, feed_temperature: Tensor) -> Tensor:
    a, b, reactor, jacket = state
    kelvin = reactor + 273.15
    main = 1.287e12 * torch.exp(-9758.3 / kelvin)
    side = 9.043e9 * torch.exp(-8560 / kelvin) * a**2
    released, exchanged = main * (11 * b - 4.2 * a) + 41.85 * side, 866.88 * (jacket - reactor)
    slopes = (
        DILUTION * (FEED - a) - main * a - side,
        main * (a - b) - DILUTION * b,
        DILUTION * (feed_temperature - reactor) + (released + exchanged / 10.01) / (0.9342 * 3.01),
        (FULL_STEAM * steam / 100 - exchanged) / 10,
    )
    return torch.stack(slopes)


class Reactors(Driven):
    """A step pays the yield of B that it reaches, less the price of its steam."""

    action, low, high = "steam", 0.0, 100.0

    def __init__(self, n: int, seed: int, steps: int = SETTLING + SCORED, copies: int = 1) -> None:
        """With `copies`, the n runs come that many times, with the same luck."""
        generator, self.steps, self.step = torch.Generator().manual_seed(seed), steps, 0
        luck = torch.randn(3, n, steps + 200, generator=generator, dtype=torch.float64)
        time, luck = torch.arange(200.0, dtype=torch.float64), luck.repeat(1, copies, 1)
        kernel = (time * torch.exp(-time / 20)).flip(0)
        wander = luck[0].unfold(1, len(time), 1) @ (kernel / kernel.norm())
        self.feed = 102 + 8 * torch.tanh(wander / 2)
        self.noise = luck[1:] * luck.new_tensor([0.004, 0.1])[:, None, None]
        self.state = luck.new_tensor([2.9, 1.0, 112.0, 118.0])[:, None].expand(4, n * copies)
        self.inputs = [luck.new_full((n * copies,), FIRST_STEAM)] * DEAD_TIME

    def see(self) -> Signals:
        product, temperature = self.state[1:3] + self.noise[..., self.step]
        feed = self.feed[:, self.step]
        return {"product": product, "temperature": temperature, "feed_temperature": feed}

    def advance(self, action: Tensor) -> Signals:
        arriving, *self.inputs = [*self.inputs, action]
        given, dt = (arriving, self.feed[:, self.step]), HOURS / SUBSTEPS
        for _ in range(SUBSTEPS):
            midpoint = self.state + dt / 2 * _slopes(self.state, *given)
            self.state = self.state + dt * _slopes(midpoint, *given)
        self.step += 1
        reward = self.state[1] / FEED - STEAM_PRICE * action / 100
        return {"reward": reward, "excess": self.state[2] - LIMIT}


def pi(setpoint: Tensor | float, gain: Tensor | float, reset_steps: Tensor | float) -> Drive:
    """PI control of the temperature. The integral is held within the valve's range."""
    integral = torch.tensor(FIRST_STEAM)

    def drive(seen: Signals, step: int) -> Tensor:
        nonlocal integral
        push = gain * (setpoint - seen["temperature"])
        integral = (integral + push / reset_steps).clamp(0, 100)
        return integral + push

    return drive


def practice(steps: int, seed: int, n: int = 1) -> Drive:
    """A PI loop whose operators change its setpoint, and trim its output, now and then."""
    generator = torch.Generator().manual_seed(seed)

    def held(mean_steps: float) -> Tensor:
        changes, levels = torch.rand(2, steps + 1, n, generator=generator)
        return levels.gather(0, (changes < 1 / mean_steps).cumsum(0))

    setpoints, trims = 110 + 13 * held(150), 30 * held(25) - 15
    feedback = pi(0.0, 3.0, 15.0)
    return lambda seen, step: (
        feedback({"temperature": seen["temperature"] - setpoints[step]}, step) + trims[step]
    )
