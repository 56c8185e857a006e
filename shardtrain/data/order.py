"""The order of samples: a pure function of the seed, the global batch size and the position."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from shardtrain.runtime.seeds import derive_seed


def shuffled(count: int, seed: int) -> np.ndarray:
    # NumPy promises that raw bits stay the same between its releases, but not that shuffles do.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


class Passes:
    """An endless stream of the numbers below `count`, shuffled anew for each pass."""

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
    """Each update comes from one bucket, and buckets take turns in proportion to their sizes."""

    def __init__(self, bucket_sizes: Sequence[int], global_batch: int, seed: int) -> None:
        self._global_batch = global_batch
        self._starts = [0, *accumulate(bucket_sizes)]
        self._streams = [Passes(size, derive_seed(seed, "order", bucket)) for bucket, size in enumerate(bucket_sizes)]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The bucket, and the sample's index in it."""
        update, offset = divmod(position, self._global_batch)
        bucket, earlier_turns = self._turn(update)
        return bucket, self._streams[bucket][earlier_turns * self._global_batch + offset]

    def _turn(self, turn: int) -> tuple[int, int]:
        """Deal turns between two halves of the buckets, then within the half. Nothing has to be replayed."""
        low, high = 0, len(self._streams)
        while high - low > 1:
            middle = (low + high) // 2
            left, both = self._starts[middle] - self._starts[low], self._starts[high] - self._starts[low]
            before, after = ((2 * count * left + both) // (2 * both) for count in (turn, turn + 1))
            if after > before:
                high, turn = middle, before
            else:
                low, turn = middle, turn - before
        return low, turn
