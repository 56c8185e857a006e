"""This stage settles how the run is spread over its devices. Rank 0 decides, for the smallest of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardtrain.config.batch_size import BatchSplit
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed import device as devices
from shardtrain.distributed.world import World
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.candidates import next_flag
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Cluster, Job
from shardtrain.planning.layout import Layout
from shardtrain.training.checkpointing.resume import ResumePoint
from shardtrain.training.reporting.speed import ideal_step_seconds
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log

# While these are unchanged, a resume keeps the checkpoint's layout, and with it the very same bits.
_DECIDES_MEMORY = (
    "ranks",
    "device",
    "device_gib",
    "resolution",
    "num_frames",
    "mixed_precision",
    "quantize_frozen",
    "use_ema",
    "use_8bit_adam",
)


class Decision(NamedTuple):
    layout: Layout
    # How long an update would take at the device's peak, if that is known.
    ideal_seconds: float | None


def cluster_of(world: World) -> Cluster:
    """Every rank must call this."""
    memory = min(world.channel.gather(devices.memory_bytes(world.device, world.ranks_on_node)))
    return Cluster(world.size, world.ranks_on_node, memory, devices.is_host(world.device))


def devices_of(world: World) -> dict[str, Any]:
    """Describe the devices, as a checkpoint records them."""
    memory = devices.memory_bytes(world.device, world.ranks_on_node)
    return {"ranks": world.size, "device": world.device.type, "device_gib": round(memory / 2**30)}


def earlier_layout(resumed: ResumePoint | None, settings: Settings, world: World) -> Layout | None:
    if resumed and resumed.checkpoint:
        manifest = resumed.checkpoint.manifest
        before, now = manifest.layout | manifest.run_config, devices_of(world) | settings
        if all(before.get(name, now.get(name)) == now.get(name) for name in _DECIDES_MEMORY):
            return Layout.from_manifest(manifest.layout, manifest.run_config)
    return None


def decide_layout(job: Job, config: TrainConfig, earlier: Layout | None, world: World) -> Decision:
    """Every rank must call this."""
    cluster = cluster_of(world)

    def decide() -> Decision:
        estimator = Estimator(job, config, cluster)
        layout, reason = choose_layout(estimator, config, earlier)
        log.info(f"Layout: {layout.flags()} ({reason})")
        return Decision(layout, ideal_step_seconds(estimator, layout, config, world.device))

    return world.channel.on_main(decide)


@contextmanager
def out_of_memory_advice(
    config: TrainConfig, layout: Layout, splits: list[BatchSplit], is_sampling: Callable[[], bool], world: World
) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        flag = next_flag(config, layout, world.size, splits, in_validation=is_sampling())
        raise ShardtrainError(
            f"rank {world.rank} ran out of memory with {layout.flags()}. Try {flag}; `shardtrain plan` shows "
            f"what fits. ({str(error).partition('. If reserved')[0]})"
        ) from error
