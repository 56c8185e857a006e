"""A rank's part of a tensor: a range of rows, which may be empty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardtrain.utils.torch_internals import local_shard


@dataclass(frozen=True)
class LocalRows:
    """One rank's part of a tensor of the given shape."""

    rows: torch.Tensor
    first_row: int
    shape: torch.Size
    # How many ranks hold these very rows, and which of them this is.
    copies: int = 1
    copy_index: int = 0
    # Turns quantised rows into plain ones. It is called for one tensor at a time, so that only one is ever expanded.
    dequantize: Callable[[torch.Tensor], torch.Tensor] | None = None

    @staticmethod
    def of(tensor: torch.Tensor) -> "LocalRows":
        """Return this rank's part. A tensor that is not sharded is taken to be the same on all ranks."""
        copies, index = dist.get_world_size(), dist.get_rank()
        if isinstance(tensor, DTensor):
            shards = tensor.device_mesh.size(tensor.device_mesh.ndim - 1)
            copies, index = copies // shards, index // shards
        return LocalRows(local(tensor), local_rows(tensor).start, tensor.shape, copies, index)

    def values(self) -> torch.Tensor:
        return self.dequantize(self.rows) if self.dequantize else self.rows


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's rows, sharing their memory with `tensor`."""
    return (local_shard(tensor) if isinstance(tensor, DTensor) else tensor).detach()


def local_rows(tensor: torch.Tensor) -> slice:
    """Return where `local(tensor)` lies in the whole. A scalar counts as one row."""
    rows = len(tensor) if tensor.ndim else 1
    if not isinstance(tensor, DTensor):
        return slice(0, rows)
    mesh = tensor.device_mesh
    own = rows_of(rows, mesh.size(mesh.ndim - 1), mesh.get_local_rank(mesh.ndim - 1))
    return slice(own.start, own.stop)


def rows_of(rows: int, shards: int, shard: int) -> range:
    """Return the rows of one shard. FSDP splits like torch.chunk, so the last shards may be short or empty."""
    per_shard = -(-rows // shards)
    return range(rows)[per_shard * shard : per_shard * (shard + 1)]


def laid_out_like(rows: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """Invert `local`: return the tensor, sharded as `model` is, of which this rank holds `rows`."""
    if not isinstance(model, DTensor):
        return rows
    tensor = DTensor.from_local(rows, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())
    # `from_local` moves offloaded rows to the mesh's device.
    return tensor if tensor.device == rows.device else tensor.to(rows.device)


def gathered(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a private copy of the whole tensor. If it is sharded, every rank must call this."""
    tensor = tensor.detach()
    if dtype is not None and tensor.is_floating_point():
        tensor = tensor.to(dtype)
    if not isinstance(tensor, DTensor):
        return tensor.clone()
    if tensor.device.type != tensor.device_mesh.device_type:
        tensor = cast(DTensor, tensor.to(tensor.device_mesh.device_type))  # NCCL cannot gather offloaded rows.
    whole = tensor.full_tensor()
    return whole.clone() if whole.data_ptr() == local(tensor).data_ptr() else whole


def local_bytes(tensor: torch.Tensor) -> int:
    return local(tensor).nbytes


def trains(model: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())
