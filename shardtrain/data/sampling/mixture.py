"""The mixture of a run's sources, each with settings and a share of its own."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import Dataset
from shardtrain.data.digests import digest
from shardtrain.data.fields import Fields
from shardtrain.data.index.items import Item
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.utils.errors import first_few

_BUCKETS_SHOWN = 40


class Source(NamedTuple):
    """An entry of `datasets` at one of its resolutions, or else all of a run's data."""

    dataset: Dataset
    fields: Fields
    config: TrainConfig
    entry: int = 0
    repeats: int = 1
    # That of the whole entry.
    weight: float | None = None


class SampleGroup(NamedTuple):
    """One source's samples in one bucket."""

    source: Source
    bucket: Bucket
    items: Sequence[Item]
    # Of all samples that are trained on.
    share: Fraction


@dataclass(frozen=True)
class Mixture:
    sources: list[Source]

    def __len__(self) -> int:
        """Count the samples of an epoch."""
        return sum(len(source.dataset) * source.repeats for source in self.sources)

    @cached_property
    def groups(self) -> list[SampleGroup]:
        entry_sizes = Counter[int]()
        for source in self.sources:
            entry_sizes[source.entry] += len(source.dataset)
        groups = []
        for source in self.sources:
            weight = Fraction(str(source.weight)) / entry_sizes[source.entry] if source.weight else source.repeats
            for bucket, items in source.dataset.buckets.items():
                groups.append(SampleGroup(source, bucket, items, Fraction(len(items) * weight)))
        total = sum(group.share for group in groups)
        return sorted((group._replace(share=group.share / total) for group in groups), key=lambda group: group.bucket)

    @property
    def weights(self) -> list[int]:
        """The groups' shares as whole numbers, with which the order is exact at any position."""
        scale = math.lcm(*(group.share.denominator for group in self.groups))
        return [int(group.share * scale) for group in self.groups]

    @property
    def buckets(self) -> Counter[Bucket]:
        """The number of samples in each bucket, with their folders' repeats."""
        counts = Counter[Bucket]()
        for group in self.groups:
            counts[group.bucket] += len(group.items)
        return counts

    def share_of(self, source: Source) -> float:
        return float(sum(group.share for group in self.groups if group.source is source))

    def largest_bucket(self) -> Bucket:
        return max(self.buckets, key=lambda bucket: bucket.pixels)

    def fingerprint(self, order_version: int) -> str:
        if order_version == 1 and len(self.sources) == 1:
            return self.sources[0].dataset.first_fingerprint()
        return digest(repr(([source.dataset.fingerprint for source in self.sources], self.weights)))

    def summary(self) -> str:
        shapes = first_few([f"{count:,} at {bucket}" for bucket, count in self.buckets.items()], _BUCKETS_SHOWN)
        distinct = sum(source.dataset.distinct_count() for source in self.sources)
        skipped = sum(len(source.dataset.skipped) for source in self.one_of_each_entry())
        repeats = f", {len(self):,} with repeats" if distinct < len(self) else ""
        return f"{distinct:,} samples{repeats} ({shapes})" + (f", {skipped:,} skipped" if skipped else "")

    def one_of_each_entry(self) -> list[Source]:
        """List each entry at its first resolution only, since it has the same samples at the others."""
        return list({source.entry: source for source in reversed(self.sources)}.values())[::-1]
