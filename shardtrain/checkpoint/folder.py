"""Finding, rotating and locking the checkpoints in a run's folder."""

import errno
import fcntl
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from shardtrain.checkpoint.best import BEST, Best
from shardtrain.checkpoint.manifest import MANIFEST, Manifest
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import remove, scratch_path
from shardtrain.utils.log import log

_NAME = re.compile(r"checkpoint-([0-9]+)")
LOCK_FILE = ".lock"
RUN_CONFIG = "run.yaml"
SET_ASIDE = "set-aside"
# An overwritten run's checkpoints wait here until the new run has saved one.
OVERWRITTEN = f"{SET_ASIDE}/overwritten"


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def checkpoints_in(run: Path) -> dict[int, Path]:
    """Return the run's checkpoints by step, oldest first. A link counts even while its disk is away."""
    entries = run.iterdir() if run.is_dir() else ()
    named = {int(match[1]): path for path in entries if (match := _NAME.fullmatch(path.name))}
    return {step: path for step, path in sorted(named.items()) if path.is_symlink() or any(path.glob("*"))}


def bests_in(run: Path) -> list[Best]:
    """Return the best checkpoint by each way of scoring that the run has had, the latest first."""
    found: dict[tuple[str, str], Best] = {}
    for best in filter(None, map(Best.read, reversed(checkpoints_in(run).values()))):
        found.setdefault((best.metric, best.basis), best)
    return list(found.values())


def best_of(run: Path) -> Best | None:
    return next(iter(bests_in(run)), None)


def locate(path: Path) -> Path:
    """Return the checkpoint that a path stands for: itself, the newest of a run's folder, or the best for RUN/best."""
    if path.name == BEST and not path.exists() and path.parent.is_dir():
        if best := best_of(path.parent):
            return best.path
        raise ShardtrainError(
            f"{path.parent} has no best checkpoint. A run with --keep_best keeps one once it validates."
        )
    if not path.is_dir():
        raise ShardtrainError(f"{path}: no such folder")
    if not (path / MANIFEST).exists() and (inside := checkpoints_in(path)):
        return inside[max(inside)]
    return path


def moved_output_dir(config_file: Path, output_dir: str | None) -> dict[str, str]:
    """Return the setting that continues the run in which `config_file` lies, if that run has moved since."""
    run = config_file.parent
    if config_file.name != RUN_CONFIG or not output_dir or Path(output_dir).resolve() == run.resolve():
        return {}
    # If the checkpoints name another folder than the file does, the user has edited it, and means what it says.
    manifests = filter(None, map(_own_manifest, reversed(checkpoints_in(run).values())))
    if not any(manifest.run_config.get("output_dir") == output_dir for manifest in manifests):
        if checkpoints_in(run):
            log.warning(f"{config_file} names {output_dir}. To continue the run in {run} instead, pass --output_dir.")
        return {}
    log.info(f"Continuing in {run}, where {RUN_CONFIG} is now, and not in {output_dir}.")
    return {"output_dir": str(run)}


def rotate(run: Path, limit: int, proven_step: int) -> None:
    """Keep the newest `limit` checkpoints, the best, and the newest up to `proven_step`.

    Milestones and links do not count.
    """
    found, best = checkpoints_in(run), [each.path for each in bests_in(run)]
    # If none is known to be sound, the oldest is the likeliest.
    proven = max((step for step in found if step <= proven_step), default=min(found, default=None))
    manifests = {step: _own_manifest(path) for step, path in found.items() if not path.is_symlink()}
    rotating = [step for step, manifest in manifests.items() if manifest and not manifest.milestone]
    for step in rotating[:-limit]:
        if step != proven and found[step] not in best:
            remove(found[step])


def _own_manifest(path: Path) -> Manifest | None:
    """Return None for a folder that is not known to be ours, and so not ours to delete."""
    try:
        return Manifest.read(path)
    except ShardtrainError:
        return None


def set_aside(path: Path, within: str = SET_ASIDE) -> Path:
    """Move an entry of a run's folder to where neither `latest` nor rotation will see it."""
    names = (path.name if attempt == 0 else f"{path.name}.{attempt}" for attempt in count())
    target = next(target for name in names if not os.path.lexists(target := path.parent / within / name))
    target.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_symlink():
        return path.rename(target)
    target.symlink_to(path.resolve())  # A relative link would not survive the move.
    path.unlink()
    return target


def begin_overwriting(run: Path) -> None:
    """Set the earlier run's checkpoints aside. Only those that shardtrain wrote will be removed."""
    (run / OVERWRITTEN).mkdir(parents=True, exist_ok=True)
    for path in checkpoints_in(run).values():
        if path.is_symlink() or not _own_manifest(path):
            log.warning(f"moved {path} to {set_aside(path)}. It is not known to be shardtrain's, so it is kept.")
        else:
            set_aside(path, OVERWRITTEN)


def remove_overwritten(run: Path) -> None:
    if (run / OVERWRITTEN).exists():
        remove((run / OVERWRITTEN).rename(scratch_path(run)))
        if not any((run / SET_ASIDE).iterdir()):
            (run / SET_ASIDE).rmdir()


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Lock `run` against other writers. The kernel drops the lock when the process dies, however it dies."""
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
