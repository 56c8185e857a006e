"""The stage that settles how the run is spread over its devices. It decides for the smallest of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from shardtrain.checkpoint.manifest import Manifest
from shardtrain.config.batch_size import BatchSplit
from shardtrain.config.options import OPTIONS
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.distributed import device as devices
from shardtrain.distributed.world import World
from shardtrain.planning.auto import choose_layout, is_negligible, layout_without_tracing
from shardtrain.planning.candidates import advice_for, next_flag
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Cluster, Job
from shardtrain.planning.layout import Layout
from shardtrain.planning.traces import Traces, Untraceable
from shardtrain.sharding.data_parallel import trained_parameters
from shardtrain.training.checkpointing.resume import ResumePoint
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.model_check import check_passes, shapes_digest, unchecked_buckets
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import format_bytes, log


def cluster_of(world: World) -> Cluster:
    """Return the same on every rank, each of which must call this."""
    memory = min(world.channel.gather(devices.memory_bytes(world.device, world.ranks_on_node)))
    return world.channel.broadcast(Cluster(world.size, world.ranks_on_node, memory, devices.is_host(world.device)))


def devices_of(world: World) -> dict[str, Any]:
    """Describe the devices, as a checkpoint records them."""
    memory = devices.memory_bytes(world.device, world.ranks_on_node)
    return {"ranks": world.size, "device": world.device.type, "device_gib": round(memory / 2**30)}


class Decision(NamedTuple):
    layout: Layout
    # How long an update would take at the device's peak, if that is known.
    ideal_seconds: float | None
    # What a checkpoint records of the devices, the layout and the traces.
    record: dict[str, Any]


class Planner:
    """The stages that trace the models. The ranks share the traces out, and every rank must call each method."""

    def __init__(self, runtime: Runtime, job: Job, resumed: ResumePoint | None, settings: Settings) -> None:
        config, world = runtime.config, runtime.world
        self.traces = Traces(job, config, runtime.pool, abridged=True)
        self._job, self._config, self._world, self._cluster = job, config, world, cluster_of(world)
        manifest = resumed.checkpoint.manifest if resumed and resumed.checkpoint else None
        self._earlier = world.channel.on_main(lambda: _earlier_layout(manifest, settings, world) if manifest else None)
        self._peak_flops = world.channel.broadcast(_peak_flops(config, world))
        # What earlier traces found, by a digest of all that it depends on, so that a resume repeats none.
        self._stored: dict[str, float] = manifest.layout.get("traced", {}) if manifest else {}
        self._found: dict[str, float] = {}

    def check_model(self, buckets: list[Bucket], cases: list[Case]) -> None:
        """Raise if the configs, the data and the flags disagree."""
        job, config = self._job, self._config
        unchecked, digests = self._world.channel.on_main(
            lambda: unchecked_buckets(job, config, buckets, cases, list(self._stored))
        )
        if unchecked:
            estimator = Estimator(job, config, self._cluster, self.traces)
            will_trace = self._peak_flops or not layout_without_tracing(estimator, config, self._earlier)
            check_passes(job, unchecked, self.traces, estimator.first_traces() if will_trace else [])
        self._found |= dict.fromkeys(digests, 1.0)

    def decide(self, job: Job) -> Decision:
        """Settle the layout, now that `job` says what is precomputed."""
        estimator = Estimator(job, self._config, self._cluster, self.traces)
        layout, reason = choose_layout(estimator, self._config, self._earlier)
        log.info(f"Layout: {layout.flags()} ({reason})")
        layout = self._checked_in_every_phase(layout, job, estimator)
        if layout.tiles_vae:
            log.info("Validation decodes its samples in tiles, since the device has no room to decode them whole.")
        flops = self._model_flops(job, layout, estimator) if self._peak_flops else None
        record = devices_of(self._world) | layout.to_manifest() | {"traced": self._found}
        return Decision(layout, flops and flops / self._peak_flops, record)

    def _checked_in_every_phase(self, layout: Layout, job: Job, estimator: Estimator) -> Layout:
        """Refuse a run that would end in encoding or validation. A layout that was not predicted is, now."""
        config, cluster = self._config, self._cluster
        precomputed = sorted(job.precomputed_encoders)
        key = shapes_digest(job, job.bucket, precomputed, cluster, job.sampled, config.validation_mode)
        self._found[key := self._world.channel.broadcast(key)] = 1.0
        was_checked = key in self._stored and layout == self._earlier
        if was_checked or not estimator.has_other_phases or is_negligible(estimator, layout):
            return layout
        try:
            prediction = estimator.predict(replace(layout, validation_mode=config.validation_mode))
        except Untraceable:
            return layout
        for phase, needed in prediction.phases(cluster).items():
            # An update that is too large says so at once, and loses nothing.
            if phase != "an update" and needed > cluster.device_bytes:
                advice = advice_for(phase, config, prediction.layout, cluster.ranks)
                raise ShardtrainError(
                    f"{phase} would need about {format_bytes(needed)}, and a device has "
                    f"{format_bytes(cluster.device_bytes)}. Try {advice}; `shardtrain plan` shows what fits."
                )
        return prediction.layout

    def _model_flops(self, job: Job, layout: Layout, estimator: Estimator) -> float | None:
        trained = sorted(trained_parameters(job.models))
        key = shapes_digest(job, job.bucket, sorted(job.precomputed_encoders), layout.to_manifest(), trained)
        key = self._world.channel.broadcast(key)
        try:
            self._found[key] = self._stored.get(key) or estimator.work(layout).model_flops
        except Untraceable as error:
            log.warning(f"utilisation will not be reported: {error}")
        return self._found.get(key)


def _earlier_layout(manifest: Manifest, settings: Settings, world: World) -> Layout | None:
    # A checkpoint that does not name --cuda_graphs was trained without them.
    before, now = {"cuda_graphs": "auto"} | manifest.layout | manifest.run_config, devices_of(world) | settings
    # While these are unchanged, a resume keeps the checkpoint's layout, and with it the very same bits.
    deciding = [*devices_of(world), *(name for name, option in OPTIONS.items() if option.facts.decides_layout)]
    if all(before.get(name, now.get(name)) == now.get(name) for name in deciding):
        return Layout.from_manifest(manifest.layout, manifest.run_config)
    return None


def _peak_flops(config: TrainConfig, world: World) -> float | None:
    known = devices.half_precision_tflops(world.device) if config.mixed_precision != "no" else None
    return (tflops := config.peak_tflops or known) and tflops * 1e12


@contextmanager
def out_of_memory_advice(
    runtime: Runtime, layout: Layout, splits: list[BatchSplit], is_sampling: Callable[[], bool]
) -> Iterator[None]:
    config, world = runtime.config, runtime.world
    try:
        yield
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        flag = next_flag(config, layout, world.size, splits, in_validation=is_sampling())
        sizes, is_cuda, _ = str(error).partition(". If reserved")
        fragments = " If much is reserved but unallocated, set PYTORCH_ALLOC_CONF=expandable_segments:True."
        raise ShardtrainError(
            f"rank {world.rank} ran out of memory with {layout.flags()}. Try {flag}; `shardtrain plan` shows "
            f"what fits. ({sizes}){fragments if is_cuda else ''}"
        ) from error
