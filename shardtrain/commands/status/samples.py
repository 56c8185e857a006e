"""This module picks a run's validation sheets for the page, and shrinks them."""

import base64
import io
import re
from pathlib import Path

from PIL import Image

_MOST_SHEETS = 8
_LARGEST_SIZE = (768, 1536)


def sheets_in(run: Path) -> dict[int, Path]:
    """Return the contact sheets by step."""
    paths = run.glob("validation/step-*/contact-sheet.png")
    found = {int(match[1]): path for path in paths if (match := re.fullmatch(r"step-([0-9]+)", path.parent.name))}
    return dict(sorted(found.items()))


def spread(steps: list[int]) -> list[int]:
    """Choose a few of the steps evenly, with the first and the last among them."""
    if len(steps) <= _MOST_SHEETS:
        return steps
    return [steps[place * (len(steps) - 1) // (_MOST_SHEETS - 1)] for place in range(_MOST_SHEETS)]


def data_url(path: Path) -> str | None:
    """Return the image as a small JPEG, or None if it cannot be read."""
    encoded = io.BytesIO()
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.thumbnail(_LARGEST_SIZE)
            image.convert("RGB").save(encoded, "JPEG", quality=85)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
