"""These are the optimizers that shardtrain knows."""

from shardtrain.config.registry import Registry
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.optimizer import Optimizer

OPTIMIZERS: Registry[type[Optimizer]] = Registry("--optimizer", AdamW)
