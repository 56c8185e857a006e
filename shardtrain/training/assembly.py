"""Putting a checked run on its devices: the layout, the encodings, the models and their state."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardtrain.data.batches import Precomputed
from shardtrain.data.stream import SampleStream
from shardtrain.data.workers import Workers
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.choice import Cluster, likely_absent, next_flag
from shardtrain.planning.layout import Layout
from shardtrain.runtime import device as devices
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.host import tune_allocator
from shardtrain.runtime.log import log
from shardtrain.runtime.world import World
from shardtrain.training.class_images import class_images
from shardtrain.training.ema import Ema
from shardtrain.training.models import ModelSet
from shardtrain.training.optimizer import Optimizer
from shardtrain.training.precompute import precompute
from shardtrain.training.startup import Startup
from shardtrain.training.state import TrainState

# While these are unchanged, a resume keeps the checkpoint's layout, and with it the very same bits.
_DECIDES_MEMORY = (
    *("ranks", "device", "device_gib"),
    *("train_batch_size", "resolution", "mixed_precision", "gradient_checkpointing", "use_ema", "use_8bit_adam"),
)


@dataclass
class Assembly:
    state: TrainState
    stream: SampleStream
    precomputed: Precomputed
    # The encoders that precomputed encodings replace.
    absent: set[str]


def assemble(startup: Startup, workers: Workers) -> Assembly:
    """A collective."""
    method, progress, world = startup.method, startup.progress, workers.world
    family, config = method.family, method.config
    expected = likely_absent(family, {name: blueprint.model for name, blueprint in startup.blueprints.items()})
    layout, reason = _layout(startup, expected, world)
    if devices.is_host(world.device):
        tune_allocator(frugal=layout.strategy != "none")
    models = ModelSet(family, startup.blueprints, layout, world, workers.stop)
    with out_of_memory_advice(models, world):
        stream = SampleStream(startup.dataset, class_images(models, workers), config, progress.global_batch)
        precomputed = precompute(models, stream, startup.end, workers)
        absent = {
            name
            for name in family.encoders
            if (precomputed.images if name == "vae" else precomputed.captions) is not None
        }
        if absent != expected and not models.loaded:
            models.layout, reason = _layout(startup, absent, world)
        log.info(f"Layout: {models.layout.flags()} ({reason})")
        models.load(name for name in models.names if name not in absent)
        optimizer = Optimizer(models.parameters(), method, progress.global_batch, startup.duration.total_steps)
        ema = Ema(models.parameters(), config) if config.use_ema else None
        state = TrainState(models, startup.exports, optimizer, progress, ema)
        with world.channel.together():
            if startup.stored:
                state.restore(startup.stored)
                startup.stored = None  # Closes any mapped files.
    workers.stop.raise_if_agreed()
    return Assembly(state, stream, precomputed, absent)


def _layout(startup: Startup, absent: set[str], world: World) -> tuple[Layout, str]:
    """Rank 0 decides, for the smallest device."""
    memory = min(world.channel.gather(devices.memory_bytes(world.device, world.ranks_on_node)))
    cluster = Cluster(world.size, world.ranks_on_node, memory, devices.is_host(world.device))
    earlier = {}
    if startup.resumed and (checkpoint := startup.resumed.checkpoint):
        before, now = checkpoint.manifest.layout | checkpoint.manifest.run_config, devices_of(world) | startup.settings
        if all(before.get(name) == now.get(name) for name in _DECIDES_MEMORY):
            earlier = checkpoint.manifest.layout
    return world.channel.on_main(lambda: choose_layout(startup.method.family, absent, cluster, earlier))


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
