"""File operations that a crash cannot leave half done, and readers that give clear errors."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.heartbeat import note_progress

_SCRATCH_PREFIX = ".incomplete-"
# The manifest of the largest model, on thousands of ranks, has a few MiB.
_MAX_JSON_BYTES = 64 << 20
# A repository that was cloned without Git LFS has a few lines of text in place of each large file.
POINTER_START = "version https://git-lfs.github.com/spec/"
IS_LFS_POINTER = "is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository"


def scratch_path(parent: Path) -> Path:
    """Return an unused name in `parent`, so on the same file system, that marks its content as unfinished."""
    return parent / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex[:12]}"


def remove_scratch(parent: Path) -> None:
    """Delete what killed processes left unfinished. The caller must be the folder's only writer."""
    for path in parent.glob(f"{_SCRATCH_PREFIX}*"):
        _delete(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        note_progress()
    finally:
        os.close(descriptor)


def sync_tree(root: Path) -> None:
    for path in [*root.rglob("*"), root]:
        sync(path)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists. A kill midway leaves nothing under the old name."""
    if os.path.lexists(path):
        _delete(path.rename(scratch_path(path.parent)))


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch name for a file or a new folder, which becomes `path` if the block succeeds."""
    scratch = scratch_path(path.parent)
    try:
        yield scratch
        sync_tree(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        _delete(scratch)


@contextmanager
def atomic_replace_entries(folder: Path, is_stale: Callable[[Path], bool] = lambda path: False) -> Iterator[Path]:
    """Yield a scratch folder whose entries replace those of `folder` if the block succeeds.

    `folder` holds other things too, so it cannot be swapped in one rename. Instead the JSON files, without
    which no loader accepts a model, leave first and arrive last: old and new weights are never loaded as one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    scratch = scratch_path(folder)
    scratch.mkdir()
    try:
        yield scratch
        sync_tree(scratch)
        entries = sorted(scratch.iterdir(), key=lambda entry: (entry.suffix == ".json", entry.name))
        names = {entry.name for entry in entries}
        for entry in reversed(entries):
            if entry.suffix == ".json" or entry.is_dir():
                remove(folder / entry.name)
        for old in list(folder.iterdir()):
            if old.name not in names and is_stale(old):
                remove(old)
        for entry in entries:
            entry.replace(folder / entry.name)
        sync(folder)
    finally:
        _delete(scratch)


def read_at_most(path: Path, limit: int, kind: str) -> bytes:
    """Read a whole file, or refuse one that is too large for its kind. A pipe or a device states no size."""
    with explain_os_errors(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        content = b"" if size > limit else file.read(size + 1 if size else limit + 1)
    if max(size, len(content)) > limit:
        raise ShardtrainError(f"{path}: larger than the limit of {limit >> 20} MiB for {kind}")
    return content


def is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(POINTER_START)) == POINTER_START.encode()
    return False  # Its reader reports the real cause.


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise ShardtrainError(f"{path} {IS_LFS_POINTER}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_at_most(path, _MAX_JSON_BYTES, "a JSON file"))
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise ShardtrainError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise ShardtrainError(f"{path}: expected a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
