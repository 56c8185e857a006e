"""What the cache holds, and what of it must not be removed."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardtrain.cache.folders import LABEL, PIN_PREFIX, RENEWAL_SECONDS
from shardtrain.cache.kinds import CONVERTED, Kind

# Indexes and stores of older releases have the second.
_LABELS = (LABEL, "label.txt")
# What a folder of any kind may hold: marks, unfinished writes, and the file system's own files.
_COMMON_FILES = r"label\.txt|\.label|\.pin-\w+|(.+/)?\.(incomplete-|probe-|tmp|nfs|DS_Store).*"


class Entry(NamedTuple):
    """A folder, or the file of a small result."""

    kind: Kind
    path: Path
    label: str
    size: int
    idle_seconds: float
    # Why it must be kept, if it must.
    needed: str | None


def entries_in(root: Path, kind: Kind) -> Iterator[Entry]:
    for path in sorted(root.iterdir()) if root.is_dir() else ():
        if re.fullmatch(kind.entries, path.name) and (entry := entry_at(path, kind)):
            yield entry


def entry_at(path: Path, kind: Kind) -> Entry | None:
    """Describe an entry, unless it is gone or nothing shows it to be ours."""
    with suppress(OSError):
        if kind.files and _is_folder(path):
            return _folder_entry(path, kind)
        if not kind.files and path.is_file():
            status = path.lstat()
            return Entry(kind, path, kind.description, status.st_size, time.time() - status.st_mtime, None)
    return None


def _folder_entry(folder: Path, kind: Kind) -> Entry | None:
    files = {str(path.relative_to(folder)): path.lstat() for path in folder.rglob("*") if not _is_folder(path)}
    own = re.compile(f"{kind.files}|{_COMMON_FILES}")
    foreign = sorted(name for name in files if not own.fullmatch(name))
    labels = [(folder / name).read_text(encoding="utf-8", errors="replace") for name in _LABELS if name in files]
    if not files or (foreign and not labels):
        return None
    idle_seconds = time.time() - max(status.st_mtime for status in files.values())
    needed = None
    if idle_seconds < 2 * RENEWAL_SECONDS:
        needed = "a job may be using it"
    elif foreign:
        needed = f"it holds {folder / foreign[0]}"
    elif run := next(_pinning_runs(folder), None):
        needed = f"the checkpoints in {run} name it"
    elif kind is CONVERTED and not labels:
        needed = f"checkpoints of an older shardtrain may name {folder}"
    size = sum(status.st_size for status in files.values())
    return Entry(kind, folder, labels[0] if labels else kind.description, size, idle_seconds, needed)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _pinning_runs(folder: Path) -> Iterator[Path]:
    runs = (Path(os.fsdecode(pin.read_bytes())) for pin in sorted(folder.glob(f"{PIN_PREFIX}*")))
    return (run for run in runs if any(run.glob("checkpoint-*")))
