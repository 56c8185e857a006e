"""Stand-ins for `torch.cuda`, and real gloo groups where NCCL is asked for."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.cuda.nccl
import torch.distributed as dist

from tests.support.emulated_gpu.places import gpu
from tests.support.emulated_gpu.rules import EmulationError, host_groups, wait_for_device, waits


def _nothing(*args, **kwargs):
    return None


def _wait(*args):
    wait_for_device()


class _Event:
    wait = _nothing
    synchronize = _wait

    def __init__(self, enable_timing=False, **kwargs):
        self._is_timed = enable_timing

    def record(self, stream=None):
        self._time, self._last_wait = time.perf_counter(), waits[-1] if waits else None

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed) or not waits or waits[-1] is end._last_wait:
            raise EmulationError("the host reads the time of an event that is untimed, or may not have happened")
        return 1000 * (end._time - self._time)

    def query(self):
        return True


class _Stream:
    __init__ = wait_event = wait_stream = _nothing
    synchronize = _wait

    def is_capturing(self):
        return False

    def record_event(self):
        return _Event()


def patch():
    stream = _Stream()
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 8,
        "current_device": gpu().index,
        "current_stream": stream,
        "get_device_name": "Emulated H100",
        "get_device_properties": SimpleNamespace(total_memory=80 << 30, major=9, minor=0),
        "max_memory_allocated": 0,
        "stream": nullcontext(),
        "device": nullcontext(),
        **dict.fromkeys(
            ("set_device", "empty_cache", "manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state")
        ),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.synchronize = _Stream, _Event, _wait
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch._C._host_emptyCache = _nothing

    init_process_group, new_group = dist.init_process_group, dist.new_group

    def new_gloo_group(*args, backend=None, **kwargs):
        group = new_group(*args, backend="gloo", **kwargs)
        if backend == "gloo":
            host_groups.add(group.group_name)
        return group

    dist.init_process_group = lambda backend, **kwargs: init_process_group("gloo", **kwargs)
    dist.new_group = torch.distributed.device_mesh.new_group = new_gloo_group
