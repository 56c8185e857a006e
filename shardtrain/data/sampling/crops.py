"""The part of each picture or video that a visit sees."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from shardtrain.data.fields import (
    HOLE,
    IMAGE,
    KEPT,
    MASK,
    Fields,
    HoleField,
    MaskField,
    PictureField,
    ReferenceField,
    VideoField,
    has_dropout,
    picture_fields,
    video_among,
)
from shardtrain.data.index.items import CheckedPicture, Item, clip_seconds, each_of
from shardtrain.data.media.holes import WHOLE, Hole
from shardtrain.data.media.images import Frame, Reading, Size, centred, covering, have_one_shape
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.media.video import frames_in
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.utils.seeds import derive_seed


class Window(NamedTuple):
    """Consecutive frames of a video that has been resampled to `fps`."""

    first: int
    frames: int
    fps: float
    # How many times each frame is repeated.
    held: int = 1


class Crop(NamedTuple):
    """A picture as one visit sees it."""

    picture: CheckedPicture
    frame: Frame
    window: Window | None = None
    reading: Reading = "shown"
    is_mask: bool = False
    # The name of a conditioning transform, and its strength.
    transform: tuple[str, Any] | None = None
    is_blank: bool = False
    # The grey level of a blank picture, and of an erased part.
    fill: float = 0.5
    # A mask, and its value in the part that is erased.
    erased: "tuple[Crop, bool] | None" = None
    # Whether it is the mask of a hole, and what is drawn in place of reading one.
    is_hole: bool = False
    drawn: Hole | None = None
    # See `ReferenceField`.
    letterbox: int | None = None
    # In place of the run's.
    interpolation: str | None = None

    @property
    def geometry(self) -> list[int]:
        """The original height and width, the crop's top and left, and its height and width."""
        original = self.frame.size if self.is_blank else self.picture.facts.size
        return [*original[::-1], *self.frame.corner[::-1], *self.frame.size[::-1]]

    @property
    def shape(self) -> Bucket:
        return Bucket(self.frame.size, self.window.frames * self.window.held if self.window else 1)


def crops_among(values: Iterable[Any]) -> list[Crop]:
    return [each for value in values for each in each_of(value) if isinstance(each, Crop)]


def windows(item: Item, fields: Fields, bucket: Bucket) -> list[Window] | list[None]:
    """Spread as many clips over a video as it has room for. They are few, so that all can be precomputed."""
    if not (video := video_among(fields)):
        return [None]
    if video.is_generated:
        return [Window(0, 1, video.fps, held=bucket.frames)]
    spare = max(0, frames_in(clip_seconds(item, fields), video.fps) - bucket.frames)
    steps = round(spare / bucket.frames)
    return [Window(spare * step // max(1, steps), bucket.frames, video.fps) for step in range(steps + 1)]


def crops(
    item: Item,
    fields: Fields,
    bucket: Bucket,
    frame: Frame,
    window: Window | None,
    strength: float = 0.5,
    *,
    seed: int | None = None,
    is_kept: bool = True,
) -> dict[str, Any]:
    """Frame each of the item's pictures, given the image's frame.

    `strength` runs from 0 to 1. Without a `seed`, a sample always has the same drawn hole.
    """
    # An alpha channel that is a mask says what to learn, and not what to paint white.
    alpha_is_mask = MASK in item and not item[MASK] and item.image.facts.has_alpha
    of_image: Reading = "colours" if alpha_is_mask else "shown"
    values: dict[str, Any] = {KEPT: float(is_kept)} if has_dropout(fields) else {}
    for field in picture_fields(fields):
        value = item.get(field.made_from or field.name, item.image)
        clip = window if isinstance(field, VideoField) or field.follows_clip else None
        if field.is_blank:
            values[field.name] = Crop(value, centred(frame.size, frame.size), window, is_blank=True)
        elif isinstance(field, HoleField) and value and is_kept:
            own = _beside(item, field, value, frame, clip if value.facts.seconds else _held(clip))
            values[field.name] = own._replace(reading="mask", is_hole=True)
        elif isinstance(field, HoleField):
            seed = derive_seed(0, item.image.facts.content or item.image.picture.name) if seed is None else seed
            drawn = Hole.among(field.kinds, seed) if is_kept else WHOLE
            values[field.name] = Crop(item.image, frame, _held(clip), is_hole=True, drawn=drawn)
        elif field.fill is not None and not (is_kept and (value or field.made_from)):
            values[field.name] = _blank(Crop(item.image, frame, clip), field.fill)
        elif field.transform:
            strengths = TRANSFORMS[field.transform].strengths
            transform = (field.transform, strengths[int(strength * len(strengths))])
            values[field.name] = Crop(value, frame, clip, of_image, transform=transform)
        elif field.side:
            values[field.name] = _central_square(value or item.image, field.side)
        elif isinstance(field, MaskField):
            values[field.name] = Crop(value or item.image, frame, reading="mask" if value else "alpha", is_mask=True)
        elif field.name == IMAGE or (field.made_from and (value or item.image) is item.image):
            values[field.name] = Crop(item.image, frame, window if field.name == IMAGE else clip, of_image)
        elif isinstance(field, ReferenceField):
            values[field.name] = [
                _reference(item, field, *each, frame) for each in zip(value, bucket.references, strict=True)
            ]
        else:
            values[field.name] = _beside(item, field, value, frame, clip)
    return values | {f.name: _erased(values[f.name], f, values[HOLE]) for f in picture_fields(fields) if f.erases}


def _beside(item: Item, field: PictureField, value: CheckedPicture, frame: Frame, window: Window | None) -> Crop:
    if field.shares_crop and have_one_shape(item.image.facts.size, value.facts.size):
        return Crop(value, frame, window)
    return Crop(value, centred(value.facts.size, frame.size, frame.flip and field.shares_crop), window)


def _reference(item: Item, field: ReferenceField, value: CheckedPicture, size: Size, frame: Frame) -> Crop:
    if field.letterbox:
        return Crop(value, centred(size, size, frame.flip), letterbox=field.letterbox)
    is_aligned = have_one_shape(item.image.facts.size, value.facts.size)
    return Crop(value, frame if is_aligned else centred(value.facts.size, size, frame.flip))


def _central_square(picture: CheckedPicture, side: int) -> Crop:
    width, height = resized = covering(picture.facts.size, (side, side))
    frame = Frame(resized, ((width - side) // 2, (height - side) // 2), (side, side), flip=False)
    return Crop(picture, frame, interpolation="bicubic")


def _held(window: Window | None) -> Window | None:
    """Return a window of the same length in which one frame stands still."""
    return window and Window(0, 1, window.fps, held=window.frames * window.held)


def _blank(crop: Crop, fill: float) -> Crop:
    """Keep only the shape, so that all such pictures share one stored encoding."""
    return Crop(crop.picture, centred(crop.frame.size, crop.frame.size), _held(crop.window), is_blank=True, fill=fill)


def _erased(crop: Crop, field: PictureField, hole: Crop) -> Crop:
    assert field.fill is not None
    if crop.is_blank or (hole.drawn == WHOLE and field.erases == "rest"):
        return crop
    if hole.drawn == WHOLE:
        return _blank(crop, field.fill)
    return crop._replace(erased=(hole, field.erases == "hole"), fill=field.fill)
