"""A source as checked samples in buckets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from shardtrain.config.schema import TrainConfig
from shardtrain.data.digests import digest
from shardtrain.data.fields import IMAGE, Fields, MaskField, TextField, fields_to_read
from shardtrain.data.index.build import Index, index_entries, index_source
from shardtrain.data.index.items import BadSamples, Item
from shardtrain.data.index.listing import DamagedIndex
from shardtrain.data.index.table import ABOUT, Items, Lines, buckets_of
from shardtrain.data.samples import PassedOver, PictureFile, Sample
from shardtrain.data.sampling.buckets import Bucket, identity_of
from shardtrain.data.sampling.repeats import MAX_REPEATS, counts_in, repeats_in
from shardtrain.data.sources import source_name
from shardtrain.data.sources.folders import data_files, images_among
from shardtrain.data.sources.leftovers import warn_of_doubtful
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import log


@dataclass(frozen=True)
class Dataset:
    buckets: dict[Bucket, Items]
    # What was left out under --skip_bad_samples.
    skipped: Sequence[str]
    # A hash that changes with any image, caption or bucket, but not when the files move.
    fingerprint: str
    # How many images in each bucket are smaller than it, and how many in all have a mask or an alpha channel.
    enlarged: dict[Bucket, int]
    masked: int
    # Its index's folder, which all ranks share.
    folder: Path

    def __len__(self) -> int:
        return sum(map(len, self.buckets.values()))

    def distinct_count(self) -> int:
        """Count the samples without the copies that --folder_repeats makes."""
        return sum(len(items.distinct()) for items in self.buckets.values())

    def without(self, rows: Iterable[int]) -> "Dataset":
        if not (rows := sorted(rows)):
            return self
        buckets = {bucket: kept for bucket, items in self.buckets.items() if (kept := items.without(rows))}
        return replace(self, buckets=buckets, fingerprint=digest(repr((self.fingerprint, rows))))

    def first_fingerprint(self) -> str:
        """Return the hash that checkpoints of order version 1 record. It takes a pass over all samples."""
        state = xxhash.xxh3_128()
        for bucket, items in self.buckets.items():
            for item in items:
                note_progress()
                state.update(identity_of(item, bucket))
        return state.hexdigest()


def load_dataset(config: TrainConfig, fields: Fields, seed: int, pool: RankPool, *, skip_bad: bool) -> Dataset:
    """List and check the samples. Every rank must call this, and all get the same result."""
    dataset = _opened(index_source(config, fields_to_read(fields), seed, pool), pool, skip_bad=skip_bad)
    if not dataset:
        raise ShardtrainError(f"{source_name(config)}: no images found")
    return dataset


def _opened(index: Index, pool: RankPool, *, skip_bad: bool) -> Dataset:
    table = index.table
    with pool.together():
        try:
            about, problems = read_json(table / ABOUT), Lines(table / "problems.jsonl", str)
            buckets = buckets_of(table, about, Lines(table / "items.jsonl", index.serializer.read_item))
        except (OSError, LookupError, ShardtrainError) as error:
            raise DamagedIndex(table.parent, table) from error
    if problems and not (skip_bad and buckets):
        raise BadSamples(problems)
    enlarged = {Bucket.from_json(bucket): count for bucket, _, _, count in about["buckets"]}
    return Dataset(buckets, problems, about["fingerprint"], enlarged, about["masked"], table.parent)


def class_image_names(config: TrainConfig, passed_over: PassedOver | None = None) -> list[str]:
    folder = Path(config.class_data_dir or "")
    files = data_files(folder, (), PassedOver() if passed_over is None else passed_over) if folder.is_dir() else []
    return images_among(files)[: config.num_class_images]


def load_class_images(config: TrainConfig, fields: Fields, pool: RankPool) -> Sequence[Item]:
    """Check DreamBooth's class images, whose every text is the class prompt. Every rank must call this."""
    source, roots = str(config.class_data_dir), (Path(config.class_data_dir or ""),)

    def samples() -> Iterator[Sample]:
        names = class_image_names(config, passed_over := PassedOver())
        passed_over.report(source)
        warn_of_doubtful(names, source)
        counts = repeats_in(counts_in(PictureFile(roots, name) for name in names) if config.folder_repeats else ())
        if any(count != 1 and count <= MAX_REPEATS for count in counts.values()):
            log.warning(
                f"--folder_repeats does not apply to {source}: class images are used in turn, one for each sample"
            )
        yield from (Sample(source, 0, {IMAGE: PictureFile(roots, name)}) for name in names)

    prompt = (config.class_prompt or "",)
    fields = tuple(replace(field, fixed=prompt) if isinstance(field, TextField) else field for field in fields)
    fields = tuple(replace(field, is_optional=True) if isinstance(field, MaskField) else field for field in fields)
    # Each goes into the bucket of the sample that it is paired with.
    plain = replace(config, aspect_ratio_buckets=False, folder_repeats=False, lazy_scan=False, max_train_samples=None)
    index = index_entries(samples(), source, plain, fields_to_read(fields), pool)
    return next(iter(_opened(index, pool, skip_bad=config.skip_bad_samples).buckets.values()), ())
