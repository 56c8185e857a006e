"""This module turns a source into checked samples in buckets."""

from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from shardtrain.config.schema import TrainConfig
from shardtrain.data.buckets import nearest_bucket
from shardtrain.data.fields import IMAGE, Fields, TextField
from shardtrain.data.images import Size
from shardtrain.data.items import CheckedPicture, Item, checked
from shardtrain.data.order import shuffled
from shardtrain.data.samples import Listing, PictureFile, Sample
from shardtrain.data.sources import list_samples, source_name
from shardtrain.data.sources.folders import files_in, images_among
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.seeds import derive_seed


@dataclass
class Dataset:
    buckets: dict[Size, list[Item]]
    # What was left out under --skip_bad_samples.
    skipped: list[str]

    def __len__(self) -> int:
        return sum(map(len, self.buckets.values()))

    def fingerprint(self) -> str:
        """Return a hash that changes with any image, caption or bucket, but not when the files move."""
        state = xxhash.xxh3_128()
        for size, items in self.buckets.items():
            for item in items:
                image, *others = (value.facts.content for value in item.values() if isinstance(value, CheckedPicture))
                texts = [value for value in item.values() if not isinstance(value, CheckedPicture)]
                # Checkpoints record this, so the first release's placeholders for absent fields stay.
                facts = (size, image, *others) if others else (size, image, None)
                state.update(ascii((*facts, *(texts or [()]))).encode())
        return state.hexdigest()

    def summary(self) -> str:
        shapes = ", ".join(f"{len(items):,} at {width}x{height}" for (width, height), items in self.buckets.items())
        return f"{len(self):,} samples ({shapes})" + (f", {len(self.skipped):,} skipped" if self.skipped else "")


def load_dataset(config: TrainConfig, fields: Fields, seed: int, pool: RankPool, *, skip_bad: bool) -> Dataset:
    """List and check the samples. Every rank must call this, and all get the same result."""
    source = source_name(config)
    listing = list_samples(config, fields, pool)
    pool.require_same((len(listing.samples), len(listing.problems)), source)
    if config.max_train_samples:
        chosen = shuffled(len(listing.samples), derive_seed(seed, "subset"))[: config.max_train_samples]
        listing.samples = [listing.samples[index] for index in sorted(chosen)]
    items, problems = checked(listing, source, fields, pool, skip_bad=skip_bad)
    if not items:
        raise ShardtrainError(f"{source}: no images found")
    return Dataset(bucketed(items, config), problems)


def bucketed(items: list[Item], config: TrainConfig) -> dict[Size, list[Item]]:
    if not config.aspect_ratio_buckets:
        return {(config.resolution, config.resolution): items}
    buckets: dict[Size, list[Item]] = {}
    for item in items:
        size = nearest_bucket(item.image.facts.size, config.resolution, config.bucket_step)
        buckets.setdefault(size, []).append(item)
    return dict(sorted(buckets.items()))


def class_image_names(config: TrainConfig) -> list[str]:
    folder = Path(config.class_data_dir or "")
    return images_among(files_in(folder))[: config.num_class_images] if folder.is_dir() else []


def load_class_images(config: TrainConfig, fields: Fields, pool: RankPool) -> list[Item]:
    """Check DreamBooth's class images, whose every text is the class prompt. Every rank must call this."""
    source, roots = str(config.class_data_dir), (Path(config.class_data_dir or ""),)
    names = pool.on_main(lambda: class_image_names(config))
    listing = Listing([Sample(source, 0, {IMAGE: PictureFile(roots, name)}) for name in names])
    prompt = (config.class_prompt or "",)
    fields = tuple(replace(field, fixed=prompt) if isinstance(field, TextField) else field for field in fields)
    return checked(listing, source, fields, pool, skip_bad=config.skip_bad_samples)[0]
