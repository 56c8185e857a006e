"""The checks of what checkpoints rely on in the folder that all ranks share."""

import fcntl
import os
import time
from pathlib import Path

from shardtrain.commands.doctor.finding import Finding, ranks_where
from shardtrain.distributed.launch.shared_folders import appears, ranks_not_sharing
from shardtrain.distributed.world import World
from shardtrain.utils.errors import first_few
from shardtrain.utils.files import atomic_write, sync
from shardtrain.utils.log import format_bytes

_MOST_BYTES_A_RANK, _MOST_BYTES = 64 << 20, 4 << 30
# Below this, not even an SD ControlNet's checkpoint is written within the batch script's warning.
_LEAST_BYTES_A_SECOND = 15e6


def check_sharing(folder: Path, world: World) -> Finding:
    if blind := ranks_not_sharing(folder, world.channel):
        advice = "Put --output_dir on a file system that all nodes share, and mount it at one path in any container."
        return Finding(str(folder), [f"{first_few(blind)} cannot see what rank 0 writes there. {advice}"])
    return Finding(f"all ranks see {folder}")


def check_writing(folder: Path, world: World) -> Finding:
    content, problem = os.urandom(min(_MOST_BYTES_A_RANK, _MOST_BYTES // world.size)), None
    path = folder / f"written-by-{world.rank}"
    world.channel.any(False)
    started = time.perf_counter()
    try:
        path.write_bytes(content)
        sync(path)
    except OSError as error:
        problem = f"rank {world.rank} cannot write {path}: {error.strerror}. Check the quota and the permissions."
    seconds, failures = zip(*world.channel.gather((time.perf_counter() - started, problem)), strict=True)
    path.unlink(missing_ok=True)
    rate, problems = world.size * len(content) / max(seconds), list(filter(None, failures))
    if rate < _LEAST_BYTES_A_SECOND:
        problems.append("a checkpoint would take longer than a scheduler's warning. Choose a faster file system.")
    return Finding(f"{format_bytes(rate)}/s from all ranks together", problems, {"bytes_per_second": rate})


def check_locks(folder: Path, world: World) -> Finding:
    with (folder / "lock").open("a") as file:

        def take_lock() -> bool:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
            return True

        is_held = world.channel.on_main(take_lock)
        intruders = ranks_where(not world.is_main and take_lock(), world)
    advice = "Two runs could write to one --output_dir unnoticed. Have it mounted with locking (on Lustre, `flock`)."
    if not is_held:
        return Finding("not supported", [f"rank 0 cannot lock a file. {advice}"])
    if intruders:
        return Finding("not enforced", [f"{first_few(intruders)} took a lock that rank 0 holds. {advice}"])
    return Finding("rank 0's lock keeps the others out")


def check_renames(folder: Path, world: World) -> Finding:
    marker = folder / "renamed" / "marker"

    def publish() -> str | None:
        try:
            with atomic_write(marker.parent) as scratch:
                scratch.mkdir()
                (scratch / marker.name).touch()
        except OSError as error:
            return f"rank 0 cannot rename a folder ({error.strerror})"
        return None

    problem = world.channel.on_main(publish)
    if blind := ranks_where(problem is not None or not appears(marker), world):
        problem = problem or f"{first_few(blind)} did not see a folder that rank 0 renamed"
        advice = "Checkpoints are committed that way: use a POSIX file system, not a mounted object store."
        return Finding("not usable", [f"{problem}. {advice}"])
    return Finding("all ranks see a renamed folder")
