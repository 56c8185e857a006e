"""Folders in the cache, and the marks that keep `shardtrain cache` from pruning those that are needed."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from shardtrain.cache.kinds import CONVERTED
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write
from shardtrain.utils.threads import in_background

# Both are hidden, since an export copies all other files of a model's folder.
LABEL, PIN_PREFIX = ".label", ".pin-"
RENEWAL_SECONDS = 3600.0

# The folders that each process has claimed, by its id. A forked process needs a thread of its own.
_claims: dict[int, set[Path]] = {}


def claim(folder: Path, label: str) -> Path:
    """Create and label a folder, and keep it marked as in use for as long as this process lives."""
    with suppress(OSError):  # Its user reports a folder that cannot be written, if it has to write.
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LABEL).write_text(label, encoding="utf-8", errors="replace")
    if (process := os.getpid()) not in _claims:
        _claims[process] = set()
        in_background("cache", lambda: _renew(_claims[process]))
    _claims[process].add(folder.absolute())
    return folder


def _renew(folders: set[Path]) -> None:
    while True:
        time.sleep(RENEWAL_SECONDS)
        for folder in folders.copy():
            with suppress(OSError):
                os.utime(folder / LABEL)


def convert_once(source: Path, key: str, convert: Callable[[Path, Path], None]) -> Path:
    """Claim the conversion of a model's file, which `key` must identify.

    If there is none, `convert` gets the folder's final name and an empty folder to write it in.
    """
    folder = CONVERTED.root / xxhash.xxh3_64_hexdigest(key.encode(errors="replace"))
    label = f"the conversion of {source.resolve()}"
    try:
        if not folder.is_dir():
            with atomic_write(folder) as scratch:
                scratch.mkdir(parents=True)
                convert(folder, claim(scratch, label))
    except OSError as error:
        # Another node may have finished the same conversion first.
        if not folder.is_dir():
            raise ShardtrainError(
                f"{source} cannot be converted in {folder.parent}: {error}. SHARDTRAIN_CACHE chooses another folder."
            ) from error
    return claim(folder, label)


def pin(model: Path, run: Path) -> None:
    """Keep `model`, if it is a conversion, for as long as `run` has checkpoints, which name it."""
    if model.resolve().parent == CONVERTED.root.resolve():
        name = os.fsencode(run.resolve())
        with suppress(OSError):
            (model / f"{PIN_PREFIX}{xxhash.xxh3_64_hexdigest(name)}").write_bytes(name)
