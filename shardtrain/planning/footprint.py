"""The exact sum of what a rank holds, whatever it is computing."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.dims import ParallelDims
from shardtrain.methods.roles import MODEL, original, role_of
from shardtrain.planning.job import Job
from shardtrain.planning.layout import Layout
from shardtrain.planning.placement import placement_of, uses_fsdp
from shardtrain.sharding.quantization.float8 import frozen_float8_layers
from shardtrain.sharding.replicas.share import assign_owners


@dataclass(frozen=True)
class Footprint:
    """Bytes for each rank. What --cpu_offload moves is counted under `host`."""

    weights: int
    # By role. Each phase frees its own before the next, unless CUDA graphs keep them.
    role_gradients: Mapping[str, int]
    optimizer: int
    ema: int
    host: int
    # The copy that an asynchronous save makes, in host memory.
    staging: int
    # The models that only validation loads, beside these.
    unloaded: int
    # The whole copies that `summon` validation makes.
    summoned: int
    # Each model's weights on the device, whenever it is loaded.
    models: Mapping[str, int]

    @property
    def gradients(self) -> int:
        return max(self.role_gradients.values())

    @property
    def resident(self) -> int:
        """What stays on the device between updates."""
        return self.weights + self.optimizer + self.ema


def shard_shape(parameter: torch.Tensor, shards: int) -> torch.Size:
    """FSDP pads the rows, so that all shards are alike."""
    return torch.Size([math.ceil(len(parameter) / shards), *parameter.shape[1:]])


def value_bytes(parameter: torch.Tensor, dtype: torch.dtype) -> int:
    """Size one element of a parameter that is cast to `dtype`. A quantised one is bytes, which are never cast."""
    return dtype.itemsize if parameter.is_floating_point() else parameter.itemsize


def footprint(job: Job, config: TrainConfig, layout: Layout, dims: ParallelDims) -> Footprint:
    family, shards, compute = job.method.family, dims.shard, job.method.family.dtype.itemsize
    whole = sum(reward.memory_bytes() for reward in job.on_policy.rewards) if job.on_policy else 0
    whole += job.metric_bytes
    sharded = unloaded = summoned = 0
    on_device = {}
    for name, model in job.models.items():
        wrapped = bool(placement_of(name, model, family, config, layout).shard_options)
        own_whole = job.inventory[name].buffer_bytes
        if layout.keeps_float8:
            own_whole += sum(2 * layer.weight.numel() for layer in frozen_float8_layers(model))
        own_sharded, is_sampled = 0, name not in job.prompt_encoders and role_of(name) == MODEL
        for parameter, count in job.inventory[name].parameters:
            size = 4 if parameter.requires_grad else value_bytes(parameter, family.storage_dtype(original(name)))
            if wrapped and (parameter.requires_grad or layout.shard_frozen):
                own_sharded += count * size * shard_shape(parameter, shards).numel()
            else:
                own_whole += count * size * parameter.numel()
            summoned += count * value_bytes(parameter, family.dtype) * parameter.numel() * (wrapped and is_sampled)
        on_device[name] = own_whole + (0 if config.cpu_offload else own_sharded)
        if name not in job.unloaded_models:
            whole, sharded = whole + own_whole, sharded + own_sharded
        elif is_sampled:
            unloaded += on_device[name]

    sizes = {name: 4 * shard_shape(each, shards).numel() for name, each in job.trained.items()}
    if compute < 4 and not uses_fsdp(config, layout):
        whole += sum(sizes.values()) * compute // 4  # The copies in the compute dtype.
    gradients, optimizer, ema, stored = {}, 0, 0, sum(sizes.values())
    for role, parameters in job.optimized.items():
        owners = assign_owners({name: parameter.numel() for name, parameter in parameters.items()}, dims.replicas)
        states = {
            name: job.optimizer.state_bytes(config, name, shard_shape(p, shards)) for name, p in parameters.items()
        }
        held = {name: state.held for name, state in states.items()}
        gradients[role] = sum(sizes[name] for name in parameters)
        optimizer += _largest_share(held, owners) if job.optimizer.shares_step(config) else sum(held.values())
        ema += _largest_share(sizes, owners) if config.use_ema and role == MODEL else 0
        stored += sum(state.stored for state in states.values())
    staging = stored // dims.replicas + ema if config.async_checkpointing else 0
    if config.cpu_offload:
        # With accumulation, a pass's gradients arrive beside the sum of the earlier ones.
        host = (
            sharded
            + max(gradients.values()) * min(layout.accumulation * job.algorithm.passes_per_batch, 2)
            + optimizer
            + ema
        )
        return Footprint(whole, dict.fromkeys(gradients, 0), 0, 0, host, staging, unloaded, summoned, on_device)
    # An offloaded EMA has as much again in pinned buffers.
    device_ema, host = (0, 2 * ema) if config.offload_ema else (ema, 0)
    return Footprint(whole + sharded, gradients, optimizer, device_ema, host, staging, unloaded, summoned, on_device)


def _largest_share(sizes: dict[str, int], owners: dict[str, int]) -> int:
    shares: Counter[int] = Counter()
    for name, owner in owners.items():
        shares[owner] += sizes[name]
    return max(shares.values())
