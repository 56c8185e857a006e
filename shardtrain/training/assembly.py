"""Putting a checked run on its devices: the layout, the encodings, the models and their state."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from shardtrain.data.batches import Precomputed
from shardtrain.data.stream import SampleStream
from shardtrain.data.workers import Workers
from shardtrain.planning.applying import trains
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.choice import Cluster, next_flag
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.layout import Layout
from shardtrain.runtime import device as devices
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.host import tune_allocator
from shardtrain.runtime.log import log
from shardtrain.runtime.world import World
from shardtrain.sharding.replica_share import ReplicaShare
from shardtrain.training.class_images import class_images
from shardtrain.training.ema import Ema
from shardtrain.training.models import ModelSet
from shardtrain.training.optimizer import Optimizer
from shardtrain.training.precompute import plan_encodings, precompute
from shardtrain.training.speed import ideal_step_seconds
from shardtrain.training.startup import Startup
from shardtrain.training.state import TrainState

# While these are unchanged, a resume keeps the checkpoint's layout, and with it the very same bits.
_DECIDES_MEMORY = (
    *("ranks", "device", "device_gib"),
    *("resolution", "mixed_precision", "use_ema", "use_8bit_adam"),
)


@dataclass
class Assembly:
    state: TrainState
    stream: SampleStream
    precomputed: Precomputed
    ideal_seconds: float | None


def assemble(startup: Startup, workers: Workers) -> Assembly:
    """A collective."""
    method, progress, world = startup.method, startup.progress, workers.world
    family, config, blueprints = method.family, method.config, startup.blueprints
    memory = min(world.channel.gather(devices.memory_bytes(world.device, world.ranks_on_node)))
    cluster = Cluster(world.size, world.ranks_on_node, memory, devices.is_host(world.device))

    def untrained_models() -> ModelSet:
        layout = world.channel.on_main(lambda: choose_layout(Estimator(family, blueprints, set(), cluster))[0])
        copies = {name: blueprint.copy() for name, blueprint in blueprints.items()}
        return ModelSet(family, copies, layout, world, workers.stop)

    stream = SampleStream(
        startup.dataset, class_images(config, untrained_models, workers), config, progress.global_batch
    )
    trained = [name for name, blueprint in blueprints.items() if trains(blueprint.model)]
    plans = plan_encodings(family, trained, stream, startup.end, workers)
    absent = {name for name in family.encoders if ("images" if name == "vae" else "captions") in plans}

    def decide() -> tuple[Layout, float | None]:
        estimator = Estimator(family, blueprints, absent, cluster)
        layout, reason = choose_layout(estimator, _earlier_layout(startup, world))
        log.info(f"Layout: {layout.flags()} ({reason})")
        return layout, ideal_step_seconds(estimator, layout, world)

    layout, ideal_seconds = world.channel.on_main(decide)
    if workers.cores < 2 and not devices.is_host(world.device):
        log.warning("a rank has fewer than two cores, so its GPU will wait for it. Ask for more: --cpus-per-task.")
    if devices.is_host(world.device):
        tune_allocator(frugal=layout.strategy != "none")
    elif config.cpu_offload or config.offload_ema:
        torch.set_num_threads(workers.cores)  # torchrun leaves each rank one thread.
    models = ModelSet(family, blueprints, layout, world, workers.stop)
    with out_of_memory_advice(models, world):
        precomputed = precompute(plans, models, workers)
        models.load(name for name in models.names if name not in absent)
        parallel = models.data_parallel()
        share = ReplicaShare(parallel.parameters, layout.shard_count(world.size), world)
        optimizer = Optimizer(parallel, share, method, progress.global_batch, startup.duration.total_steps)
        ema = Ema(parallel, share, config, world.device) if config.use_ema else None
        state = TrainState(models, startup.exports, parallel, share, optimizer, progress, ema)
        with world.channel.together():
            if startup.stored:
                state.restore(startup.stored)
                startup.stored = None  # Closes any mapped files.
    workers.stop.raise_if_agreed()
    return Assembly(state, stream, precomputed, ideal_seconds)


def _earlier_layout(startup: Startup, world: World) -> Layout | None:
    if startup.resumed and (checkpoint := startup.resumed.checkpoint):
        manifest = checkpoint.manifest
        before, now = manifest.layout | manifest.run_config, devices_of(world) | startup.settings
        if all(before.get(name) == now.get(name) for name in _DECIDES_MEMORY):
            return Layout.from_manifest(manifest.layout, manifest.run_config)
    return None


def devices_of(world: World) -> dict[str, Any]:
    memory = devices.memory_bytes(world.device, world.ranks_on_node)
    return {"ranks": world.size, "device": world.device.type, "device_gib": round(memory / 2**30)}


@contextmanager
def out_of_memory_advice(models: ModelSet, world: World) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        flag = next_flag(models.family.config, models.layout, world.size, in_validation=models.is_sampling)
        raise ShardtrainError(
            f"rank {world.rank} ran out of memory with {models.layout.flags()}. Try {flag}; `shardtrain plan` shows "
            f"what fits. ({str(error).partition('. If reserved')[0]})"
        ) from error
