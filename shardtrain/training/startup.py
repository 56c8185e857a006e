"""All that can be decided and checked before a model loads."""

from dataclasses import dataclass, replace

from shardtrain.checkpoint.manifest import Export
from shardtrain.checkpoint.pipeline import files_to_copy
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.checks import idle_settings
from shardtrain.config.parsing import Settings, recorded_settings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import Dataset, load_dataset
from shardtrain.data.workers import Workers
from shardtrain.families.base_model import BaseModel
from shardtrain.methods.method import Blueprints, Method
from shardtrain.methods.recipe import foreign_settings, make_blueprints, make_method, new_seed
from shardtrain.runtime.errors import ShardtrainError, first_few
from shardtrain.runtime.log import log
from shardtrain.sharding.policies import require_classes
from shardtrain.sharding.wrap import shard_count
from shardtrain.training import output, resume, trackers
from shardtrain.training.models import state_of
from shardtrain.training.progress import Duration, Progress
from shardtrain.training.state import stored_names
from shardtrain.training.validation import Case, validation_cases


@dataclass
class Startup:
    method: Method
    # The config as it is recorded: without secrets, and without other families' and methods' settings.
    settings: Settings
    blueprints: Blueprints
    exports: list[Export]
    dataset: Dataset
    cases: list[Case]
    resumed: Checkpoint | None
    progress: Progress
    duration: Duration


def start_up(config: TrainConfig, base: BaseModel, workers: Workers) -> Startup:
    """A collective. The cheap checks come first."""
    world = workers.world
    for note in idle_settings(config):
        log.warning(note)
    if config.sharding_strategy != "auto":
        shard_count(world, config.sharding_strategy, config.shard_group_size)
    world.channel.on_main(lambda: trackers.check_installed(config))

    resumed = resume.find_checkpoint(config, world)
    world.channel.on_main(lambda: output.check_nothing_is_lost(config, resumed))
    if resumed:
        config = resume.continued_config(config, resumed, world.size)
    elif config.seed is None:
        config = replace(config, seed=world.channel.on_main(new_seed))

    with world.channel.together():
        method = make_method(config, base)
        cases = validation_cases(method)
    dataset = load_dataset(config, method.needs(), workers)
    log.info(f"Data: {dataset.summary()}")
    if dataset.skipped:
        log.warning("skipping bad samples:\n  " + first_few(dataset.skipped, 5, "\n  "))

    blueprints = world.node_by_node(lambda: make_blueprints(method))
    exports = method.exports(blueprints)
    models = {name: blueprint.model for name, blueprint in blueprints.items()}
    if config.wrap_classes:
        require_classes(config.wrap_classes, [model for name, model in models.items() if name != "vae"])
    if method.leaves_pipeline:
        # Better to find a file missing now than after the last update.
        world.channel.on_main(lambda: files_to_copy(method.pipeline_recipe(exports)))

    settings = recorded_settings(config, foreign_settings(type(method.family), type(method)))
    global_batch = config.train_batch_size * config.gradient_accumulation_steps * world.size
    duration = Duration.of(config, len(dataset) * method.needs().repeats, global_batch)
    progress = Progress(global_batch, dataset.fingerprint())
    if len(set(world.channel.gather(progress.data_fingerprint))) > 1:
        raise ShardtrainError("the training data is not the same on all nodes")
    if resumed:
        resume.check_fit(resumed, {name: tuple(t.shape) for name, t in state_of(models, stored_names(exports)).items()})
        if resumed.manifest.step > duration.total_steps:
            raise ShardtrainError(
                f"{resumed.path} is past this run's last step, {duration.total_steps}: raise --max_train_steps"
            )
        resume.report_changes(resumed, settings, progress.data_fingerprint)
        progress = Progress(**{**resumed.manifest.progress, "data_fingerprint": progress.data_fingerprint})
    progress.use_loss_scaling(config.mixed_precision == "fp16")
    return Startup(method, settings, blueprints, exports, dataset, cases, resumed, progress, duration)
