"""The part of each picture or video that a visit sees."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from shardtrain.data.fields import (
    IMAGE,
    MASK,
    Fields,
    MaskField,
    ReferenceField,
    VideoField,
    picture_fields,
    video_among,
)
from shardtrain.data.index.items import CheckedPicture, Item, clip_seconds, each_of
from shardtrain.data.media.images import Frame, Reading, centred, have_one_shape
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.media.video import frames_in
from shardtrain.data.sampling.buckets import Bucket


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
    item: Item, fields: Fields, bucket: Bucket, frame: Frame, window: Window | None, strength: float = 0.5
) -> dict[str, Any]:
    """Frame each of the item's pictures, given the image's frame. `strength` runs from 0 to 1."""
    # An alpha channel that is a mask says what to learn, and not what to paint white.
    alpha_is_mask = MASK in item and not item[MASK] and item.image.facts.has_alpha
    of_image: Reading = "colours" if alpha_is_mask else "shown"
    values: dict[str, Any] = {}
    for field in picture_fields(fields):
        value = item.get(field.name, item.image)
        if field.is_blank:
            values[field.name] = Crop(value, centred(frame.size, frame.size), window, is_blank=True)
        elif field.transform:
            strengths = TRANSFORMS[field.transform].strengths
            transform = (field.transform, strengths[int(strength * len(strengths))])
            values[field.name] = Crop(value, frame, reading=of_image, transform=transform)
        elif isinstance(field, MaskField):
            values[field.name] = Crop(value or item.image, frame, reading="mask" if value else "alpha", is_mask=True)
        elif field.name == IMAGE:
            values[field.name] = Crop(value, frame, window, of_image)
        elif isinstance(field, ReferenceField):
            values[field.name] = [
                Crop(each, frame)
                if have_one_shape(item.image.facts.size, each.facts.size)
                else Crop(each, centred(each.facts.size, size, frame.flip))
                for each, size in zip(value, bucket.references, strict=True)
            ]
        else:
            is_aligned = field.shares_crop and have_one_shape(item.image.facts.size, value.facts.size)
            own = frame if is_aligned else centred(value.facts.size, frame.size, frame.flip and field.shares_crop)
            values[field.name] = Crop(value, own, window if isinstance(field, VideoField) else None)
    return values
