"""Running a command, and watching its memory from outside. Linux only."""

import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil

GIB = 2**30
# Reading a process's mappings is slow enough to disturb it.
_MAPPING_SECONDS = 2.0


@dataclass
class Watched:
    seconds: float = 0.0
    # Private memory, plus the resident part of any mapped weight files.
    peak_bytes_a_process: int = 0
    peak_bytes_in_all: int = 0
    peak_private_bytes: int = 0
    mapped: dict[int, int] = field(default_factory=dict)


def torchrun(ranks: int) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]


def hide_gpus() -> None:
    """Keep a benchmark on CPU ranks."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def watch(
    command: Sequence[object],
    log: Path,
    on_tick: Callable[[float], bool] = lambda seconds: False,
    interval: float = 0.05,
    seconds: float = math.inf,
) -> Watched:
    """Run the command until it ends or `on_tick` returns true. Raise if it fails, or takes longer than `seconds`."""
    watched, started, mapped_at = Watched(), time.perf_counter(), 0.0
    with log.open("w") as output:
        process = psutil.Popen([str(part) for part in command], stdout=output, stderr=subprocess.STDOUT)
        family: list[psutil.Process] = [process]
        try:
            while process.poll() is None:
                watched.seconds = time.perf_counter() - started
                if watched.seconds > seconds:
                    raise subprocess.TimeoutExpired(process.args, seconds)
                with suppress(psutil.Error, OSError):
                    if watched.seconds - mapped_at > _MAPPING_SECONDS:
                        family, mapped_at = [process, *process.children(recursive=True)], watched.seconds
                        watched.mapped = {member.pid: _mapped_weights(member.pid) for member in family}
                    private = {member.pid: (info := member.memory_info()).rss - info.shared for member in family}
                    sizes = [size + watched.mapped.get(pid, 0) for pid, size in private.items()]
                    watched.peak_private_bytes = max(watched.peak_private_bytes, *private.values())
                    watched.peak_bytes_a_process = max(watched.peak_bytes_a_process, *sizes)
                    watched.peak_bytes_in_all = max(watched.peak_bytes_in_all, sum(sizes))
                if on_tick(watched.seconds):
                    return watched
                time.sleep(interval)
        finally:
            if process.poll() is None:
                # A rank would take a polite signal as a request to save first.
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.Error):
                        member.kill()
                psutil.wait_procs(family, timeout=30)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{log.read_text()[-3000:]}")
    return watched


def _mapped_weights(pid: int) -> int:
    mappings = Path(f"/proc/{pid}/smaps").read_text()
    return 1024 * sum(map(int, re.findall(r"\.safetensors\n(?:.*\n){3}Rss: +(\d+)", mappings)))


def loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def spread(values: Sequence[float], digits: int = 2) -> str:
    """Format the median, and the range if there is one."""
    middle = f"{median(values):.{digits}f}"
    return f"{middle} ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else middle


def work_folder() -> Path:
    """Return a folder for models and runs of many GiB. Models in it are reused."""
    folder = Path(os.environ.get("SHARDTRAIN_BENCH", "build/bench")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["SHARDTRAIN_CACHE"] = str(folder / "cache")
    return folder
