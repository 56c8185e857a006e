"""A run's validation sheets, picked and shrunk for the page."""

import base64
import io
import re
from pathlib import Path

from PIL import PngImagePlugin

_MOST_SHEETS = 8
_MOST_WIDTH, _MOST_HEIGHT = 768, 3072
# Sheets are our own, and may be far larger than the pictures that Pillow expects.
_MOST_PIXELS = 2**30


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


def data_url(path: Path) -> tuple[str, float] | None:
    """Return the top of a sheet as a small JPEG, and the share of it that this is. None if it cannot be read."""
    encoded = io.BytesIO()
    try:
        with PngImagePlugin.PngImageFile(path) as image:
            width, height = image.size
            kept = min(height, _MOST_HEIGHT * max(width, _MOST_WIDTH) // _MOST_WIDTH)
            if width * height > _MOST_PIXELS:
                return None
            top = image.resize(
                (min(width, _MOST_WIDTH), min(kept, kept * _MOST_WIDTH // width) or 1),
                box=(0, 0, width, kept),
                reducing_gap=2,
            )
            top.convert("RGB").save(encoded, "JPEG", quality=85)
    except (OSError, ValueError, SyntaxError):
        return None
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}", kept / height
