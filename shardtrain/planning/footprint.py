"""What a rank holds whatever it is computing: exact sums over the models' tensors."""

import math
from dataclasses import dataclass
from typing import Any

from shardtrain.families.family import Family, Models
from shardtrain.planning.applying import is_wrapped, trains, wrap_policy
from shardtrain.planning.layout import Layout
from shardtrain.sharding.policies import own_parameters, select_units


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
    # The trained models' weights when all are gathered, and their gradients when none is sharded.
    gathered: int
    unsharded_gradients: int
    largest_unit: int

    @property
    def resident(self) -> int:
        """Between updates."""
        return self.weights + self.optimizer + self.ema


def footprint(family: Family, models: Models, absent: set[str], layout: Layout, ranks: int) -> Footprint:
    """`models` are not sharded, and only their shapes are read."""
    config, shards, compute = family.config, layout.shard_count(ranks), family.dtype.itemsize
    whole = sharded = trained = missing = summoned = gathered = unsharded_gradients = largest_unit = 0
    for name, model in models.items():
        wrapped, is_trained = is_wrapped(name, model, layout), trains(model)
        own_whole = sum(buffer.nbytes for buffer in model.buffers())
        own_sharded = 0
        for parameter in model.parameters():
            size = 4 if parameter.requires_grad else family.storage_dtype(name).itemsize
            if parameter.requires_grad or (wrapped and layout.shard_frozen):
                held = size * math.ceil(len(parameter) / shards) * parameter.shape[1:].numel()
                own_sharded += held
                trained += held * parameter.requires_grad
                gathered += compute * parameter.numel() * is_trained
                unsharded_gradients += 4 * parameter.numel() * parameter.requires_grad
            else:
                own_whole += size * parameter.numel()
            summoned += compute * parameter.numel() * wrapped
        if name in absent:
            missing += own_whole + (0 if config.cpu_offload else own_sharded)
        else:
            whole, sharded = whole + own_whole, sharded + own_sharded
        if wrapped:
            largest_unit = max(largest_unit, compute * _largest_unit(model, family))
    # Two moments; in 8 bits, with an fp32 scale for every 256 values.
    optimizer = trained // 2 + trained // 128 if config.use_8bit_adam else 2 * trained
    ema = trained if config.use_ema else 0
    on_device = 0 if config.cpu_offload else 1
    device_ema = 0 if config.offload_ema else ema * on_device
    return Footprint(
        weights=whole + sharded * on_device,
        gradients=trained * on_device,
        optimizer=optimizer * on_device,
        ema=device_ema,
        host=(sharded + trained + optimizer) * (1 - on_device) + ema - device_ema,
        staging=(3 * trained + ema) * shards // ranks if config.async_checkpointing else 0,
        absent=missing,
        summoned=summoned,
        gathered=gathered,
        unsharded_gradients=unsharded_gradients,
        largest_unit=largest_unit,
    )


def _largest_unit(model: Any, family: Family) -> int:
    units = [unit for _, unit in select_units(model, wrap_policy(family.config))]
    return max(sum(parameter.numel() for parameter in own) for _, own in own_parameters(units))
