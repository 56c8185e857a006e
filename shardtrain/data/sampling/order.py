"""The order of samples, as a pure function of the seed, the global batch size and the position."""

import heapq
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np
import xxhash

from shardtrain.utils.seeds import derive_seed

# Checkpoints record this, and a resumed run keeps its own. Version 1 sorted every pass, however long.
ORDER_VERSION = 2
_MOST_SORTED = 2**16
_FEISTEL_ROUNDS = 6


def shuffled(count: int, seed: int) -> np.ndarray:
    # NumPy promises that raw bits stay the same between its releases, but not that shuffles do.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


def permutation(count: int, seed: int, version: int = ORDER_VERSION) -> Callable[[int], int]:
    """Return a shuffle of the numbers below `count`. A long one takes no memory, and no time to set up."""
    return shuffled(count, seed).item if version == 1 or count <= _MOST_SORTED else partial(_feistel, count, seed)


def _feistel(count: int, seed: int, number: int) -> int:
    """Encrypt the number, again and again until the result is in range, which keeps the mapping one to one."""
    half = ((count - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(number, 1 << half)
        for step in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ xxhash.xxh3_64_intdigest(b"%d %d" % (step, right), seed) % (1 << half)
        if (number := left << half | right) < count:
            return number


class Passes:
    """An endless stream of the numbers below `count`, shuffled anew for each pass."""

    def __init__(self, count: int, seed: int, version: int = ORDER_VERSION) -> None:
        self._count, self._seed, self._version = count, seed, version
        self._current: tuple[int, Callable[[int], int]] = (-1, int)

    def __getitem__(self, position: int) -> int:
        number, offset = divmod(position, self._count)
        if self._current[0] != number:
            self._current = (number, permutation(self._count, derive_seed(self._seed, number), self._version))
        return self._current[1](offset)


def turn(weights: Sequence[int], number: int) -> tuple[int, int]:
    """Return whose turn this is, and how many turns it has had. Only the last few have to be replayed.

    Turn k of one with weight w is due at time k / w. All first turns are due at once, so even a short run reaches all.
    """
    if len(weights) == 1:
        return 0, number
    # Rounding up adds less than one turn for each, so these turns all come before this one.
    passed, total = max(0, number - len(weights)), sum(weights)
    turns = [-(-passed * weight // total) for weight in weights]
    due = sorted((Fraction(turns[who], weight), who) for who, weight in enumerate(weights))
    for _ in range(number - sum(turns)):
        who = due[0][1]
        turns[who] += 1
        heapq.heapreplace(due, (Fraction(turns[who], weights[who]), who))
    return due[0][1], turns[due[0][1]]


class SampleOrder:
    """The order in which buckets take turns by update, and a bucket's groups by sample, each by its weight.

    A group is one source's samples in one bucket. By default each is a bucket of its own, and weighs its size.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        global_batch: int,
        seed: int,
        *,
        buckets: Sequence[Sequence[int]] = (),
        weights: Sequence[int] = (),
        version: int = ORDER_VERSION,
    ) -> None:
        self._global_batch = global_batch
        self._groups = buckets or [[group] for group in range(len(sizes))]
        self._weights = [[(weights or sizes)[group] for group in groups] for groups in self._groups]
        self._streams = [Passes(size, derive_seed(seed, "order", group), version) for group, size in enumerate(sizes)]
        self._current = (-1, (0, 0))

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Return the group, and the sample's index in it."""
        update, offset = divmod(position, self._global_batch)
        if self._current[0] != update:
            self._current = (update, turn(list(map(sum, self._weights)), update))
        bucket, earlier_updates = self._current[1]
        member, earlier = turn(self._weights[bucket], earlier_updates * self._global_batch + offset)
        return (group := self._groups[bucket][member]), self._streams[group][earlier]
