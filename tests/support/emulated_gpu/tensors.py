"""Making tensors claim the place that they are labelled with, and move between places."""

from functools import wraps

import torch
import torch.utils._device

from tests.support.emulated_gpu.places import DEVICE, HOST, PINNED, gpu, label, on_device, place_of, requesting
from tests.support.emulated_gpu.rules import EmulationError, check_has_arrived, note_copy, wait_for_device

_REAL = torch._C.TensorBase
_FACTORIES = "arange empty empty_strided eye full linspace ones rand randint randn randperm zeros tensor as_tensor"


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _to(tensor, *args, **kwargs):
    copy = kwargs.pop("copy", False)
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], int):
        args = (gpu(), *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype, "copy": copy, "memory_format": memory_format or torch.preserve_format}
    if device is None or device.type == "meta" or place_of(tensor) is None:
        return _REAL.to(tensor, device=None if _is_cuda(device) else device, **options)
    if _is_cuda(device) == on_device(tensor):
        return _REAL.to(tensor, **options)
    with requesting(DEVICE if _is_cuda(device) else PINNED if non_blocking else HOST):
        moved = _REAL.to(tensor, **{**options, "copy": True})
    note_copy(moved, tensor, non_blocking)
    return moved


def _factory(make, *, inherits_place):
    @wraps(make)
    def placed(*args, **kwargs):
        device, pinned = kwargs.get("device"), kwargs.pop("pin_memory", False)
        if make.__name__ == "as_tensor" and isinstance(args[0], torch.Tensor):
            return _to(args[0], device=device, dtype=kwargs.get("dtype"))
        if inherits_place and device is None and not pinned:
            return make(*args, **kwargs)
        if _is_cuda(device):
            if kwargs.get("generator") is not None:
                raise EmulationError("a CPU generator cannot draw a CUDA tensor")
            if make.__name__ in ("tensor", "as_tensor"):
                wait_for_device()
            kwargs["device"] = "cpu"
        place = DEVICE if _is_cuda(device) else PINNED if pinned else HOST
        with requesting(place):
            return label(make(*args, **kwargs), place)

    return placed


def _pin(tensor, *_):
    if on_device(tensor):
        raise EmulationError("only a host tensor can be pinned")
    with requesting(PINNED):
        return tensor if place_of(tensor) == PINNED else tensor.clone()


def _numpy(tensor, *, force=False):
    if place_of(tensor) == DEVICE and not force:
        raise EmulationError("a CUDA tensor cannot become a NumPy array")
    check_has_arrived(tensor)
    return _REAL.numpy(tensor, force=force)


def _tolist(tensor):
    if on_device(tensor):
        wait_for_device()
    return _REAL.tolist(tensor)


def patch():
    deepcopy = torch.Tensor.__deepcopy__
    methods = {
        "device": property(lambda tensor: gpu() if on_device(tensor) else _REAL.device.__get__(tensor)),
        "is_cuda": property(on_device),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "is_pinned": lambda tensor, *_: place_of(tensor) == PINNED,
        "to": _to,
        "cpu": lambda tensor: _to(tensor, "cpu"),
        "cuda": lambda tensor, *_: _to(tensor, gpu()),
        "pin_memory": _pin,
        "numpy": _numpy,
        "tolist": _tolist,
        "record_stream": lambda tensor, stream: None,
        "__deepcopy__": lambda tensor, memo: label(deepcopy(tensor, memo), place_of(tensor)),
    }
    # `with torch.device("meta")` recognises the real factories, in a list that is made once.
    torch.utils._device._device_constructors()
    for name in _FACTORIES.split():
        setattr(torch, name, _factory(getattr(torch, name), inherits_place=False))
    for name in ("empty", "full", "ones", "zeros"):
        setattr(torch, f"{name}_like", _factory(getattr(torch, f"{name}_like"), inherits_place=True))
        methods[f"new_{name}"] = _factory(getattr(_REAL, f"new_{name}"), inherits_place=True)
    for name, method in methods.items():
        setattr(torch.Tensor, name, method)
