"""Checking samples: each becomes an item that can be trained on, or a message that says why not."""

from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.samples import NOT_FOUND, Listing, Needs, Picture, PictureFile
from shardtrain.data.scan import Scanned, scan
from shardtrain.data.workers import Workers
from shardtrain.runtime.errors import ShardtrainError, first_few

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
            f"{len(problems):,} {'problem' if len(problems) == 1 else 'problems'} in the training data:\n  "
            + first_few(problems, limit, "\n  ")
            + f"\nMend the data, or pass --skip_bad_samples.{rest}"
        )


def checked(
    listing: Listing, source: str, config: TrainConfig, needs: Needs, workers: Workers
) -> tuple[list[Item], list[str]]:
    """The usable samples, and what was skipped. A collective."""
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
            wants_hint = facts == NOT_FOUND and len(problems) < _PROBLEMS_SHOWN
            hint = picture.hint() if wants_hint and isinstance(picture, PictureFile) else ""
            faults.append(f'{role} "{picture.name}" {facts}{hint}')
        return None

    for sample in listing.samples:
        faults: list[str] = []
        image = check("image", sample.image, faults)
        conditioning = check("conditioning image", sample.conditioning, faults) if needs.conditioning else None
        captions = (sample.captions or default_captions) if needs.captions is None else needs.captions
        if needs.captions is None and not captions:
            subject = f' for "{sample.image.name}"' if isinstance(sample.image, PictureFile) else ""
            faults.append(f"no caption{subject} (--default_caption supplies one)")
        if image and conditioning:
            faults += _mismatch(image, conditioning)
        if image and not faults:
            items.append(Item(image, conditioning, captions))
        else:
            problems.append(f"{sample.place}: {'; '.join(faults)}")
    if problems and not (config.skip_bad_samples and items):
        raise BadSamples(problems)
    return items, problems


def _mismatch(image: CheckedPicture, conditioning: CheckedPicture) -> list[str]:
    (width, height), (other_width, other_height) = image.facts.size, conditioning.facts.size
    if abs(width * other_height / (height * other_width) - 1) <= _ASPECT_TOLERANCE:
        return []
    return [
        f'image "{image.picture.name}" is {width}x{height}, but conditioning image '
        f'"{conditioning.picture.name}" is {other_width}x{other_height}, another shape'
    ]
