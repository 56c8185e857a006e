"""The algorithms that shardtrain knows."""

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.algorithms.supervised import Supervised
from shardtrain.config.registry import Registry

ALGORITHMS: Registry[type[Algorithm]] = Registry("--algorithm", Supervised)
