"""The demo's samples: coloured discs on a dark ground, each with its outline and a caption."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

SIZE = 32
COLOURS = {"red": (235, 60, 50), "green": (70, 220, 90), "blue": (80, 130, 255), "yellow": (240, 220, 60)}
_GROUND = (20, 20, 30)
# Halfway between the ground and the dimmest disc, in the brightest channel.
_DISC_THRESHOLD = 125


class Circle(NamedTuple):
    x: int
    y: int
    radius: int
    colour: str

    @property
    def caption(self) -> str:
        return f"{self.colour} circle"

    def _drawn(self, ground: tuple[int, int, int], **style: object) -> Image.Image:
        image = Image.new("RGB", (SIZE, SIZE), ground)
        ImageDraw.Draw(image).circle((self.x, self.y), self.radius, **style)  # type: ignore[arg-type]
        return image

    def disc(self) -> Image.Image:
        return self._drawn(_GROUND, fill=COLOURS[self.colour])

    def outline(self) -> Image.Image:
        return self._drawn((0, 0, 0), outline="white")

    def overlap(self, image: Image.Image) -> float:
        """Return intersection over union of this circle's area with the bright part of `image`."""
        wanted, found = (np.asarray(picture).max(axis=-1) > _DISC_THRESHOLD for picture in (self.disc(), image))
        return float((wanted & found).sum() / (wanted | found).sum())


def outline_of(image: Image.Image) -> Image.Image:
    """Draw the rim of an image's bright part, white on black."""
    bright = Image.fromarray(np.asarray(image).max(axis=-1) > _DISC_THRESHOLD).convert("L")
    return ImageChops.subtract(bright, bright.filter(ImageFilter.MinFilter(3))).convert("RGB")


def circles() -> list[Circle]:
    """Return every place and size once, shuffled, so that any two slices share no outline."""
    chance = random.Random(0)
    shapes = [(x, y, r) for r in range(5, 11) for x in range(r, SIZE - r) for y in range(r, SIZE - r)]
    chance.shuffle(shapes)
    return [Circle(*shape, chance.choice(list(COLOURS))) for shape in shapes]


def write_dataset(folder: Path, samples: list[Circle]) -> None:
    for name in ("images", "outlines"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    with (folder / "metadata.jsonl").open("w", encoding="utf-8") as metadata:
        for index, circle in enumerate(samples):
            row = {
                "file_name": f"images/{index}.png",
                "conditioning_image": f"outlines/{index}.png",
                "text": circle.caption,
            }
            circle.disc().save(folder / row["file_name"])
            circle.outline().save(folder / row["conditioning_image"])
            metadata.write(json.dumps(row) + "\n")
