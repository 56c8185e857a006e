"""Reading metrics.jsonl in bounded memory, while a job may be writing it."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, float]

VALIDATED = "validation_"
_TAIL_BYTES = 1 << 17
_MOST_POINTS, _MOST_CURVES = 400, 64
# No metric comes near this, and sums of such numbers stay finite.
_LARGEST = 1e100


def last_updates(path: Path, count: int) -> list[Row]:
    """Return the rows of the last updates. A validation may have a row of its own, which is left out."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        rows = _rows(file.read(_TAIL_BYTES).splitlines(keepends=True))
        return [_numbers(row) for row in rows if "loss" in row][-count:]


def curves(path: Path, last_step: int) -> dict[str, list[tuple[float, float]]]:
    """Return each metric by step. In a long run, a point is the mean of several neighbouring updates."""
    width = max(1, -(-last_step // _MOST_POINTS))
    sums: dict[str, dict[float, tuple[float, float, int]]] = {}
    with path.open("rb") as file:
        for row in map(_numbers, _rows(iter(lambda: file.readline(_TAIL_BYTES), b""))):
            step = row.pop("step")
            for name, value in row.items():
                if step <= last_step and (name in sums or len(sums) < _MOST_CURVES):
                    points, place = sums.setdefault(name, {}), (step - 1) // width
                    steps, values, count = points.get(place, (0, 0, 0))
                    points[place] = (steps + step, values + value, count + 1)
    return {name: sorted((steps / n, values / n) for steps, values, n in each.values()) for name, each in sums.items()}


def _rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield each whole line. A kill or a full disk may have torn any line."""
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict) and type(row.get("step")) is int and 0 <= row["step"] < _LARGEST:
            yield row


def _numbers(row: dict[str, Any]) -> Row:
    return {name: value for name, value in row.items() if is_drawable(value)}


def is_drawable(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST
