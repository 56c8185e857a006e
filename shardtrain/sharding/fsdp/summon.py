"""Getting whole weights back from a sharded model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardtrain.sharding.shards import gathered
from shardtrain.sharding.unwrapping import stock_state
from shardtrain.utils.torch_internals import unwrapped_copy


def full_state_dict(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = "cpu",
    rank0_only: bool = False,
) -> dict[str, torch.Tensor]:
    """Return a copy of the whole state dict, with the stock keys, gathered a tensor at a time.

    Every rank calls this. With `rank0_only` the others get an empty dict. A `device` of None means the
    model's own.
    """
    with stock_state(model) as state:
        copies = _gather_copies(state, dtype, device, rank0_only)
        return {name: copies[id(tensor)] for name, tensor in state.items()} if copies else {}


@contextmanager
def summon_full_params(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    rank0_only: bool = False,
) -> Iterator[Any]:
    """Yield a copy of `model` that is of its stock class, whole, frozen and in eval mode.

    `model` may be wrapped by FSDP2, FSDP1, DDP, `torch.compile` or peft, or by nothing. Adapters stay in the copy.

    Every rank enters the block, but calling the copy needs no other rank. With `rank0_only` the others get
    None. Changes to the copy do not reach `model`, and its memory is released when the block ends.
    """
    with stock_state(model) as state:
        copies = _gather_copies(state, dtype, device, rank0_only)
        parameters = {id(tensor) for tensor in state.values() if isinstance(tensor, nn.Parameter)}
        copies |= {key: nn.Parameter(copies[key], requires_grad=False) for key in parameters & copies.keys()}
        plain = unwrapped_copy(model, copies) if _receives_copy(rank0_only) else None
    del state, copies
    if plain is None:
        yield None
        return
    if device is not None:
        plain.to(device)  # For the buffers that are not in a state dict.
    try:
        yield plain.eval()
    finally:
        # The caller's variable, or a pipeline, may outlive the block.
        plain.to_empty(device="meta")


def _gather_copies(
    state: dict[str, torch.Tensor], dtype: torch.dtype | None, device: torch.device | str | None, rank0_only: bool
) -> dict[int, torch.Tensor]:
    """Return whole copies by the id of their originals, so that a tied weight is gathered once."""
    copies = {}
    for key, tensor in {id(tensor): tensor for tensor in state.values()}.items():
        whole = gathered(tensor, dtype)
        if _receives_copy(rank0_only):
            copies[key] = whole.to(device)
    return copies


def _receives_copy(rank0_only: bool) -> bool:
    return not (rank0_only and dist.is_initialized() and dist.get_rank() != 0)
