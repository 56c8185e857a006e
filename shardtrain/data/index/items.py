"""Items, which are the samples that can be trained on, and the checks that make them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.data.fields import (
    CAPTION,
    IMAGE,
    MODE,
    Fields,
    HoleField,
    ModeField,
    PictureField,
    ReferenceField,
    TextField,
    VideoField,
    picture_fields,
    text_fields,
    video_among,
)
from shardtrain.data.index.scan import Scanned
from shardtrain.data.media.images import have_one_shape
from shardtrain.data.media.video import frames_in
from shardtrain.data.samples import NOT_FOUND, Picture, PictureFile, Sample
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.text import format_size

_PROBLEMS_SHOWN = 20


class CheckedPicture(NamedTuple):
    picture: Picture
    facts: Scanned
    # The index that holds these facts, and that is told if they turn out to be wrong.
    index_folder: Path | None = None


class Item(dict[str, Any]):
    """A usable sample. Each field has a checked picture, a list of them, or a tuple of texts to choose from."""

    __slots__ = ()

    @property
    def image(self) -> CheckedPicture:
        return self[IMAGE]


def each_of(value: Any) -> list[Any]:
    """Return the pictures of a field's value, of which references may be several and a faulty sample has none."""
    return value if isinstance(value, list) else [] if value is None else [value]


def clip_seconds(item: Item, fields: Fields) -> float:
    """Return the length of a sample's video, or of the shortest of those that go together."""
    clips = (item.get(f.name) for f in picture_fields(fields) if isinstance(f, VideoField) or f.follows_clip)
    return min((clip.facts.seconds for clip in clips if clip and clip.facts.seconds), default=0)


class BadSamples(ShardtrainError):
    def __init__(self, problems: Sequence[str], limit: int = _PROBLEMS_SHOWN) -> None:
        self.problems = problems
        rest = " `shardtrain check-data` lists them all." if len(problems) > limit else ""
        super().__init__(
            f"{len(problems):,} {'problem' if len(problems) == 1 else 'problems'} in the training data:\n  "
            + first_few(problems, limit, "\n  ")
            + f"\n\n  Mend the data, or pass --skip_bad_samples.{rest}"
        )


def pictures_of(samples: list[Sample], fields: Fields) -> list[Picture]:
    names = [field.name for field in picture_fields(fields)]
    return [each for sample in samples for name in names for each in each_of(sample.values.get(name))]


def checked(samples: list[Sample], fields: Fields, scanned: Iterable[Scanned | str]) -> Iterator[Item | str]:
    """Yield each sample's item, or why it has none. `scanned` has the facts of `pictures_of` the samples."""
    pictures, texts, results, hints = picture_fields(fields), text_fields(fields), iter(scanned), count()
    video = video_among(fields)

    def check(field: PictureField, value: Any, faults: list[str]) -> Any:
        sound = []
        for picture in each_of(value):
            if isinstance(facts := next(results), Scanned):
                sound.append(CheckedPicture(picture, facts))
                continue
            wants_hint = facts == NOT_FOUND and next(hints) < _PROBLEMS_SHOWN
            hint = picture.hint() if wants_hint and isinstance(picture, PictureFile) else ""
            faults.append(f'{field.label} "{picture.name}" {facts}{hint}')
        if not (value or field.is_optional):
            faults.append(f"no {field.label}")
        return sound if isinstance(field, ReferenceField) else next(iter(sound), None)

    for sample in samples:
        faults: list[str] = []
        item = Item({field.name: check(field, sample.values.get(field.name), faults) for field in pictures})
        for text in texts:
            item[text.name] = text.fixed or sample.values.get(text.name) or _default(text, sample, faults)
            if isinstance(text, ModeField):
                item[text.name] = _modes(text, item[text.name], faults)
        for field in pictures:
            if item.image and item[field.name] and (fault := _misfit(field, item[field.name], item.image, video)):
                faults.append(fault)
        yield f"{sample.place}: {'; '.join(faults)}" if faults else item


def _default(field: TextField, sample: Sample, faults: list[str]) -> tuple[str, ...]:
    if field.default is not None:
        return (field.default,)
    subject = f' for "{sample.image.name}"' if isinstance(sample.image, PictureFile) else ""
    flag = {CAPTION: "default_caption", MODE: "control_mode"}.get(field.name)
    faults.append(f"no {field.label}{subject}{f' (--{flag} supplies one)' if flag else ''}")
    return ()


def _modes(field: ModeField, texts: tuple[str, ...], faults: list[str]) -> tuple[str | None, ...]:
    if texts[1:]:
        faults.append(f"{len(texts)} {field.label}s, where a sample has one")
    faults += [f'{field.label} "{text}" {field.complaint()}' for text in texts if not field.find(text)]
    return tuple(map(field.find, texts))


def _misfit(field: PictureField, value: Any, image: CheckedPicture, video: VideoField | None) -> str | None:
    """Say why pictures that are sound in themselves cannot be trained on, if they cannot."""
    moving = next((each for each in each_of(value) if each.facts.seconds), None)
    # One mask may hold for all of a clip's frames.
    is_clip = isinstance(field, VideoField) or (field.follows_clip and (moving or not isinstance(field, HoleField)))
    if is_clip and bool(moving) != bool(image.facts.seconds):
        return f'of "{image.picture.name}" and its {field.label} "{value.picture.name}", only one is a video'
    if isinstance(field, VideoField):
        return _too_short(field, value)
    if moving and not is_clip:
        return f'{field.label} "{moving.picture.name}" is a video, and must be a still image'
    if moving and video and (fault := _out_of_step(field, moving, image, video)):
        return fault
    if isinstance(field, ReferenceField):
        excess = f'image "{image.picture.name}" has {len(value)} {field.label}s, and the model takes {field.most}'
        return excess if len(value) > field.most else None
    if not field.shares_crop or field.takes_any_shape or have_one_shape(image.facts.size, value.facts.size):
        return None
    return (
        f'image "{image.picture.name}" is {format_size(*image.facts.size)}, but {field.label} '
        f'"{value.picture.name}" is {format_size(*value.facts.size)}, another shape'
    )


def _out_of_step(field: PictureField, value: CheckedPicture, image: CheckedPicture, video: VideoField) -> str | None:
    """Allow a difference of one frame, which tools that write videos often add or lose."""
    seconds, own = image.facts.seconds, value.facts.seconds
    if abs(frames_in(seconds, video.fps) - frames_in(own, video.fps)) <= 1:
        return _too_short(video, value) if own < seconds else None
    return f'video "{image.picture.name}" lasts {seconds:.2f} s, but {field.label} "{value.picture.name}" {own:.2f} s'


def _too_short(field: VideoField, video: CheckedPicture) -> str | None:
    name, seconds = video.picture.name, video.facts.seconds
    if field.is_generated:
        return None
    if not seconds:
        return None if field.takes_images else f'"{name}" is an image, so there is nothing to follow its first frame'
    if (frames := frames_in(seconds, field.fps)) >= min(field.lengths):
        return None
    return (
        f'video "{name}" is too short: its {seconds:.2f} s are {frames} frames at {field.fps:g} fps, '
        f"and the shortest of --num_frames is {min(field.lengths)}"
    )
