"""From a source to checked samples in buckets."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.buckets import nearest_bucket
from shardtrain.data.images import Size
from shardtrain.data.order import shuffled
from shardtrain.data.samples import Listing, Needs, Picture, PictureFile, Sample
from shardtrain.data.scan import Scanned, digest, scan
from shardtrain.data.sources import list_samples, source_name
from shardtrain.data.sources.folders import files_in, images_among
from shardtrain.data.workers import Workers
from shardtrain.runtime.errors import ShardtrainError, first_few
from shardtrain.runtime.seeds import derive_seed

# A conditioning image may be a resized copy, whose sides were rounded to a multiple of 64 or so.
_ASPECT_TOLERANCE = 0.07
_PROBLEMS_SHOWN = 20


class CheckedPicture(NamedTuple):
    picture: Picture
    facts: Scanned


class Item(NamedTuple):
    """A sample that is known to be usable."""

    image: CheckedPicture
    conditioning: CheckedPicture | None
    captions: tuple[str, ...]


class BadSamples(ShardtrainError):
    def __init__(self, problems: list[str], limit: int = _PROBLEMS_SHOWN) -> None:
        self.problems = problems
        rest = " `shardtrain check-data` lists them all." if len(problems) > limit else ""
        super().__init__(
            f"{len(problems)} {'problem' if len(problems) == 1 else 'problems'} in the training data:\n  "
            + first_few(problems, limit, "\n  ")
            + f"\nMend the data, or pass --skip_bad_samples.{rest}"
        )


@dataclass
class Dataset:
    buckets: dict[Size, list[Item]]
    # What was left out under --skip_bad_samples.
    skipped: list[str]

    def __len__(self) -> int:
        return sum(map(len, self.buckets.values()))

    def fingerprint(self) -> str:
        """Changes with any image, caption or bucket, but not when the files move."""
        return digest(
            "".join(
                digest(
                    repr(
                        (
                            size,
                            item.image.facts.content,
                            item.conditioning and item.conditioning.facts.content,
                            item.captions,
                        )
                    )
                )
                for size, items in self.buckets.items()
                for item in items
            )
        )

    def summary(self) -> str:
        shapes = ", ".join(f"{len(items):,} at {width}x{height}" for (width, height), items in self.buckets.items())
        return f"{len(self):,} samples ({shapes})" + (f", {len(self.skipped):,} skipped" if self.skipped else "")


def load_dataset(config: TrainConfig, needs: Needs, workers: Workers) -> Dataset:
    """A collective, with the same result on every rank."""
    source = source_name(config)
    listing = list_samples(config, needs, workers)
    if len(set(workers.world.channel.gather(len(listing.samples)))) > 1:
        raise ShardtrainError(f"{source} does not have the same samples on all nodes")
    if config.max_train_samples:
        chosen = shuffled(len(listing.samples), derive_seed(config.run_seed, "subset"))[: config.max_train_samples]
        listing.samples = [listing.samples[index] for index in sorted(chosen)]
    items, problems = _checked(listing, source, config, needs, workers)
    if problems and not (config.skip_bad_samples and items):
        raise BadSamples(problems)
    if not items:
        raise ShardtrainError(f"{source}: no images found")
    return Dataset(bucketed(items, config), problems)


def bucketed(items: list[Item], config: TrainConfig) -> dict[Size, list[Item]]:
    if not config.aspect_ratio_buckets:
        return {(config.resolution, config.resolution): items}
    buckets: dict[Size, list[Item]] = {}
    for item in items:
        buckets.setdefault(nearest_bucket(item.image.facts.size, config.resolution, config.bucket_step), []).append(
            item
        )
    return dict(sorted(buckets.items()))


def class_image_names(config: TrainConfig) -> list[str]:
    folder = Path(config.class_data_dir or "")
    return images_among(files_in(folder))[: config.num_class_images] if folder.is_dir() else []


def load_class_images(config: TrainConfig, workers: Workers) -> list[Item]:
    """A collective."""
    source, roots = str(config.class_data_dir), (Path(config.class_data_dir or ""),)
    names = workers.world.channel.on_main(lambda: class_image_names(config))
    listing = Listing([Sample(source, 0, PictureFile(roots, name), None, ()) for name in names])
    items, problems = _checked(listing, source, config, Needs(captions=(config.class_prompt or "",)), workers)
    if problems and not (config.skip_bad_samples and items):
        raise BadSamples(problems)
    return items


def _checked(
    listing: Listing, source: str, config: TrainConfig, needs: Needs, workers: Workers
) -> tuple[list[Item], list[str]]:
    pictures = [picture for sample in listing.samples for picture in (sample.image, sample.conditioning) if picture]
    results = iter(scan(pictures, source, workers))
    default_captions = () if config.default_caption is None else (config.default_caption,)
    items, problems = [], list(listing.problems)

    def check(role: str, picture: Picture | None, faults: list[str]) -> CheckedPicture | None:
        if picture is None:
            faults.append(f"no {role}")
        elif isinstance(facts := next(results), Scanned):
            return CheckedPicture(picture, facts)
        else:
            wants_hint = facts == "not found" and len(problems) < _PROBLEMS_SHOWN
            hint = picture.hint() if wants_hint and isinstance(picture, PictureFile) else ""
            faults.append(f'{role} "{picture.name}" {facts}{hint}')
        return None

    for sample in listing.samples:
        faults: list[str] = []
        image = check("image", sample.image, faults)
        conditioning = check("conditioning image", sample.conditioning, faults) if needs.conditioning else None
        captions = (sample.captions or default_captions) if needs.captions is None else needs.captions
        if needs.captions is None and not captions:
            faults.append(
                f'no caption for "{sample.image.name if sample.image else ""}" (--default_caption supplies one)'
            )
        if image and conditioning:
            (width, height), (other_width, other_height) = image.facts.size, conditioning.facts.size
            if abs(width * other_height / (height * other_width) - 1) > _ASPECT_TOLERANCE:
                faults.append(
                    f'image "{image.picture.name}" is {width}x{height}, but conditioning image '
                    f'"{conditioning.picture.name}" is {other_width}x{other_height}, another shape'
                )
        if image and not faults:
            items.append(Item(image, conditioning, captions))
        else:
            problems.append(f"{sample.place}: {'; '.join(faults)}")
    return items, problems
