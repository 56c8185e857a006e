"""Counting the memory, arithmetic and traffic of whatever torch runs, on real or fake tensors."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from shardtrain.runtime.private import TorchDispatchMode, group_size, in_backward_pass, tree_leaves, watching_resizes
from shardtrain.sharding.shards import local


class Meter(TorchDispatchMode):
    """Memory counts only what is allocated while it watches."""

    def __init__(self, existing: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        # Without the forward passes that gradient checkpointing repeats.
        self.model_flops = 0
        # What this rank sends, with ring algorithms.
        self.sent_bytes = 0.0
        self.gathers = 0
        self._sizes: dict[int, int] = {}
        self._existing = {id(storage): storage for storage in (local(t).untyped_storage() for t in existing)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on the local tensors.
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            self._count_traffic(func.__name__, args)
        elif func.namespace != "prim":
            self._count_flops(func, args, kwargs or {}, result)
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                    self.note(tensor.untyped_storage())
        return result

    def note(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key in self._existing:
            return
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live_bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)

    def _count_flops(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if in_backward_pass() and torch.is_grad_enabled():
            return
        if func.overloadpacket in flop_registry:
            self.model_flops += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        elif "flash_attention_for_cpu_backward" in func.__name__:
            self.model_flops += sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
        elif "flash_attention_for_cpu" in func.__name__:
            self.model_flops += sdpa_flop_count(*(tensor.shape for tensor in args[:3]))

    def _count_traffic(self, name: str, args: Any) -> None:
        if not any(kind in name for kind in ("allgather", "reduce_scatter", "allreduce")):
            return
        ranks = group_size(next(argument for argument in args if isinstance(argument, torch.ScriptObject)))
        whole = max(tensor.nbytes for tensor in tree_leaves(args) if isinstance(tensor, torch.Tensor))
        self.sent_bytes += whole * (ranks - 1) / ranks * (2 if "allreduce" in name else 1)
        self.gathers += "allgather" in name


@contextmanager
def metering(existing: Iterable[torch.Tensor] = ()) -> Iterator[Meter]:
    # FSDP frees and refills its gathered weights by resizing their storage, which is no operation.
    with Meter(existing) as meter, watching_resizes(meter.note):
        yield meter
