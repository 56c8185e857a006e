"""All that can be decided and checked before a model loads."""

from dataclasses import dataclass, replace

from shardtrain.checkpoint.manifest import Export
from shardtrain.checkpoint.pipeline import files_to_copy
from shardtrain.checkpoint.restore import Stored
from shardtrain.config import batch_size
from shardtrain.config.checks import idle_settings
from shardtrain.config.parsing import Settings, recorded_settings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import Dataset, load_dataset
from shardtrain.data.stream import Visit
from shardtrain.data.workers import Workers
from shardtrain.families.base_model import BaseModel
from shardtrain.methods.method import Blueprints, Method
from shardtrain.methods.recipe import foreign_settings, make_blueprints, make_method, new_seed
from shardtrain.runtime.errors import ShardtrainError, first_few
from shardtrain.runtime.log import log
from shardtrain.runtime.world import World
from shardtrain.sharding.policies import require_classes
from shardtrain.sharding.wrap import shard_count
from shardtrain.training import eight_bit, hub_upload, output, resume, trackers
from shardtrain.training.disk import check_disk_space
from shardtrain.training.held_out import hold_out
from shardtrain.training.progress import Duration, Progress
from shardtrain.training.validation import Case, validation_cases


@dataclass
class Startup:
    method: Method
    # The config as it is recorded: without secrets, and without other families' and methods' settings.
    settings: Settings
    blueprints: Blueprints
    exports: list[Export]
    dataset: Dataset
    held_out: list[Visit]
    cases: list[Case]
    resumed: resume.ResumePoint | None
    stored: Stored | None
    progress: Progress
    duration: Duration
    # Where the result will be uploaded.
    repository: str | None

    @property
    def end(self) -> int:
        """The position in the sample stream after the last update."""
        return self.duration.total_steps * self.progress.global_batch


def start_up(config: TrainConfig, given: Settings, base: BaseModel, workers: Workers) -> Startup:
    """A collective. `given` is what the user set of `config`. The cheap checks come first."""
    world = workers.world
    _check_settings(config, world)
    resumed = resume.find_resume_point(config, world)
    world.channel.on_main(lambda: output.check_nothing_is_lost(config, resumed))
    if resumed and resumed.checkpoint:
        resume.check_ema_is_kept(config, resumed.checkpoint, given)
        config = resume.continued_config(config, resumed.checkpoint, world.size)
        base = resume.continued_base(base, config, resumed.checkpoint, world)
    elif config.seed is None:
        config = replace(config, seed=world.channel.on_main(new_seed))

    global_batch = batch_size.global_batch(config, world.size)
    with world.channel.together():
        method = make_method(config, base)
        cases = validation_cases(method)
    dataset, held_out = hold_out(load_dataset(config, method.needs(), workers), config)
    log.info(f"Data: {dataset.summary()}" + (f", and {len(held_out):,} held out" if held_out else ""))
    if dataset.skipped:
        log.warning("skipping bad samples:\n  " + first_few(dataset.skipped, 5, "\n  "))
    duration = Duration.of(config, len(dataset) * method.needs().repeats, global_batch)
    progress = Progress(global_batch, dataset.fingerprint())
    if len(set(world.channel.gather(progress.data_fingerprint))) > 1:
        raise ShardtrainError("the training data is not the same on all nodes")
    # A finished run's result is gathered again from its checkpoint, but only from one of ours.
    if resumed and resumed.step + (resumed.checkpoint is None) > duration.total_steps:
        raise ShardtrainError(
            f"{resumed.path} leaves nothing to do in {duration.total_steps} steps: raise --max_train_steps"
        )

    blueprints, exports = _checked_models(method, world)
    settings = recorded_settings(config, foreign_settings(type(method.family), type(method)))
    if base.root and not base.root.is_local:
        settings["revision"] = base.root.revision  # The commit, for a resume after the branch has moved.
    stored = None
    if resumed:
        with world.channel.together():
            stored, progress = resume.continue_from(resumed, progress, settings, blueprints, exports)
    trained = sum(
        p.numel() for blueprint in blueprints.values() for p in blueprint.model.parameters() if p.requires_grad
    )
    world.channel.on_main(lambda: check_disk_space(config, trained, duration.total_steps - progress.step))
    progress.use_loss_scaling(config.mixed_precision == "fp16")
    repository = world.channel.on_main(lambda: hub_upload.create_repository(config)) if config.push_to_hub else None
    return Startup(
        method, settings, blueprints, exports, dataset, held_out, cases, resumed, stored, progress, duration, repository
    )


def _check_settings(config: TrainConfig, world: World) -> None:
    for note in idle_settings(config):
        log.warning(note)
    with world.channel.together():
        if config.sharding_strategy != "auto":
            shard_count(world, config.sharding_strategy, config.shard_group_size)
        if config.use_8bit_adam:
            eight_bit.check_installed()
        if world.is_main:
            trackers.check_installed(config)


def _checked_models(method: Method, world: World) -> tuple[Blueprints, list[Export]]:
    blueprints = world.node_by_node(lambda: make_blueprints(method))
    exports = method.exports(blueprints)
    if classes := method.config.wrap_classes:
        require_classes(classes, [blueprint.model for name, blueprint in blueprints.items() if name != "vae"])
    if method.leaves_pipeline:
        # Better to find a file missing now than after the last update.
        world.channel.on_main(lambda: files_to_copy(method.pipeline_recipe(exports)))
    return blueprints, exports
