"""Stand-ins for `torch.cuda`, and real gloo groups where NCCL is asked for."""

import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.cuda.nccl
import torch.distributed as dist

from tests.support.emulated_gpu import graphs, rules
from tests.support.emulated_gpu.places import gpu
from tests.support.emulated_gpu.rules import EmulationError, host_groups, wait_for_device, waits

# One entry for each event that has been made.
events = []


def _nothing(*args, **kwargs):
    return None


def _wait(*args):
    wait_for_device()


class _Event:
    wait = _nothing
    synchronize = _wait

    def __init__(self, enable_timing=False, external=False, **kwargs):
        self._is_timed, self.is_external, self.passed_by = enable_timing, external, None
        events.append("timed" if enable_timing else "untimed")

    def record(self, stream=None):
        if rules.capturing and self.is_external:
            rules.capturing[0].mark(self)
        self._time, self._last_wait = time.perf_counter(), waits[-1] if waits else None

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed) or not waits or waits[-1] is end._last_wait:
            raise EmulationError("the host reads the time of an event that is untimed, or may not have happened")
        return 1000 * (end._time - self._time)

    def query(self):
        return True


class _Stream:
    __init__ = wait_stream = _nothing
    synchronize = _wait
    follows_marks = False

    def wait_event(self, event):
        self.follows_marks = getattr(event, "is_external", False)
        if self.follows_marks and rules.queue and event.passed_by is not rules.queue[0]:
            rules.run_queue(until=event)

    def is_capturing(self):
        return False

    def record_event(self):
        return _Event()


@contextmanager
def _on_stream(stream):
    beside = [stream] * getattr(stream, "follows_marks", False)
    rules.other_stream.extend(beside)
    try:
        yield
    finally:
        del rules.other_stream[: len(beside)]


def _seed(seed):
    if rules.capturing:
        raise EmulationError("the generator is seeded during a capture")


def patch():
    stream = _Stream()
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "device_count": 8,
        "current_device": gpu().index,
        "current_stream": stream,
        "get_device_name": "Emulated H100",
        "get_device_properties": SimpleNamespace(total_memory=80 << 30, major=9, minor=0),
        "max_memory_allocated": 0,
        "get_sync_debug_mode": 0,
        "device": nullcontext(),
        **dict.fromkeys(("set_device", "empty_cache", "manual_seed_all", "get_rng_state", "set_rng_state")),
        **dict.fromkeys(("graph_pool_handle", "set_sync_debug_mode")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.synchronize = _Stream, _Event, _wait
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capture
    torch.cuda.stream, torch.cuda.manual_seed = _on_stream, _seed
    torch.cuda.is_current_stream_capturing = lambda: bool(rules.capturing)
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
