"""Saving and resuming SDXL's UNet, with Adam and an EMA, on 512 simulated ranks: python -m benchmarks.many_ranks

The tensors have their real names and numbers of rows, so the files have the real headers. Each row is cut to one value,
since the bytes are not what grows with the ranks. Every rank runs the real code, and each figure is taken in a new
process. It leaves out the network's latency and a shared file system's.
"""

import argparse
import multiprocessing
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.processes import hide_gpus, work_folder
from benchmarks.simulated_ranks import Waiting, simulated_world
from shardtrain.checkpoint import saver
from shardtrain.checkpoint.folder import rotate
from shardtrain.checkpoint.manifest import EMA, MODEL, OPTIMIZER, Export, Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import CheckpointTensors, open_verified
from shardtrain.checkpoint.storage import write_shards
from shardtrain.export.writer import write_components
from shardtrain.sharding.shards import LocalRows

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Job:
    folder: Path
    ranks: int
    export: Export
    shapes: dict[str, torch.Size]

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint-1"

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"


def sdxl_job(folder: Path, ranks: int) -> Job:
    import diffusers

    from benchmarks.architectures import ARCHITECTURES, config_of
    from shardtrain.export.model_files import model_export
    from shardtrain.sharding.weights.blueprint import empty_model

    unet = empty_model(diffusers.UNet2DConditionModel, config_of(ARCHITECTURES["sdxl"], "unet"))
    state = unet.state_dict(keep_vars=True)
    shapes = {f"unet.{name}": torch.Size([len(tensor), *[1] * (tensor.ndim - 1)]) for name, tensor in state.items()}
    return Job(folder, ranks, model_export(unet, "unet", state, "unet."), shapes)


def rows_of(shape: torch.Size, rank: int, ranks: int) -> slice:
    """FSDP splits like torch.chunk."""
    each = -(-shape[0] // ranks)
    return slice(min(shape[0], each * rank), min(shape[0], each * (rank + 1)))


def values_of(shape: torch.Size, rows: slice) -> torch.Tensor:
    """Return rows that each hold their own number, so that a resume can be checked."""
    return torch.arange(rows.start, rows.stop, dtype=torch.float32).view(rows.stop - rows.start, *shape[1:])


def parts_of(job: Job, rank: int) -> dict[str, LocalRows]:
    parts: dict[str, LocalRows] = {}
    step = LocalRows(torch.ones(()), 0, torch.Size(), job.ranks, rank)
    for name, shape in job.shapes.items():
        rows = rows_of(shape, rank, job.ranks)
        keys = [f"{MODEL}/{name}", f"{EMA}/{name}", *(f"{OPTIMIZER}/{name}.{moment}" for moment in _MOMENTS)]
        parts |= dict.fromkeys(keys, LocalRows(values_of(shape, rows), rows.start, shape))
        parts[f"{OPTIMIZER}/{name}.step"] = step
    return parts


@contextmanager
def measured(label: str) -> Iterator[None]:
    def kibibytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of resident memory.
    resident, cpu, wall = kibibytes("VmRSS"), time.process_time(), time.perf_counter()
    yield
    print(
        f"{label}: {time.process_time() - cpu:.2f} s of CPU, {time.perf_counter() - wall:.2f} s in all, "
        f"{(kibibytes('VmHWM') - resident) / 1024:.0f} MiB more at the peak",
        flush=True,
    )


def save_on_the_others(job: Job) -> None:
    for rank in range(job.ranks - 1, 0, -1):
        channel = simulated_world(rank, job.ranks, job.folder / "save").channel
        with suppress(Waiting):
            write_shards(job.scratch, saver._own_share(parts_of(job, rank)), rank, channel)


def save_on_rank_0(job: Job) -> None:
    world, parts = simulated_world(0, job.ranks, job.folder / "save"), parts_of(job, 0)
    with (
        patch.object(saver, "Channel", lambda: world.channel),
        patch.object(saver, "scratch_path", lambda parent: job.scratch),
        measured(f"rank 0 of {job.ranks} saves, commits and rotates"),
    ):
        saver.Saver(world, background=False).save(
            job.checkpoint, parts, Manifest(1, [job.export], ema={}), afterwards=lambda: rotate(job.folder, 1, 1)
        )


def verify_on_the_others(job: Job, ranks: int) -> None:
    for rank in range(ranks - 1, 0, -1):
        with suppress(Waiting):
            open_verified(job.checkpoint, simulated_world(rank, ranks, job.folder / f"resume-{ranks}"))


def resume(job: Job, rank: int, ranks: int) -> None:
    world, found = simulated_world(rank, ranks, job.folder / f"resume-{ranks}"), {}
    with measured(f"rank {rank} of {ranks} verifies its share, finds its rows and reads them"):
        checkpoint = open_verified(job.checkpoint, world)
        # A run first checks that the checkpoint is of its model.
        model = checkpoint.group(MODEL)
        assert {name: model.spec(name).shape for name in model.pieces} == job.shapes
        stored = CheckpointTensors.of(checkpoint)
        for name, shape in job.shapes.items():
            sources = [
                stored.weights[name],
                stored.averages[name],
                *(stored.optimizer[f"{name}.{m}"] for m in _MOMENTS),
            ]
            found[name] = [source.read(rows_of(shape, rank, ranks)) for source in sources]
            assert stored.optimizer[f"{name}.step"].whole() == 1
    for name, shape in job.shapes.items():
        assert all(torch.equal(rows, values_of(shape, rows_of(shape, rank, ranks))) for rows in found[name]), name


def gather(job: Job) -> None:
    with measured("one process gathers the weights"):
        write_components(Checkpoint(job.checkpoint), job.folder / "gathered", ema=False)


def in_a_new_process(work: Callable[..., None], *arguments: Any) -> None:
    """Memory that earlier work has freed would hide what this work needs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=512, help="the ranks that save, and that resume first")
    parser.add_argument("--also_resume_on", type=int, nargs="*", default=[8], help="other numbers of ranks")
    arguments = parser.parse_args()
    hide_gpus()
    torch.set_num_threads(1)
    job = sdxl_job(work_folder() / f"ranks-{arguments.ranks}", arguments.ranks)
    shutil.rmtree(job.folder, ignore_errors=True)
    print(f"{len(job.shapes):,} weights, and {len(parts_of(job, 0)):,} tensors in a checkpoint", flush=True)
    save_on_the_others(job)
    in_a_new_process(save_on_rank_0, job)
    files = Manifest.read(job.checkpoint).files.values()
    print(
        f"{len(files):,} files, with {sum(file.header_size for file in files) / 2**20:.0f} MiB of headers", flush=True
    )
    for ranks in (job.ranks, *arguments.also_resume_on):
        verify_on_the_others(job, ranks)
        # Rank 0 merges the most outlines, but unlike the others it has no header to read twice.
        for rank in sorted({0, ranks // 2}):
            in_a_new_process(resume, job, rank, ranks)
    in_a_new_process(gather, job)
    shutil.rmtree(job.folder)


if __name__ == "__main__":
    main()
