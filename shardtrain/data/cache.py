"""Indexes and stored encodings say what they are and when they were last used, so that they can be pruned."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

INDEXES, ENCODINGS = "indexes", "encodings"
_LABEL = "label.txt"
_DIGEST = "[0-9a-f]{32}"
# All that an index or a store has in its folder. Hidden files are unfinished writes, or the file system's own.
_OWN_NAME = re.compile(
    rf"{_DIGEST}\.(note|listed|checked|table|scan|scanned|wanted|part|missing|safetensors|entries|files)"
    rf"|{re.escape(_LABEL)}|verified|refuted-.+|\..+"
)
# A running job renews its mark this often, so a folder that has been idle for twice as long has no job.
MARK_SECONDS = 3600.0


class Cached(NamedTuple):
    folder: Path
    label: str
    size: int
    idle_seconds: float

    @property
    def may_be_in_use(self) -> bool:
        return self.idle_seconds < 2 * MARK_SECONDS


def note_use(folder: Path, label: str) -> None:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _LABEL).write_text(label, encoding="utf-8", errors="replace")


class UseMark:
    """Calling this keeps a folder marked as in use, at the cost of looking at the clock."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._due = folder, 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + MARK_SECONDS
            with suppress(OSError):
                os.utime(self._folder / _LABEL)


def cached_in(root: Path) -> Iterator[Cached]:
    """List a root's folders. Only those with a digest for a name, and with only our files in them, count."""
    for folder in sorted(root.iterdir()) if root.is_dir() else ():
        if not re.fullmatch(_DIGEST, folder.name) or folder.is_symlink():
            continue
        with suppress(OSError):
            names = [path.name for path in folder.iterdir()]
            # A store may have no label.
            is_marked = _LABEL in names or any(name.endswith(".safetensors") for name in names)
            if not (is_marked and all(map(_OWN_NAME.fullmatch, names))):
                continue
            label = (folder / _LABEL).read_text(encoding="utf-8", errors="replace") if _LABEL in names else "encodings"
            files = [path.lstat() for path in folder.rglob("*")]
            used = max(status.st_mtime for status in files)
            yield Cached(folder, label, sum(status.st_size for status in files), time.time() - used)
