"""The checks of each rank: what it runs on, and whether it keeps up with the others."""

import resource
from collections.abc import Callable
from statistics import median, median_high

import torch

from shardtrain.commands.doctor.finding import Finding, by_rank, calls_per_second
from shardtrain.distributed import device as devices
from shardtrain.distributed.world import World
from shardtrain.training.setup.preflight import software_versions
from shardtrain.utils.errors import first_few

# Beyond the sockets to every other rank, for the libraries, the data and the loader's workers.
_SPARE_FILES, _FILES_A_RANK = 256, 4
_GPU_MATRIX_SIDE, _CPU_MATRIX_SIDE = 8192, 512
# GPUs of one model agree within a few percent. CPU cores are shared with other work, and vary far more.
_SLOW_GPU, _SLOW_CPU = 0.8, 0.5


def check_ranks(world: World) -> Finding:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    own = {
        "device": devices.describe(world.device),
        "cores": world.core_share(),
        "open_files": soft_limit,
        "versions": software_versions() | devices.driver_versions(world.device),
    }
    ranks = by_rank(own, world)
    first = next(iter(ranks.values()))
    # A GPU's rank needs a core to launch kernels, and another for loading data and for NCCL.
    cores, files = 1 if devices.is_host(world.device) else 2, _SPARE_FILES + _FILES_A_RANK * world.size
    faults: dict[str, Callable[[dict], bool]] = {
        "other software than rank 0. Use one environment or container on all nodes": (
            lambda rank: rank["versions"] != first["versions"]
        ),
        "another device than rank 0, and the slowest sets the pace. Ask for one kind of GPU": (
            lambda rank: rank["device"] != first["device"]
        ),
        f"fewer than {cores} cores. Ask for more, as with --cpus-per-task": lambda rank: rank["cores"] < cores,
        f"too low a limit on open files. Run `ulimit -n {files}` first": lambda rank: 0 <= rank["open_files"] < files,
    }
    problems = [
        f"{first_few(names)}: {fault}."
        for fault, applies in faults.items()
        if (names := [name for name, rank in ranks.items() if applies(rank)])
    ]
    lines = [
        f"{name}: {rank['device']}, {rank['cores']:g} cores, {rank['open_files']} open files"
        for name, rank in ranks.items()
    ]
    versions = ", ".join(f"{name} {version}" for name, version in first["versions"].items())
    return Finding(first_few([versions, *lines], 17, "\n"), problems, ranks)


def check_speed(world: World) -> Finding:
    on_host = devices.is_host(world.device)
    side, dtype = (_CPU_MATRIX_SIDE, torch.float32) if on_host else (_GPU_MATRIX_SIDE, torch.float16)
    large, small = (torch.ones(size, size, dtype=dtype, device=world.device) for size in (side, 8))
    world.channel.any(False)  # All start together, as they would in training.
    own = {
        "tflops": 2 * side**3 * calls_per_second(lambda: torch.mm(large, large), 4, world.device) / 1e12,
        "launches_per_second": calls_per_second(lambda: torch.mm(small, small), 200, world.device),
    }
    ranks = by_rank(own, world)
    checks = (
        ("tflops", _SLOW_CPU if on_host else _SLOW_GPU, "computes", "throttling, or another job on its device"),
        ("launches_per_second", _SLOW_CPU, "launches work", "other processes on its cores"),
    )
    problems = []
    for key, threshold, verb, causes in checks:
        # The upper median, so that of two ranks the faster is the measure.
        usual = median_high(rank[key] for rank in ranks.values())
        problems += [
            f"{name} {verb} at {rank[key] / usual:.0%} of the usual speed, and every update waits for it. "
            f"Look for {causes}, or exclude its node."
            for name, rank in ranks.items()
            if rank[key] < threshold * usual
        ]
    tflops = [rank["tflops"] for rank in ranks.values()]
    return Finding(f"{median(tflops):.3g} TFLOP/s a rank ({min(tflops):.3g} to {max(tflops):.3g})", problems, ranks)
