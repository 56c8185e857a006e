"""Making sure that the ranks hold the same model. Every rank must call each function that takes a world."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.tensor import DTensor

from shardtrain.distributed.world import World
from shardtrain.sharding.shards import local
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.tensors import bytes_of
from shardtrain.utils.torch_internals import plain_tensors, tree_leaves

_RESIDUALS = ("block_samples", "block_controlnet_hidden_states")


def require_same_model(model: nn.Module, options: Mapping[str, object], world: World) -> None:
    """Refuse differences that would make the ranks' collectives hang, or mix up their weights."""
    facts = [f"{name}={value}" for name, value in options.items()]
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        traits = [list(tensor.shape), tensor.dtype, "trainable" if tensor.requires_grad else "frozen"]
        facts.append(f"{name} ({', '.join(map(str, traits))}{', meta' * tensor.is_meta})")
    expected = world.channel.broadcast(facts)
    with world.channel.together():
        for own, first in zip_longest(facts, expected, fillvalue="nothing more"):
            if own != first:
                raise ShardtrainError(
                    f"{type(model).__name__}: rank {world.rank} has {own} where rank 0 has {first}: "
                    "build and shard the model in the same way on every rank"
                )


def require_same_inputs(model: nn.Module, group_size: int, world: World) -> None:
    """Compare the first call's inputs within each context group. To do so at every call would stall the device."""

    def compare(module: nn.Module, given: object, keywords: dict[str, object]) -> None:
        handle.remove()
        # A ControlNet's residuals are already divided.
        whole = tree_leaves((given, [value for name, value in keywords.items() if not name.endswith(_RESIDUALS)]))
        found = world.channel.gather(fingerprint(t.cpu().contiguous() for t in whole if isinstance(t, torch.Tensor)))
        if differing := [rank for rank, own in enumerate(found) if own != found[rank - rank % group_size]]:
            raise ShardtrainError(
                f"rank {differing[0]} passed other inputs than the first rank of its context group: "
                f"choose the samples, noise and timesteps by `rank // {group_size}`"
            )

    handle = model.register_forward_pre_hook(compare, with_kwargs=True)


def adopt_rank0_values(tensors: Iterable[torch.Tensor], world: World) -> None:
    """Broadcast the tensors one at a time, so that the device never holds them all."""
    if world.size == 1:
        return
    for tensor in tensors:
        if tensor.is_meta or isinstance(tensor, DTensor) or not tensor.numel():
            continue
        for plain in plain_tensors(tensor):
            note_progress()
            # As bytes, since the backends know only some dtypes, and NaN equals nothing.
            own = plain.detach().to(world.device).contiguous().view(-1).view(torch.uint8)
            received = own.clone()
            dist.broadcast(received, src=0)
            # Weights that agree are left alone, and so can stay in their mapped file.
            if not torch.equal(own, received):
                plain.data = received.view(plain.dtype).view(plain.shape).to(plain.device)


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    """Return a checksum of this rank's rows of the tensors."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        for plain in plain_tensors(local(tensor)):
            digest.update(bytes_of(plain))
    return digest.hexdigest()


def differs_between_ranks(value: object, world: World) -> bool:
    return world.channel.any(world.channel.broadcast(value) != value)
