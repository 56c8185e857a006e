"""Counting the collectives that really run."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    gathers = 0
    # What this rank would send if each were a ring.
    sent_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace == "c10d" and "broadcast" not in func.__name__:
            ranks = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject))).size()
            whole = max(tensor.nbytes for tensor in tree_leaves(args) if isinstance(tensor, torch.Tensor))
            self.sent_bytes += whole * (ranks - 1) / ranks * (2 if "allreduce" in func.__name__ else 1)
            self.gathers += "allgather" in func.__name__
        return func(*args, **(kwargs or {}))
