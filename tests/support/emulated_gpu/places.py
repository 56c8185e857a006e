"""Where each storage is supposed to be."""

import os
import threading
from contextlib import contextmanager

import torch
from torch.distributed.tensor import DTensor

HOST, PINNED, DEVICE = "host", "pinned", "device"
# For what torch's C++ makes "on the same device as" another tensor, which it takes to be the CPU.
UNKNOWN = "unknown"

_thread = threading.local()


def gpu():
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def is_real(tensor):
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def place_of(tensor):
    """None for meta and fake tensors."""
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    return getattr(tensor.untyped_storage(), "place", HOST) if is_real(tensor) else None


def on_device(tensor):
    return place_of(tensor) in (DEVICE, UNKNOWN)


def label(tensor, place):
    if is_real(tensor):
        tensor.untyped_storage().place = place
    return tensor


def requested_place():
    return getattr(_thread, "place", None)


@contextmanager
def requesting(place):
    """Label what operations allocate in this block, wherever their inputs are."""
    outer, _thread.place = requested_place(), place
    try:
        yield
    finally:
        _thread.place = outer
