"""Getting whole weights back from a sharded model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from shardtrain.runtime.private import unwrapped_copy
from shardtrain.sharding.shards import gathered
from shardtrain.sharding.wrap import reshard

Model = TypeVar("Model", bound=nn.Module)


def full_state_dict(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = "cpu",
    rank0_only: bool = False,
) -> dict[str, torch.Tensor]:
    """A copy of the whole state dict, with the stock keys, gathered a tensor at a time.

    Every rank calls this. With `rank0_only` the others get an empty dict. A `device` of None means the
    model's own.
    """
    reshard(model)
    keeps = _keeps(rank0_only)
    copies: dict[int, torch.Tensor] = {}
    state = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in copies:
            whole = gathered(tensor, dtype)
            copies[id(tensor)] = whole.to(device) if keeps else torch.empty(0)
        state[name] = copies[id(tensor)]
    return state if keeps else {}


@contextmanager
def summon_full_params(
    model: Model,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    rank0_only: bool = False,
) -> Iterator[Model | None]:
    """Yield a copy of `model` that is of its stock class, whole, frozen and in eval mode.

    Every rank enters the block, but calling the copy needs no other rank. With `rank0_only` the others get
    None. Changes to the copy do not reach `model`, and its memory is released when the block ends.
    """
    state = full_state_dict(model, dtype=dtype, device=device, rank0_only=rank0_only)
    if not _keeps(rank0_only):
        yield None
        return
    plain = unwrapped_copy(
        model,
        {
            id(tensor): nn.Parameter(state[name], False) if isinstance(tensor, nn.Parameter) else state[name]
            for name, tensor in model.state_dict(keep_vars=True).items()
        },
    )
    del state
    if device is not None:
        plain.to(device)  # For the buffers that are not in a state dict.
    try:
        yield cast(Model, plain.eval())
    finally:
        # The caller's variable, or a pipeline, may outlive the block.
        plain.to_empty(device="meta")


def _keeps(rank0_only: bool) -> bool:
    return not (rank0_only and dist.is_initialized() and dist.get_rank() != 0)
