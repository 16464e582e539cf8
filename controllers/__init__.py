"""Controllers trained inside the learned model, and decision-focused fine-tuning."""

from controllers.base import Controller
from controllers.ddqn import DoubleDQN
from controllers.policy_gradient import PolicyGradient

__all__ = ["Controller", "DoubleDQN", "PolicyGradient"]
