"""What every stage of a run needs at hand."""

from dataclasses import dataclass
from functools import cached_property

from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.world import World


@dataclass(frozen=True)
class Runtime:
    """The settings, the ranks, and the request to stop. Every rank must call a function that takes one."""

    config: TrainConfig
    world: World
    stop: StopRequest

    @cached_property
    def pool(self) -> RankPool:
        return RankPool(self.world, self.stop)
