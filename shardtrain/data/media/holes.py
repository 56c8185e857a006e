"""The holes that are drawn for a sample that has no mask."""

from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw

from shardtrain.data.media.images import Size
from shardtrain.utils.seeds import derive_seed, uniform


class Hole(NamedTuple):
    kind: str
    seed: int = 0

    @staticmethod
    def among(kinds: Sequence[str], seed: int) -> "Hole":
        kind = kinds[int(uniform(seed, "kind of hole") * len(kinds))]
        return WHOLE if kind == WHOLE.kind else Hole(kind, derive_seed(seed, "hole"))

    def mask(self, size: Size) -> Image.Image:
        """Draw the hole in white on black."""
        image = Image.new("L", size)
        _PAINTERS[self.kind](ImageDraw.Draw(image), size, Random(self.seed))
        return image


WHOLE = Hole("whole")


def _box(size: Size, shares: Sequence[float], random: Random) -> tuple[int, int, int, int]:
    """Place a box that takes these shares of the width and of the height."""
    width, height = (max(1, round(side * share)) for side, share in zip(size, shares, strict=True))
    left, top = round(random.uniform(0, size[0] - width)), round(random.uniform(0, size[1] - height))
    return left, top, left + width - 1, top + height - 1


def _boxes(draw: ImageDraw.ImageDraw, size: Size, random: Random) -> None:
    for _ in range(int(random.uniform(1, 4))):
        draw.rectangle(_box(size, [random.uniform(0.2, 0.6) for _ in size], random), fill=255)


def _strokes(draw: ImageDraw.ImageDraw, size: Size, random: Random) -> None:
    for _ in range(int(random.uniform(1, 4))):
        radius = max(1, min(size) * random.uniform(0.03, 0.1))
        x, y = (random.uniform(0, side - 1) for side in size)
        for _ in range(int(random.uniform(3, 8))):
            start = x, y
            x, y = (
                min(max(at + side * random.uniform(-0.3, 0.3), 0), side - 1)
                for at, side in zip(start, size, strict=True)
            )
            draw.line((start, (x, y)), fill=255, width=round(2 * radius))
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=255)


def _border(draw: ImageDraw.ImageDraw, size: Size, random: Random) -> None:
    """Keep one box, which two times in three spans the whole width or the whole height."""
    spanned = int(random.uniform(0, 3))
    shares = [1 if axis == spanned else random.uniform(0.4, 0.85) for axis in (0, 1)]
    _whole(draw, size, random)
    draw.rectangle(_box(size, shares, random), fill=0)


def _whole(draw: ImageDraw.ImageDraw, size: Size, random: Random) -> None:
    draw.rectangle((0, 0, *size), fill=255)


_PAINTERS: dict[str, Callable[[ImageDraw.ImageDraw, Size, Random], None]] = {
    "box": _boxes,
    "stroke": _strokes,
    "border": _border,
    "whole": _whole,
}
