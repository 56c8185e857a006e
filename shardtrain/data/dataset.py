"""From a source to checked samples in buckets."""

from dataclasses import dataclass
from pathlib import Path

import xxhash

from shardtrain.config.schema import TrainConfig
from shardtrain.data.buckets import nearest_bucket
from shardtrain.data.images import Size
from shardtrain.data.items import Item, checked
from shardtrain.data.order import shuffled
from shardtrain.data.samples import Listing, Needs, PictureFile, Sample
from shardtrain.data.sources import list_samples, source_name
from shardtrain.data.sources.folders import files_in, images_among
from shardtrain.data.workers import Workers
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.seeds import derive_seed


@dataclass
class Dataset:
    buckets: dict[Size, list[Item]]
    # What was left out under --skip_bad_samples.
    skipped: list[str]

    def __len__(self) -> int:
        return sum(map(len, self.buckets.values()))

    def fingerprint(self) -> str:
        """Changes with any image, caption or bucket, but not when the files move."""
        state = xxhash.xxh3_128()
        for size, items in self.buckets.items():
            for image, conditioning, captions in items:
                facts = (size, image.facts.content, conditioning and conditioning.facts.content, captions)
                state.update(ascii(facts).encode())
        return state.hexdigest()

    def summary(self) -> str:
        shapes = ", ".join(f"{len(items):,} at {width}x{height}" for (width, height), items in self.buckets.items())
        return f"{len(self):,} samples ({shapes})" + (f", {len(self.skipped):,} skipped" if self.skipped else "")


def load_dataset(config: TrainConfig, needs: Needs, workers: Workers) -> Dataset:
    """A collective, with the same result on every rank."""
    source = source_name(config)
    listing = list_samples(config, needs, workers)
    workers.require_same((len(listing.samples), len(listing.problems)), source)
    if config.max_train_samples:
        chosen = shuffled(len(listing.samples), derive_seed(config.run_seed, "subset"))[: config.max_train_samples]
        listing.samples = [listing.samples[index] for index in sorted(chosen)]
    items, problems = checked(listing, source, config, needs, workers)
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


def load_class_images(config: TrainConfig, workers: Workers) -> list[Item]:
    """A collective."""
    source, roots = str(config.class_data_dir), (Path(config.class_data_dir or ""),)
    names = workers.world.channel.on_main(lambda: class_image_names(config))
    listing = Listing([Sample(source, 0, PictureFile(roots, name), None, ()) for name in names])
    return checked(listing, source, config, Needs(captions=(config.class_prompt or "",)), workers)[0]
