"""The arrangement of a job's ranks along data, shard and context dimensions."""

from dataclasses import dataclass

from shardtrain.utils.errors import ShardtrainError

STRATEGIES = ("full", "grad_op", "hybrid", "none")


@dataclass(frozen=True)
class ParallelDims:
    """The sizes of the shard and context groups, both of which are of neighbouring ranks.

    Weights are sharded over data and context ranks alike, so a shard is a range of rows whatever the context size is.
    """

    ranks: int
    # The ranks over which one copy of the weights is spread.
    shard: int = 1
    # The ranks that work on the same samples.
    context: int = 1

    @staticmethod
    def of(
        strategy: str, shard_group_size: int | None, ranks: int, ranks_on_node: int, context: int = 1
    ) -> "ParallelDims":
        """Arrange the ranks for a sharding strategy. A `hybrid` group is one node by default."""
        if strategy not in STRATEGIES:
            raise ShardtrainError(f'unknown sharding strategy "{strategy}": choose from {", ".join(STRATEGIES)}')
        if strategy != "hybrid":
            if shard_group_size is not None:
                raise ShardtrainError(f'shard_group_size is for the "hybrid" strategy, not "{strategy}"')
            return ParallelDims(ranks, 1 if strategy == "none" else ranks, context)
        size = ranks_on_node if shard_group_size is None else shard_group_size
        if size < 1 or ranks % size:
            raise ShardtrainError(f"shard_group_size {size} does not divide the number of ranks, {ranks}")
        return ParallelDims(ranks, size, context)

    @property
    def data(self) -> int:
        """The number of groups of ranks that see different samples."""
        return self.ranks // self.context

    @property
    def replicas(self) -> int:
        """The number of copies of the weights."""
        return self.ranks // self.shard

    def data_index(self, rank: int) -> int:
        return rank // self.context

    def replica_index(self, rank: int) -> int:
        return rank // self.shard
