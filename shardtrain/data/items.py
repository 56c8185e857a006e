"""This module checks samples: each becomes an item that can be trained on, or a message that says why not."""

from typing import Any, NamedTuple

from shardtrain.data.fields import CAPTION, IMAGE, Fields, TextField, picture_fields, text_fields
from shardtrain.data.samples import NOT_FOUND, Listing, Picture, PictureFile, Sample
from shardtrain.data.scan import Scanned, scan
from shardtrain.data.stamps import require_unchanged
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.heartbeat import note_progress

# A conditioning image may be a resized copy, whose sides were rounded to a multiple of 64 or so.
_ASPECT_TOLERANCE = 0.07
_PROBLEMS_SHOWN = 20


class CheckedPicture(NamedTuple):
    picture: Picture
    facts: Scanned


class Item(dict[str, Any]):
    """This is a sample that is known to be usable. Each field has a checked picture, or the texts to choose from."""

    __slots__ = ()

    @property
    def image(self) -> CheckedPicture:
        return self[IMAGE]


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
    listing: Listing, source: str, fields: Fields, pool: RankPool, *, skip_bad: bool
) -> tuple[list[Item], list[str]]:
    """Return the usable samples, and what was skipped. Every rank must call this."""
    pictures, texts = picture_fields(fields), text_fields(fields)
    listed = [picture for sample in listing.samples for field in pictures if (picture := sample.values.get(field.name))]
    results = iter(scan(listed, source, pool))
    with pool.together():
        require_unchanged(listing.containers)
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
        note_progress()
        faults: list[str] = []
        item = Item({field.name: check(field.label, sample.values.get(field.name), faults) for field in pictures})
        for text in texts:
            item[text.name] = text.fixed or sample.values.get(text.name) or _default(text, sample, faults)
        for field in pictures:
            if field.shares_crop and item.image and item[field.name]:
                faults += _mismatch(item.image, item[field.name], field.label)
        if faults:
            problems.append(f"{sample.place}: {'; '.join(faults)}")
        else:
            items.append(item)
    if problems and not (skip_bad and items):
        raise BadSamples(problems)
    return items, problems


def _default(field: TextField, sample: Sample, faults: list[str]) -> tuple[str, ...]:
    if field.default is not None:
        return (field.default,)
    subject = f' for "{sample.image.name}"' if isinstance(sample.image, PictureFile) else ""
    faults.append(f"no {field.label}{subject}{' (--default_caption supplies one)' if field.name == CAPTION else ''}")
    return ()


def _mismatch(image: CheckedPicture, other: CheckedPicture, label: str) -> list[str]:
    (width, height), (other_width, other_height) = image.facts.size, other.facts.size
    if abs(width * other_height / (height * other_width) - 1) <= _ASPECT_TOLERANCE:
        return []
    return [
        f'image "{image.picture.name}" is {width}x{height}, but {label} '
        f'"{other.picture.name}" is {other_width}x{other_height}, another shape'
    ]
