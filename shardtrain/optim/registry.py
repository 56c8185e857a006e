"""The optimizers that shardtrain knows."""

from shardtrain.config.registry import Registry
from shardtrain.optim.adafactor import Adafactor
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.muon import Muon
from shardtrain.optim.optimizer import Optimizer
from shardtrain.optim.prodigy import Prodigy

OPTIMIZERS: Registry[type[Optimizer]] = Registry("--optimizer", AdamW, Prodigy, Adafactor, Muon)
