"""Controllers trained inside the learned model or on the logs, and decision-focused fine-tuning."""

from controllers.base import BaseController
from controllers.cpo import CPO
from controllers.ddqn import DoubleDQN
from controllers.offline import CQL, IQL, BehaviourCloning, LoggedController
from controllers.planning import Controller
from controllers.policy_gradient import PolicyGradient

__all__ = [
    "CPO",
    "CQL",
    "IQL",
    "BaseController",
    "BehaviourCloning",
    "Controller",
    "DoubleDQN",
    "LoggedController",
    "PolicyGradient",
]
