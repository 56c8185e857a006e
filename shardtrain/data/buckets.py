"""This module chooses each image's aspect-ratio bucket."""

import math
from functools import cache

from shardtrain.data.images import Size

_MOST_ELONGATED = 4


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
