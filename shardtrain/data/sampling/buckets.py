"""Each sample's bucket. All samples of an update come from one, so their tensors are alike."""

import math
from functools import cache
from typing import Any, NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Fields, references_among, video_among
from shardtrain.data.index.items import CheckedPicture, Item, clip_seconds, each_of
from shardtrain.data.media.images import Size, have_one_shape
from shardtrain.data.media.video import frames_in
from shardtrain.utils.text import format_size

_MOST_ELONGATED = 4


class Bucket(NamedTuple):
    size: Size
    frames: int = 1
    references: tuple[Size, ...] = ()

    @property
    def pixels(self) -> int:
        return self.frames * math.prod(self.size) + sum(map(math.prod, self.references))

    @staticmethod
    def from_json(written: list[Any]) -> "Bucket":
        (width, height), frames, references = written
        return Bucket((width, height), frames, tuple(map(tuple, references)))

    def __str__(self) -> str:
        size, *references = (format_size(*each) for each in (self.size, *self.references))
        length = f" and {self.frames} frames" if self.frames > 1 else ""
        return size + length + (f" from {' + '.join(references)}" if references else "")


def identity_of(item: Item, bucket: Bucket) -> bytes:
    """Describe a sample by its content, for fingerprints. Checkpoints record those, so this must not change."""
    values = [each for value in item.values() for each in each_of(value)]
    image, *others = (each.facts.content or each.picture.name for each in values if isinstance(each, CheckedPicture))
    texts = [each for each in values if not isinstance(each, CheckedPicture)]
    size = bucket.size if bucket == Bucket(bucket.size) else tuple(bucket)
    return ascii((size, image, *(others or (None,)), *(texts or [()]))).encode()


def bucket_of(item: Item, fields: Fields, config: TrainConfig) -> Bucket:
    facts, frames, references = item.image.facts, 1, []
    size = training_size(facts.size, config)
    if (video := video_among(fields)) and (facts.seconds or video.is_generated):
        most = math.inf if video.is_generated else frames_in(clip_seconds(item, fields), video.fps)
        frames = max(length for length in video.lengths if length <= most)
    if field := references_among(fields):
        shapes = [reference.facts.size for reference in item[field.name]]
        references = [
            size if field.letterbox or have_one_shape(facts.size, shape) else own_size(shape, config)
            for shape in shapes
        ]
    return Bucket(size, frames, tuple(references))


def usual_bucket(fields: Fields, config: TrainConfig) -> Bucket:
    """Guess the largest bucket without the data."""
    size = max(config.bucket_sizes, key=math.prod, default=(config.resolution, config.resolution))
    video = video_among(fields)
    return Bucket(size, max(video.lengths) if video else 1, (size,) if references_among(fields) else ())


def training_size(original: Size, config: TrainConfig) -> Size:
    return own_size(original, config) if config.aspect_ratio_buckets else (config.resolution, config.resolution)


def own_size(original: Size, config: TrainConfig) -> Size:
    """Return the size that keeps a picture's shape best, whether or not the images have buckets."""
    step = config.bucket_step if config.aspect_ratio_buckets else min(TrainConfig.bucket_step, config.resolution)
    return nearest_bucket(original, config.resolution, step, config.bucket_sizes)


@cache
def _shapes(resolution: int, step: int) -> list[Size]:
    side = resolution // step * step
    shapes = {(side, side)}
    for short in range(step, resolution + 1, step):
        long = resolution**2 // short // step * step
        if long <= _MOST_ELONGATED * short:
            shapes |= {(short, long), (long, short)}
    return sorted(shapes)


@cache
def nearest_bucket(original: Size, resolution: int, step: int, listed: tuple[Size, ...] = ()) -> Size:
    """Return the closest in shape: of `listed`, or else of at most `resolution` squared pixels in steps of `step`."""
    ratio = original[0] / original[1]
    return min(listed or _shapes(resolution, step), key=lambda shape: abs(math.log(shape[0] / shape[1] / ratio)))
