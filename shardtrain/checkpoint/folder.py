"""This module finds, rotates and locks the checkpoints in a run's folder."""

import errno
import fcntl
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from shardtrain.checkpoint.manifest import MANIFEST, Manifest
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import remove
from shardtrain.utils.log import log

_NAME = re.compile(r"checkpoint-([0-9]+)")
LOCK_FILE = ".lock"
SET_ASIDE = "set-aside"


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def checkpoints_in(run: Path) -> dict[int, Path]:
    """Return the run's checkpoints by step, oldest first."""
    entries = run.iterdir() if run.is_dir() else ()
    found = {int(match[1]): path for path in entries if (match := _NAME.fullmatch(path.name)) and path.is_dir()}
    return dict(sorted(found.items()))


def locate(path: Path) -> Path:
    """Return `path` if it is a checkpoint, or the newest one in it if it is a run's folder."""
    if not path.is_dir():
        raise ShardtrainError(f"{path}: no such folder")
    if not (path / MANIFEST).exists() and (inside := checkpoints_in(path)):
        return inside[max(inside)]
    return path


def rotate(run: Path, limit: int) -> None:
    """Keep the newest `limit` checkpoints. Milestones are kept as well, and do not count."""
    for path in [path for path in checkpoints_in(run).values() if not _is_milestone(path)][:-limit]:
        remove(path)


def _is_milestone(path: Path) -> bool:
    try:
        return Manifest.read(path).milestone
    except ShardtrainError:
        return True  # What cannot be read is not ours to delete.


def set_aside(path: Path) -> Path:
    """Move a checkpoint to where neither `latest` nor rotation will see it."""
    names = (path.name if attempt == 0 else f"{path.name}.{attempt}" for attempt in count())
    target = next(target for name in names if not (target := path.parent / SET_ASIDE / name).exists())
    target.parent.mkdir(exist_ok=True)
    return path.rename(target)


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Be the only writer of `run`. The kernel drops the lock when the process dies, however it dies."""
    with (run / LOCK_FILE).open("a+") as file:
        try:
            # Unlike flock, this lock is not inherited by data-loader workers, which can outlive a kill.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise ShardtrainError(
                    f"{run} is in use by another run ({file.read().strip()}): stop it, or choose another --output_dir"
                ) from error
            log.warning(f"{run} cannot be locked ({error.strerror}): make sure that no other run writes there")
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}\n")
        file.flush()
        yield
