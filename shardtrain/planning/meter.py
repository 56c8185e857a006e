"""Counting the memory and arithmetic of whatever torch runs, on real or fake tensors."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from shardtrain.utils.torch_internals import TorchDispatchMode, in_backward_pass, tree_leaves


class Meter(TorchDispatchMode):
    """A count of operations, and of the memory that is allocated while it watches."""

    def __init__(self, existing: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        # Without the forward passes that gradient checkpointing repeats.
        self.model_flops = 0
        self.repeated_flops = 0
        # Those that would launch a kernel.
        self.operations = 0
        self._sizes: dict[int, int] = {}
        self._existing = {id(storage): storage for storage in (t.untyped_storage() for t in existing)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "prim":
            self.operations += not func.is_view
            if in_backward_pass() and torch.is_grad_enabled():
                self.repeated_flops += _flops(func, args, kwargs or {}, result)
            else:
                self.model_flops += _flops(func, args, kwargs or {}, result)
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                    self._note(tensor.untyped_storage())
            if func is torch.ops.aten.convolution.default:
                # Its kernels work on copies in an order of their own, which is much of what a VAE needs.
                workspace = max(args[0].nbytes + args[1].nbytes, result.nbytes)
                self.peak_bytes = max(self.peak_bytes, self.live_bytes + workspace)
        return result

    def take_peak(self) -> int:
        """Return the most that has been live since the last call."""
        peak, self.peak_bytes = self.peak_bytes, self.live_bytes
        return peak

    def _note(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._existing and key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
            self._sizes[key] = storage.nbytes()
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    if func.overloadpacket in flop_registry:
        return flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
    if "flash_attention_for_cpu_backward" in func.__name__:
        return sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
    return sdpa_flop_count(*(tensor.shape for tensor in args[:3])) if "flash_attention_for_cpu" in func.__name__ else 0
