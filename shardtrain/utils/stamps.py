"""Stamps, which change whenever a file does, and so serve as keys for what is known of its content."""

import os
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

from shardtrain.utils.errors import ShardtrainError, explain_os_errors

# Tools keep a file's size and modification time, but none can keep its change time.
version_numbers = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")


def version(status: os.stat_result) -> str:
    return "|".join(map(str, version_numbers(status)))


def file_stamp(path: Path) -> str:
    with explain_os_errors(path):
        return f"{path.absolute()}|{version(path.stat())}"


def lenient_stamp(path: Path) -> str:
    """Leave out the change time, which a new link or a chmod moves too. That must not end a run that is under way."""
    status = path.stat()
    return f"{status.st_size}|{status.st_mtime_ns}"


def stamps_of(paths: Iterable[Path]) -> dict[Path, str]:
    """Stamp files as this rank sees them. Nodes may have copies of their own."""
    return {path: file_stamp(path) for path in paths}


def require_unchanged(stamps: dict[Path, str]) -> None:
    """Refuse files that were read in several steps, if the steps may have seen different contents."""
    for path, stamp in stamps.items():
        if file_stamp(path) != stamp:
            raise ShardtrainError(f"{path} changed while it was being read. Start again when nothing writes to it.")
