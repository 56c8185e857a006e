"""The algorithms that shardtrain knows."""

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.algorithms.dmd2 import Dmd2
from shardtrain.algorithms.dpo import Dpo
from shardtrain.algorithms.nft import Nft
from shardtrain.algorithms.supervised import Supervised
from shardtrain.config.registry import Registry

ALGORITHMS: Registry[type[Algorithm]] = Registry("--algorithm", Supervised, Dmd2, Dpo, Nft)
