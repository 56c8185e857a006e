"""Properties of the sample order."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardtrain.data.sampling.order import SampleOrder, permutation

SIZES = st.lists(st.integers(1, 6) | st.integers(1, 150), min_size=1, max_size=7)
BATCHES = st.integers(1, 12)
SEEDS = st.integers(0, 2**31)


def walk(order, start, stop):
    return [order[position] for position in range(start, stop)]


@given(st.integers(1, 60), BATCHES, SEEDS, st.integers(1, 40))
def test_no_sample_is_dropped_whatever_the_batch_leaves_over(size, batch, seed, steps):
    visits = Counter(walk(SampleOrder([size], batch, seed), 0, steps * batch))
    counts = [visits[0, index] for index in range(size)]
    assert sum(counts) == steps * batch
    assert max(counts) - min(counts) <= 1


@given(SIZES, BATCHES, SEEDS)
def test_updates_are_of_one_bucket_and_each_bucket_is_whole_passes(sizes, batch, seed):
    visits = walk(SampleOrder(sizes, batch, seed), 0, batch * math.ceil(3 * sum(sizes) / batch))
    assert all(len({bucket for bucket, _ in visits[at : at + batch]}) == 1 for at in range(0, len(visits), batch))
    for bucket, size in enumerate(sizes):
        own = [index for visited, index in visits if visited == bucket]
        for at in range(0, len(own) - size + 1, size):
            assert sorted(own[at : at + size]) == list(range(size))


@given(SIZES, BATCHES, SEEDS, st.integers(1, 3))
def test_every_image_is_seen_once_an_epoch_however_small_its_bucket(sizes, batch, seed, epochs):
    """Allowing one more update for each bucket, since each one's last batch runs into its next pass."""
    steps = epochs * sum(sizes) // batch + len(sizes)
    visits = Counter(walk(SampleOrder(sizes, batch, seed), 0, steps * batch))
    assert len(visits) == sum(sizes)
    assert min(visits.values()) >= epochs


def test_a_lone_image_is_reached_in_a_short_run():
    assert (1, 0) in walk(SampleOrder([100_000, 1], 64, 0), 0, 2 * 64)


@given(SIZES, SEEDS)
def test_turns_are_in_proportion_to_size(sizes, seed):
    due = sorted((Fraction(turn, size), bucket) for bucket, size in enumerate(sizes) for turn in range(2 * size))
    assert [bucket for bucket, _ in walk(SampleOrder(sizes, 1, seed), 0, len(due))] == [bucket for _, bucket in due]


@given(SIZES, BATCHES, SEEDS, st.integers(0, 80))
def test_resuming_anywhere_gives_the_same_remainder(sizes, batch, seed, step):
    stop = (step + 5) * batch
    unbroken = walk(SampleOrder(sizes, batch, seed), 0, stop)
    assert walk(SampleOrder(sizes, batch, seed), step * batch, stop) == unbroken[step * batch :]


def test_a_late_position_needs_no_replay():
    bucket, index = SampleOrder([1000, 37, 5], 8, 0)[10**15]
    assert index < [1000, 37, 5][bucket]


def test_passes_and_seeds_are_shuffled_differently():
    passes = [walk(SampleOrder([50], 4, seed), start, start + 50) for seed in (0, 1) for start in (0, 50)]
    assert len({tuple(visits) for visits in (*passes, sorted(passes[0]))}) == 5


@pytest.mark.parametrize("count", [2**16 + 1, pytest.param(100_003, marks=pytest.mark.full)])
def test_a_long_pass_is_a_well_mixed_permutation_that_takes_no_memory(count):
    first, second = (np.array(list(map(permutation(count, seed), range(count)))) for seed in (0, 1))
    assert np.array_equal(np.sort(first), np.arange(count))
    for other in (np.arange(count), second, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.02
    assert 0 <= permutation(10**15, 0)(10**15 - 1) < 10**15


def test_each_version_of_the_order_stays_as_it_was():
    assert [SampleOrder([100_000], 8, 0, version=1)[position][1] for position in range(3)] == [54651, 20185, 2245]
    assert [SampleOrder([100_000], 8, 0, version=2)[position][1] for position in range(3)] == [31109, 48778, 41602]


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(0, 2), st.integers(1, 20)), min_size=1, max_size=6),
    BATCHES,
    SEEDS,
)
def test_a_mixtures_groups_get_their_shares_in_whole_passes_wherever_it_resumes(groups, batch, seed):
    sizes, in_bucket, weights = zip(*groups, strict=True)
    buckets = [[group for group, own in enumerate(in_bucket) if own == bucket] for bucket in sorted(set(in_bucket))]

    def order():
        return SampleOrder(sizes, batch, seed, buckets=buckets, weights=weights)

    visits = walk(order(), 0, 100 * batch)
    assert walk(order(), 37 * batch + batch // 2, 40 * batch) == visits[37 * batch + batch // 2 : 40 * batch]
    assert all(
        len({in_bucket[group] for group, _ in visits[at : at + batch]}) == 1 for at in range(0, len(visits), batch)
    )
    for group, size in enumerate(sizes):
        own = [index for visited, index in visits if visited == group]
        # Each bucket may be an update ahead, and within it each group a sample.
        assert abs(len(own) - len(visits) * weights[group] / sum(weights)) <= len(buckets) * batch + len(groups)
        assert all(sorted(own[at : at + size]) == list(range(size)) for at in range(0, len(own) - size + 1, size))
