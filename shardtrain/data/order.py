"""The order of samples is a pure function of the seed, the global batch size and the position."""

import heapq
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardtrain.utils.seeds import derive_seed


def shuffled(count: int, seed: int) -> np.ndarray:
    # NumPy promises that raw bits stay the same between its releases, but not that shuffles do.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


class Passes:
    """This is an endless stream of the numbers below `count`, shuffled anew for each pass."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._seed = seed
        self._current = (-1, np.empty(0))

    def __getitem__(self, position: int) -> int:
        number, offset = divmod(position, self._count)
        if self._current[0] != number:
            self._current = (number, shuffled(self._count, derive_seed(self._seed, number)))
        return int(self._current[1][offset])


class SampleOrder:
    """Each update comes from one bucket, and buckets take turns in proportion to their sizes.

    Turn k of a bucket of n samples is due at time k / n. All first turns are due at once, so even a run of one
    epoch reaches a bucket that is much smaller than the batch.
    """

    def __init__(self, bucket_sizes: Sequence[int], global_batch: int, seed: int) -> None:
        self._global_batch = global_batch
        self._sizes = list(bucket_sizes)
        self._streams = [Passes(size, derive_seed(seed, "order", bucket)) for bucket, size in enumerate(bucket_sizes)]
        self._current = (-1, (0, 0))

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Return the bucket, and the sample's index in it."""
        update, offset = divmod(position, self._global_batch)
        if self._current[0] != update:
            self._current = (update, self._turn(update))
        bucket, earlier_turns = self._current[1]
        return bucket, self._streams[bucket][earlier_turns * self._global_batch + offset]

    def _turn(self, update: int) -> tuple[int, int]:
        """Return the bucket, and how many turns it has had. Only the last few turns have to be replayed."""
        sizes, total = self._sizes, sum(self._sizes)
        # Rounding up adds less than one turn for each bucket, so these turns all come before `update`.
        passed = max(0, update - len(sizes))
        turns = [-(-passed * size // total) for size in sizes]
        due = sorted((Fraction(turns[bucket], size), bucket) for bucket, size in enumerate(sizes))
        for _ in range(update - sum(turns)):
            bucket = due[0][1]
            turns[bucket] += 1
            heapq.heapreplace(due, (Fraction(turns[bucket], sizes[bucket]), bucket))
        return due[0][1], turns[due[0][1]]
