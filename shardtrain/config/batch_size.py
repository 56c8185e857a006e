"""This module says how an update's samples may be divided into forward passes."""

from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.utils.errors import ShardtrainError


class BatchSplit(NamedTuple):
    # Samples for each rank in one forward pass, and passes in one update.
    micro_batch: int
    accumulation: int

    def global_batch(self, data_ranks: int) -> int:
        return self.micro_batch * self.accumulation * data_ranks


def batch_splits(config: TrainConfig, ranks: int) -> list[BatchSplit]:
    """List the splits that the settings allow, largest micro-batch first."""
    size, passes, total = config.train_batch_size, config.gradient_accumulation_steps, config.global_batch_size
    if total is None:
        return [BatchSplit(size or 1, passes or 1)]
    if total % ranks:
        raise ShardtrainError(
            f"{ranks} ranks cannot share a --global_batch_size of {total}: choose a multiple of {ranks}"
        )
    per_rank = total // ranks
    splits = [BatchSplit(divisor, per_rank // divisor) for divisor in range(per_rank, 0, -1) if per_rank % divisor == 0]
    allowed = [split for split in splits if size in (None, split.micro_batch) and passes in (None, split.accumulation)]
    if not allowed:
        given = {"--train_batch_size": size, "--gradient_accumulation_steps": passes}
        flags = " and ".join(f"{flag} {value}" for flag, value in given.items() if value)
        raise ShardtrainError(
            f"--global_batch_size {total} is {per_rank} samples for each of {ranks} ranks, which {flags} cannot make"
        )
    return allowed
