"""What CUDA refuses, and what makes the host wait for it."""

import re
import sys
import threading
import traceback
import weakref

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.emulated_gpu.places import (
    DEVICE,
    HOST,
    PINNED,
    UNKNOWN,
    is_real,
    label,
    on_device,
    place_of,
    requested_place,
)

# Each time that the main thread has waited for the device: the file and function that made it.
waits = []
# The names of the process groups that really were asked for as gloo.
host_groups = set()
# The graph being captured, the replay that has not run to its end, and the other stream that is current, if any.
capturing, queue, other_stream = [], [], []
# Host storages that a copy from the device may not have reached yet.
_in_flight = weakref.WeakSet()

_READ_BACK = {"_local_scalar_dense", "equal", "masked_select", "nonzero", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class EmulationError(RuntimeError):
    pass


def run_queue(until=None):
    """Run what is left of the latest replay, or only as far as one of its marks."""
    if queue and threading.current_thread() is threading.main_thread():
        replay = queue.pop()
        for mark in replay:
            mark.passed_by = replay
            if mark is until:
                queue.append(replay)
                break


def wait_for_device():
    if capturing and threading.current_thread() is threading.main_thread():
        raise EmulationError("called a synchronizing CUDA operation")
    run_queue()
    _in_flight.clear()
    stack = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    # gloo's reduce-scatter copies out of a buffer of its own, which no operation has labelled.
    is_gloo = any(code.co_name.startswith("reduce_scatter_") for code in stack)
    if threading.current_thread() is threading.main_thread() and not is_gloo:
        code = next(code for code in stack if not re.search("/(torch|emulated_gpu)/", code.co_filename))
        waits.append(f"{code.co_filename.rpartition('/')[2]}:{code.co_name}")


def note_copy(target, source, non_blocking):
    if on_device(target) == on_device(source) or UNKNOWN in (place_of(target), place_of(source)):
        check_has_arrived(source)
    elif not non_blocking or (place_of(target) == HOST):
        wait_for_device()
    elif place_of(target) == PINNED:
        _in_flight.add(target.untyped_storage())


def check_has_arrived(tensor):
    if is_real(tensor) and tensor.untyped_storage() in _in_flight:
        raise EmulationError("the host reads memory that a copy from the device may not have reached")


class CudaRules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operations on the local tensors.
        kwargs = kwargs or {}
        inputs = _real_tensors((*args, *kwargs.values()))
        if queue and not other_stream and any(map(on_device, inputs)):
            run_queue()
        if not requested_place():
            _check(func, args, kwargs, inputs)
        existing = {tensor.untyped_storage() for tensor in inputs}
        result = func(*args, **kwargs)
        if func.overloadpacket.__name__ != "set_":
            for tensor in _real_tensors(result):
                if tensor.untyped_storage() not in existing:
                    label(tensor, requested_place() or _place_of_result(inputs))
        return result


def _real_tensors(tree):
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in _real_tensors(branch)]
    return [tree] if is_real(tree) else []


def _place_of_result(inputs):
    places = {place_of(tensor) for tensor in inputs if tensor.ndim or on_device(tensor)}
    if DEVICE in places:
        return DEVICE
    return UNKNOWN if places == {UNKNOWN} or not inputs else HOST


def _check(func, args, kwargs, inputs):
    name = func.overloadpacket.__name__
    if func.namespace == "c10d":
        group = dist.ProcessGroup.unbox(next(argument for argument in args if isinstance(argument, torch.ScriptObject)))
        if group.group_name not in host_groups and not all(map(on_device, inputs)):
            raise EmulationError(f"{func} gives NCCL a host tensor")
    elif name in ("copy_", "_foreach_copy_"):
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        for target, source in zip(_real_tensors(args[0]), _real_tensors(args[1]), strict=False):
            note_copy(target, source, non_blocking)
    elif name == "set_" or func.is_view:
        pass
    elif DEVICE not in map(place_of, inputs):
        for tensor in inputs:
            check_has_arrived(tensor)
    else:
        _check_on_device(name, inputs)


def _check_on_device(name, inputs):
    # A scalar on the host may join a kernel as an argument, but not the fused optimizer's step counts.
    on_host = [tensor for tensor in inputs if not on_device(tensor) and (tensor.ndim or name.startswith("_fused"))]
    indexes_with_mask = name in _INDEXING and any(tensor.dtype == torch.bool for tensor in inputs[1:])
    if on_host and not (name in _INDEXING and on_device(inputs[0])):
        raise EmulationError(f"{name} mixes host and device tensors: {[(place_of(t), *t.shape) for t in inputs][:8]}")
    if name in ("native_group_norm", "native_layer_norm") and len({tensor.dtype for tensor in inputs}) > 1:
        raise EmulationError(f"{name} mixes dtypes, which only the CPU's kernel allows")
    if name in _READ_BACK or indexes_with_mask or on_host:
        wait_for_device()
