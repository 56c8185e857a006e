"""A run's first stages: the settings, the resume point and the data."""

import secrets
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.algorithms.registry import ALGORITHMS
from shardtrain.algorithms.rewards import REWARDS
from shardtrain.cache.folders import claim, pin
from shardtrain.cache.kinds import COMPILED
from shardtrain.checkpoint.manifest import Export
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.batch_size import BatchSplit, batch_splits
from shardtrain.config.groups.data import DataSource
from shardtrain.config.groups.model import ModelSource
from shardtrain.config.idle import idle_notes
from shardtrain.config.options import OPTIONS
from shardtrain.config.parsing import Settings, recorded_settings, to_yaml
from shardtrain.config.plugins import installed_plugins_of
from shardtrain.config.schema import READING_VERSION, TrainConfig, group_from
from shardtrain.config.yaml_file import MAX_CONFIG_BYTES
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.data.sampling.order import ORDER_VERSION
from shardtrain.data.sampling.stream import Visit
from shardtrain.data.sources import source_name
from shardtrain.distributed import device as devices
from shardtrain.distributed.world import World
from shardtrain.export.pipeline import files_to_copy
from shardtrain.families.loading.base_model import BaseModel, find_base_model
from shardtrain.methods.method import Blueprints, Method
from shardtrain.methods.registry import METHODS
from shardtrain.metrics.chosen import ChosenMetrics
from shardtrain.metrics.registry import metric_kinds
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.sharding.fsdp.policies import require_classes
from shardtrain.training.checkpointing import resume
from shardtrain.training.evaluation.cases import Case, validation_cases
from shardtrain.training.evaluation.held_out import hold_out
from shardtrain.training.output.folder import check_nothing_is_lost, check_paths
from shardtrain.training.progress import Duration
from shardtrain.training.reporting import trackers
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.long_captions import warn_of_long_captions
from shardtrain.training.setup.settings import (
    allowed_contexts,
    family_of,
    foreign_settings,
    make_algorithm,
    resolve_config,
)
from shardtrain.training.setup.sources import load_mixture
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import log
from shardtrain.utils.torch_internals import after_each_compilation, keep_compiled_code_in


@dataclass(frozen=True)
class Start:
    """The start of a run. A checkpoint, if there is one, decides the first five fields."""

    resumed: resume.ResumePoint | None
    seed: int
    global_batch: int
    # The ways to make that batch which the settings allow.
    splits: list[BatchSplit]
    order_version: int
    algorithm: Algorithm
    # What run.yaml and the checkpoints say of the run.
    settings: Settings
    cases: list[Case]
    metrics: ChosenMetrics

    @property
    def method(self) -> Method:
        return self.algorithm.method

    @property
    def step(self) -> int:
        return self.resumed.step if self.resumed else 0


@dataclass(frozen=True)
class Data:
    mixture: Mixture
    held_out: list[Visit]
    # The mixture with the held-out samples still in it.
    whole: Mixture
    fingerprint: str
    duration: Duration


def resolve_settings(given: Settings, world: World) -> tuple[TrainConfig, BaseModel]:
    """Find the base model, complete the settings, and check them against these ranks and their folders."""
    source_name(group_from(DataSource, given))
    base = world.node_by_node(lambda: find_base_model(group_from(ModelSource, given)))
    config = complete_settings(given, base)
    with world.channel.together():
        if config.sharding_strategy != "auto":
            world.dims(config.sharding_strategy, config.shard_group_size)
        OPTIMIZERS[config.optimizer].check_settings(config)
        if world.is_main:
            check_paths(config)
            trackers.check_installed(config)
    return config, base


def complete_settings(given: Settings, base: BaseModel) -> TrainConfig:
    """Fill in the defaults of the base model's family, and warn of doubtful settings. This needs no other rank."""
    config = resolve_config(given, family_of(base), base)
    if (distilled := family_of(base).distillation(base)) and not config.flat().get("is_turbo"):
        log.warning(
            f"{base.root} seems to be distilled to {distilled.steps} steps, which training gradually undoes. "
            f"Train on {distilled.teacher} instead, and try the result on this model."
        )
    # What sources inherit is judged with them.
    own = [name for name in given if not (config.datasets and OPTIONS[name].facts.per_source and name != "repeats")]
    for note in idle_notes(config, own):
        log.warning(note)
    return config


def configure_device(config: TrainConfig, world: World) -> None:
    dtype, cores = devices.DTYPES[config.mixed_precision], world.core_share()
    devices.configure(world.device, dtype=dtype, deterministic=config.deterministic, allow_tf32=config.allow_tf32)
    after_each_compilation(note_progress)  # All blocks compile within the first pass, which can take long.
    if config.fp8_training:
        devices.require_float8(world.device)
    if config.compile:
        # Not in /tmp, which a requeue leaves behind. Nodes that wrote the same file over NFS would break each other.
        keep_compiled_code_in(claim(COMPILED.root / f"node-{world.rank // world.ranks_on_node}", COMPILED.description))
    if devices.is_host(world.device):
        if config.attention_backend in ("flash3", "cudnn"):
            log.warning(f"--attention_backend {config.attention_backend} has no effect without a GPU")
    else:
        if config.attention_backend == "flash3":
            with world.channel.together():
                devices.activate_flash3(world.device)
        if cores < 2:
            log.warning("a rank has fewer than two cores, so its GPU will wait for it. Ask for more: --cpus-per-task.")
        if config.cpu_offload or config.offload_ema:
            torch.set_num_threads(max(1, int(cores)))  # torchrun leaves each rank one thread.


def find_start(runtime: Runtime, base: BaseModel) -> tuple[Runtime, Start]:
    """Find the resume point and what follows from it. A resumed run reads and orders its samples as it began to."""
    config, world = runtime.config, runtime.world
    seed, contexts = config.seed, allowed_contexts(config, base, world.size)
    resumed = resume.find_resume_point(config, world)
    world.channel.on_main(lambda: check_nothing_is_lost(config, base, resumed))
    if checkpoint := resumed.checkpoint if resumed else None:
        resume.check_can_continue(config, checkpoint)
        splits = resume.continued_splits(config, checkpoint, world.size, contexts)
        base = resume.continued_base(base, config, checkpoint, world)
        seed = checkpoint.manifest.run_config["seed"] if seed is None else seed
    else:
        splits = batch_splits(config, world.size, contexts)
    if seed is None:
        seed = world.channel.on_main(lambda: secrets.randbelow(2**31))
    order_version = _kept_version(checkpoint, "order_version", ORDER_VERSION)
    config = replace(config, reading_version=_kept_version(checkpoint, "reading_version", READING_VERSION))
    settings = _settings_to_record(config, base, seed, splits[0])
    algorithm = world.node_by_node(partial(make_algorithm, config, base, seed))
    algorithm.method.resumed = checkpoint
    for model in {location.name_or_path for location in base.components.values()}:
        pin(Path(model), Path(config.output_dir))
    with world.channel.together():
        cases = validation_cases(config, algorithm.method.fields)
    metrics, batch = checked_metrics(config, algorithm, cases, world), splits[0].global_batch(world.size)
    start = Start(resumed, seed, batch, splits, order_version, algorithm, settings, cases, metrics)
    return replace(runtime, config=config), start


def checked_metrics(config: TrainConfig, algorithm: Algorithm, cases: list[Case], world: World) -> ChosenMetrics:
    """Return the chosen metrics, once they are known to have all that they need. Every rank must call this."""

    def make() -> ChosenMetrics:
        (metrics := ChosenMetrics(config, algorithm)).check(cases)
        return metrics

    return world.node_by_node(make)


def _kept_version(checkpoint: Checkpoint | None, name: str, newest: int) -> int:
    if checkpoint is None:
        return newest
    if (version := checkpoint.manifest.progress.get(name, 1)) > newest:
        raise ShardtrainError(f"{checkpoint.path} has an order of samples from a newer shardtrain: upgrade")
    return version


def _settings_to_record(config: TrainConfig, base: BaseModel, seed: int, split: BatchSplit) -> Settings:
    settings = recorded_settings(
        config,
        foreign_settings(family_of(base), config.method, config.algorithm, config.optimizer, config.validation_metrics),
    )
    settings["seed"] = seed
    parts: list[type] = [
        family_of(base),
        METHODS[config.method],
        ALGORITHMS[config.algorithm],
        OPTIMIZERS[config.optimizer],
    ]
    parts += [TRANSFORMS[name] for each in (settings, *config.datasets) if (name := each.get("conditioning_transform"))]
    parts += [REWARDS[entry.partition(":")[0]] for entry in settings.get("reward", ())]
    parts += metric_kinds(config.validation_metrics)
    settings["plugin"] = list(dict.fromkeys([*config.plugin, *installed_plugins_of(parts)]))
    if not config.global_batch_size:
        settings["gradient_accumulation_steps"] = split.accumulation
        if split.context > 1:
            settings["context_parallel_size"] = split.context
    if base.root and not base.root.is_local:
        settings["revision"] = base.root.revision  # The commit, for a resume after the branch has moved.
    if len(to_yaml(settings).encode()) > MAX_CONFIG_BYTES:
        raise ShardtrainError(f"the settings are larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB for run.yaml")
    return settings


def load_data(runtime: Runtime, start: Start) -> Data:
    config, pool, method = runtime.config, runtime.pool, start.method
    loaded = load_mixture(config, method, method.fields_for, start.seed, pool)
    with pool.together():
        mixture, held_out = hold_out(loaded, config.validation_samples, start.seed, start.order_version)
    log.info(f"Data: {mixture.summary()}" + (f", and {len(held_out):,} held out" if held_out else ""))
    for source in mixture.one_of_each_entry():
        if source.dataset.skipped:
            log.warning("skipping bad samples:\n  " + first_few(source.dataset.skipped, 5, "\n  "))
    small = sum(count for count in mixture.buckets.values() if count < start.global_batch)
    if len(mixture) > 2 * start.global_batch and len(mixture.buckets) > 1 and small > len(mixture) / 2:
        log.warning(
            f"{small:,} samples are in buckets smaller than the batch of {start.global_batch}, so updates repeat "
            "them. A short --bucket_list would make the buckets fewer."
        )
    warn_of_long_captions(config, method, loaded, pool)
    fingerprint = pool.on_main(lambda: mixture.fingerprint(start.order_version))
    duration = Duration.of(config, len(mixture) * config.repeats, start.global_batch)
    # A finished run's result is gathered again from its checkpoint, but only from one of ours.
    if (resumed := start.resumed) and resumed.step + (resumed.checkpoint is None) > duration.total_steps:
        raise ShardtrainError(
            f"{resumed.path} leaves nothing to do in {duration.total_steps} steps: raise --max_train_steps"
        )
    if config.lr_scheduler != "constant" and config.lr_warmup_steps >= duration.total_steps:
        log.warning(
            f"--lr_warmup_steps {config.lr_warmup_steps} is no less than the run's {duration.total_steps} updates, "
            "so the learning rate never reaches --learning_rate"
        )
    return Data(mixture, held_out, loaded, fingerprint, duration)


def make_skeletons(runtime: Runtime, algorithm: Algorithm) -> tuple[Blueprints, list[Export]]:
    config, world, method = runtime.config, runtime.world, algorithm.method
    blueprints = world.node_by_node(algorithm.make_blueprints)
    exports = method.exports(blueprints)
    if config.wrap_classes:
        shardable = [each.model for name, each in blueprints.items() if name not in method.family.unsharded_models]
        require_classes(config.wrap_classes, shardable)
    if method.leaves_pipeline:
        # Better to find a file missing now than after the last update.
        world.channel.on_main(lambda: files_to_copy(method.pipeline_recipe(exports)))
    return blueprints, exports
