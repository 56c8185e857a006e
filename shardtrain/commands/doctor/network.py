"""The checks of how the ranks reach each other, and how fast."""

import os
import re
import resource
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from statistics import median_high

import torch
import torch.distributed as dist

from shardtrain.commands.doctor.finding import Finding, by_rank, ranks_where
from shardtrain.distributed import device as devices
from shardtrain.distributed.world import World
from shardtrain.utils.errors import first_few
from shardtrain.utils.torch_internals import all_gather_flat, reduce_scatter_flat

_ADAPTERS = Path("/sys/class/infiniband")
# NCCL logs each connection, such as "Channel 00/0 : 8[0] -> 0[0] [receive] via NET/IB/0/GDRDMA".
_CONNECTION = re.compile(r" via (P2P|SHM|(?:COLL)?NET/[^/\n]+)(?:\S*(/GDRDMA))?")
_GPU_VALUES, _CPU_VALUES = 2**26, 2**21
_REPEATS = 5
_SLOW_SHARE = 0.4


def log_transports() -> Path:
    """Have NCCL record its connections, and return the file. Call this before the first collective."""
    path = Path(tempfile.gettempdir(), f"shardtrain-nccl-{uuid.uuid4().hex[:12]}.log")
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,P2P,SHM", NCCL_DEBUG_FILE=str(path))
    return path


def check_bandwidth(world: World) -> Finding:
    groups: dict[str, dist.ProcessGroup | None] = {"across nodes": None}
    node_sizes = set(world.channel.gather(world.ranks_on_node))
    if node_sizes == {world.size}:
        groups = {"within a node": None} if world.size > 1 else {}
    elif node_sizes == {world.ranks_on_node} != {1}:
        groups = {"within a node": world.mesh(world.ranks_on_node).get_group("shard"), **groups}
    lines, problems = [], []
    details: dict[str, dict[str, float]] = {}
    for place, group in groups.items():
        for collective, (own, is_right) in _measure(group, world.device).items():
            rates = by_rank(own, world)
            usual = details.setdefault(place, {})[f"{collective} GB/s"] = median_high(rates.values())
            lines.append(f"{collective} {place}: {usual:.3g} GB/s")
            if wrong := ranks_where(not is_right, world):
                problems.append(
                    f"{collective} {place} gave wrong values on {first_few(wrong)}. Do not train here: tell the "
                    "site's administrators, and try NCCL_P2P_DISABLE=1."
                )
            if slow := [name for name, rate in rates.items() if rate < _SLOW_SHARE * usual]:
                problems.append(
                    f"{collective} {place} reaches only {min(rates.values()):.3g} GB/s on {first_few(slow)}. "
                    "Compare `nvidia-smi topo -m` with another node's, or exclude theirs."
                )
    return Finding("\n".join(lines) or "one rank, so nothing is sent", problems, details)


def _measure(group: dist.ProcessGroup | None, device: torch.device) -> dict[str, tuple[float, bool]]:
    """Return each collective's bus bandwidth, as nccl-tests defines it, and whether its result was right."""
    size, index = dist.get_world_size(group), dist.get_rank(group)
    values = (_CPU_VALUES if devices.is_host(device) else _GPU_VALUES) // size
    part, whole = torch.full((values,), float(index), device=device), torch.empty(size * values, device=device)

    def rate(collective: Callable[[], object]) -> float:
        seconds = []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            collective()
            devices.synchronize(device)
            seconds.append(time.perf_counter() - started)
        return whole.nbytes * (size - 1) / size / min(seconds) / 1e9

    gathering = rate(lambda: all_gather_flat(whole, part, group))
    gathered_right = bool((whole.view(size, -1) == torch.arange(size, device=device)[:, None]).all())
    reducing = rate(lambda: reduce_scatter_flat(part, whole, group=group))
    return {"all-gather": (gathering, gathered_right), "reduce-scatter": (reducing, bool((part == size * index).all()))}


def check_transport(nccl_log: Path, world: World) -> Finding:
    """Report the transports that NCCL has logged. Call this after a collective."""
    if devices.is_host(world.device):
        return Finding("gloo over TCP, since the ranks are on the CPU", details=["gloo"])
    own = transports_in(nccl_log.read_text(errors="replace") if nccl_log.exists() else "")
    locks_freely = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY
    transports, adapters, locks = zip(*world.channel.gather((own, any(_ADAPTERS.glob("*")), locks_freely)), strict=True)
    used = sorted(set().union(*transports))
    problems = transport_problems(used, has_adapter=any(adapters), locks_freely=all(locks))
    return Finding(f"NCCL over {', '.join(used)}" if used else "NCCL has logged no connection", problems, used)


def transports_in(nccl_log: str) -> set[str]:
    return {kind + direct for kind, direct in _CONNECTION.findall(nccl_log)}


def transport_problems(used: list[str], *, has_adapter: bool, locks_freely: bool) -> list[str]:
    problems = []
    if has_adapter and "NET/Socket" in used:
        problems.append(
            "the nodes have InfiniBand or RoCE adapters, but NCCL uses TCP. Install libibverbs1 and ibverbs-providers, "
            "give a container /dev/infiniband, and unset NCCL_IB_DISABLE."
        )
    if has_adapter and not locks_freely and any("NET/" in transport for transport in used):
        problems.append(
            "the adapters need to lock memory. Run `ulimit -l unlimited`, or give Docker --ulimit memlock=-1."
        )
    return problems
