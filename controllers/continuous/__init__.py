"""Controllers for continuous and mixed actions, and their fine-tuning."""

from controllers.continuous.backprop import Backprop
from controllers.continuous.base import ContinuousController
from controllers.continuous.finetune import FineTune
from controllers.continuous.iql import IQL

__all__ = ["IQL", "Backprop", "ContinuousController", "FineTune"]
