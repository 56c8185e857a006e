"""The ways to divide an update's samples into forward passes."""

from collections.abc import Sequence
from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.utils.errors import ShardtrainError


class BatchSplit(NamedTuple):
    # Samples for each context group in one forward pass, passes in one update, and the ranks in such a group.
    micro_batch: int
    accumulation: int
    context: int = 1

    def global_batch(self, ranks: int) -> int:
        return self.micro_batch * self.accumulation * ranks // self.context


def batch_splits(config: TrainConfig, ranks: int, contexts: Sequence[int] = (1,)) -> list[BatchSplit]:
    """List the splits that the settings allow, for each of these sizes of a context group, largest micro-batch first.

    All have one global batch, so that a run's result does not depend on which the planner chooses.
    """
    size, passes, total = config.train_batch_size, config.gradient_accumulation_steps, config.global_batch_size
    if total is None:
        return splits_of((size or 1) * (passes or 1) * ranks // contexts[0], ranks, contexts, size or 1)
    if not (splits := splits_of(total, ranks, contexts)):
        groups = ranks // contexts[0]
        raise ShardtrainError(
            f"{ranks} ranks cannot share a --global_batch_size of {total}: choose a multiple of {groups}"
        )
    allowed = [split for split in splits if size in (None, split.micro_batch) and passes in (None, split.accumulation)]
    if not allowed:
        given = {"--train_batch_size": size, "--gradient_accumulation_steps": passes}
        flags = " and ".join(f"{flag} {value}" for flag, value in given.items() if value)
        groups = ranks // splits[0].context
        raise ShardtrainError(
            f"--global_batch_size {total} is {total // groups} samples for each of {groups} "
            f"{'ranks' if groups == ranks else 'context groups'}, which {flags} cannot make"
        )
    return allowed


def splits_of(total: int, ranks: int, contexts: Sequence[int], micro_batch: int | None = None) -> list[BatchSplit]:
    """List all ways to make a global batch, or those with the given micro-batch."""
    shares = {context: total * context // ranks for context in contexts if total * context % ranks == 0}
    return [
        BatchSplit(size, share // size, context)
        for context, share in shares.items()
        for size in ([micro_batch] if micro_batch else range(share, 0, -1))
        if share % size == 0
    ]
