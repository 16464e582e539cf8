"""How strong a hidden cause of the logged choices would have to be to explain a gain away."""

import math

from torch import Tensor

from evaluation.estimators import Trajectories


def overturning_strength(x: Trajectories, propensity: Tensor, margin: float) -> float | None:
    """The odds ratio G at which hidden confounding could lower WDR by `margin`. None if none can.

    In the marginal sensitivity model (Tan, 2006), something unrecorded changes the odds of each
    logged action by at most a factor G. A step's weight can then be off by a factor between
    p + (1 - p) / G and p + (1 - p) G, for its propensity p. The worst case shrinks the
    steps that went better than expected and inflates the rest. It is taken at every step, but
    to first order: the effect of one step's error on later weights is left out.
    """
    exposed = (1 - propensity) * x.surprise
    good, bad = (
        float(x.weights.mean(part.clamp(min=0)) @ x.discounts) for part in (exposed, -exposed)
    )
    # Solve good * (1 - 1 / G) + bad * (G - 1) = margin.
    linear = bad - good + margin
    if bad < 1e-9 * margin:
        return good / (good - margin) if good > margin else None
    return (linear + math.sqrt(linear**2 + 4 * bad * good)) / (2 * bad)
