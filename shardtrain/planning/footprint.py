"""What a rank holds whatever it is computing: exact sums over the models' tensors."""

import math
from collections import Counter
from dataclasses import dataclass

import torch

from shardtrain.families.family import Family, Models
from shardtrain.planning.applying import is_wrapped, uses_fsdp
from shardtrain.planning.layout import Layout
from shardtrain.sharding.data_parallel import trained_parameters
from shardtrain.sharding.replica_share import assign_owners


@dataclass(frozen=True)
class Footprint:
    """Bytes a rank. With --cpu_offload, what it moves is counted under `host` instead."""

    weights: int
    gradients: int
    optimizer: int
    ema: int
    host: int
    # The copy that an asynchronous save makes, in host memory.
    staging: int
    # Encoders that precomputing has replaced, which only validation loads.
    absent: int
    # The whole copies that `summon` validation makes.
    summoned: int

    @property
    def resident(self) -> int:
        """What stays on the device between updates."""
        return self.weights + self.optimizer + self.ema


def shard_values(parameter: torch.Tensor, shards: int) -> int:
    """Count the values in one shard. FSDP pads the rows, so that all shards are alike."""
    return math.ceil(len(parameter) / shards) * parameter.shape[1:].numel()


def footprint(family: Family, models: Models, absent: set[str], layout: Layout, ranks: int) -> Footprint:
    """`models` are not sharded, and only their shapes are read."""
    config, shards, compute = family.config, layout.shard_count(ranks), family.dtype.itemsize
    whole = sharded = missing = summoned = 0
    for name, model in models.items():
        wrapped = is_wrapped(name, model, config, layout)
        own_whole = sum(buffer.nbytes for buffer in model.buffers())
        own_sharded = 0
        for parameter in model.parameters():
            size = 4 if parameter.requires_grad else family.storage_dtype(name).itemsize
            if wrapped and (parameter.requires_grad or layout.shard_frozen):
                own_sharded += size * shard_values(parameter, shards)
            else:
                own_whole += size * parameter.numel()
            summoned += compute * parameter.numel() * wrapped
        if name in absent:
            missing += own_whole + (0 if config.cpu_offload else own_sharded)
        else:
            whole, sharded = whole + own_whole, sharded + own_sharded

    sizes = {name: 4 * shard_values(parameter, shards) for name, parameter in trained_parameters(models).items()}
    trained, share = sum(sizes.values()), _largest_share(sizes, ranks // shards)
    if compute < 4 and not uses_fsdp(config, layout):
        whole += trained * compute // 4  # The copies in the compute dtype.
    stepped = share if config.cpu_offload else trained
    # Two moments; in 8 bits, with an fp32 scale for every 256 values.
    optimizer = stepped // 2 + stepped // 128 if config.use_8bit_adam else 2 * stepped
    ema = share if config.use_ema else 0
    staging = 3 * trained * shards // ranks + ema if config.async_checkpointing else 0
    if config.cpu_offload:
        return Footprint(whole, 0, 0, 0, sharded + trained + optimizer + ema, staging, missing, summoned)
    # An offloaded EMA has as much again in pinned buffers.
    device_ema, host = (0, 2 * ema) if config.offload_ema else (ema, 0)
    return Footprint(whole + sharded, trained, optimizer, device_ema, host, staging, missing, summoned)


def _largest_share(sizes: dict[str, int], replicas: int) -> int:
    shares: Counter[int] = Counter()
    for name, owner in assign_owners(sizes, replicas).items():
        shares[owner] += sizes[name]
    return max(shares.values())
