"""This module turns a source into checked samples in buckets."""

from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from shardtrain.config.schema import TrainConfig
from shardtrain.data.buckets import Bucket, bucket_of
from shardtrain.data.fields import IMAGE, Fields, TextField
from shardtrain.data.items import CheckedPicture, Item, checked, each_of
from shardtrain.data.order import shuffled
from shardtrain.data.repeats import (
    MAX_REPEATS,
    check_counts,
    counts_in,
    note_unused_counts,
    with_copies,
    without_copies,
)
from shardtrain.data.samples import Listing, PassedOver, PictureFile, Sample
from shardtrain.data.sources import list_samples, source_name
from shardtrain.data.sources.folders import data_files, images_among
from shardtrain.data.sources.leftovers import warn_of_doubtful
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log
from shardtrain.utils.seeds import derive_seed

_BUCKETS_SHOWN = 40


@dataclass
class Dataset:
    # An item is here as many times as it counts in an epoch.
    buckets: dict[Bucket, list[Item]]
    # What was left out under --skip_bad_samples.
    skipped: list[str]

    def __len__(self) -> int:
        return sum(map(len, self.buckets.values()))

    def largest_bucket(self) -> Bucket:
        return max(self.buckets, key=lambda bucket: bucket.pixels)

    def distinct_count(self) -> int:
        """Count the samples without the copies that --folder_repeats makes."""
        return sum(1 for items in self.buckets.values() for _ in without_copies(items))

    def fingerprint(self) -> str:
        """Return a hash that changes with any image, caption or bucket, but not when the files move."""
        state = xxhash.xxh3_128()
        for bucket, items in self.buckets.items():
            size = bucket.size if bucket == Bucket(bucket.size) else tuple(bucket)
            for item in items:
                values = [each for value in item.values() for each in each_of(value)]
                image, *others = (value.facts.content for value in values if isinstance(value, CheckedPicture))
                texts = [value for value in values if not isinstance(value, CheckedPicture)]
                # Checkpoints record this, so the first release's placeholders for absent fields stay.
                facts = (size, image, *others) if others else (size, image, None)
                state.update(ascii((*facts, *(texts or [()]))).encode())
        return state.hexdigest()

    def summary(self) -> str:
        shapes = first_few([f"{len(items):,} at {bucket}" for bucket, items in self.buckets.items()], _BUCKETS_SHOWN)
        distinct = self.distinct_count()
        repeats = f", {len(self):,} with repeats" if distinct < len(self) else ""
        return f"{distinct:,} samples{repeats} ({shapes})" + (
            f", {len(self.skipped):,} skipped" if self.skipped else ""
        )


def load_dataset(config: TrainConfig, fields: Fields, seed: int, pool: RankPool, *, skip_bad: bool) -> Dataset:
    """List and check the samples. Every rank must call this, and all get the same result."""
    source = source_name(config)
    listing = list_samples(config, fields, pool)
    pool.require_same((len(listing.samples), len(listing.problems)), source)
    if not config.folder_repeats:
        note_unused_counts(listing, source)
    elif listing.samples:
        check_counts(listing, source)
    if config.max_train_samples:
        chosen = shuffled(len(listing.samples), derive_seed(seed, "subset"))[: config.max_train_samples]
        listing.samples = [listing.samples[index] for index in sorted(chosen)]
    items, problems = checked(listing, source, fields, pool, skip_bad=skip_bad)
    if not items:
        raise ShardtrainError(f"{source}: no images found")
    return Dataset(bucketed(with_copies(items) if config.folder_repeats else items, fields, config), problems)


def bucketed(items: list[Item], fields: Fields, config: TrainConfig) -> dict[Bucket, list[Item]]:
    buckets: dict[Bucket, list[Item]] = {}
    for item in items:
        buckets.setdefault(bucket_of(item, fields, config), []).append(item)
    return dict(sorted(buckets.items()))


def class_image_names(config: TrainConfig, passed_over: PassedOver | None = None) -> list[str]:
    folder = Path(config.class_data_dir or "")
    files = data_files(folder, (), PassedOver() if passed_over is None else passed_over) if folder.is_dir() else []
    return images_among(files)[: config.num_class_images]


def load_class_images(config: TrainConfig, fields: Fields, pool: RankPool) -> list[Item]:
    """Check DreamBooth's class images, whose every text is the class prompt. Every rank must call this."""
    source, roots = str(config.class_data_dir), (Path(config.class_data_dir or ""),)
    passed_over = PassedOver()
    names = pool.on_main(lambda: class_image_names(config, passed_over))
    passed_over.report(source)
    warn_of_doubtful(names, source)
    listing = Listing([Sample(source, 0, {IMAGE: PictureFile(roots, name)}) for name in names])
    counts = counts_in(sample.image for sample in listing.samples) if config.folder_repeats else {}
    if any(count != 1 and count <= MAX_REPEATS for count in counts.values()):
        log.warning(f"--folder_repeats does not apply to {source}: class images are used in turn, one for each sample")
    prompt = (config.class_prompt or "",)
    fields = tuple(replace(field, fixed=prompt) if isinstance(field, TextField) else field for field in fields)
    return checked(listing, source, fields, pool, skip_bad=config.skip_bad_samples)[0]
