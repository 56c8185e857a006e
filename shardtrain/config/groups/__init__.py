"""Every built-in setting, with all of its facts.

They are apart from the classes that use them so that `--help` and mistakes need not wait for torch to load.
"""

# Importing a settings dataclass is what makes flags of it, and this is the order in which they are listed.
from shardtrain.config.groups import model  # isort: skip
from shardtrain.config.groups import data  # isort: skip
from shardtrain.config.groups import training  # isort: skip
from shardtrain.config.groups import output  # isort: skip
from shardtrain.config.groups import control  # isort: skip
from shardtrain.config.groups import algorithms, families, methods, optimizers

__all__ = ["algorithms", "control", "data", "families", "methods", "model", "optimizers", "output", "training"]
