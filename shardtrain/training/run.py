"""A training run goes through these stages in order. Each is resolved once, and no later one changes it."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Collator, updates
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.distributed.faults.stop import Stopped, StopRequest
from shardtrain.distributed.host import frozen_heap
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.world import World, join
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.planning.job import Job
from shardtrain.training.checkpointing.resume import continue_from
from shardtrain.training.checkpointing.schedule import Checkpoints, manifest_template
from shardtrain.training.evaluation.cases import validation_cases
from shardtrain.training.evaluation.validation import Validator
from shardtrain.training.loop import run_loop
from shardtrain.training.models import ModelSet
from shardtrain.training.output import folder, hub_upload
from shardtrain.training.output.publish import publish
from shardtrain.training.output.records import write_run_config
from shardtrain.training.progress import Progress
from shardtrain.training.reporting.job_record import FAILED, FINISHED, STOPPED, JobRecorder
from shardtrain.training.reporting.reporter import Reporter, watch_ranks
from shardtrain.training.setup import startup
from shardtrain.training.setup.base_content import begin_fingerprints
from shardtrain.training.setup.build import build_state
from shardtrain.training.setup.class_images import class_images
from shardtrain.training.setup.disk import check_disk_space
from shardtrain.training.setup.layout import Planner, out_of_memory_advice
from shardtrain.training.setup.precompute import encode_ahead
from shardtrain.training.setup.precompute_plan import plan_encodings
from shardtrain.training.setup.preflight import check_same_job
from shardtrain.training.setup.settings import make_method
from shardtrain.utils.log import log, show_messages


def train(given: Settings) -> Path | None:
    """Train, and return the output folder unless the run was stopped. Every rank must call this."""
    world = join(given.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    check_same_job(given, world)

    # 1. The settings.
    config, base = startup.resolve_settings(given, world)
    startup.configure_device(config, world)
    with StopRequest(world.channel, config.stop_path) as stop, folder.claimed(Path(config.output_dir), world):
        recorder, outcome = JobRecorder(Path(config.output_dir)), FAILED
        try:
            _run(config, given, base, recorder, world, stop)
            outcome = FINISHED
        except Stopped:
            outcome = STOPPED
            # Gone, so that the next start is not stopped too. A batch script takes this as the acknowledgement.
            world.channel.on_main(lambda: config.stop_path.unlink(missing_ok=True))
            log.info("Stopped on request, with nothing lost. Repeat the command with --resume_from_checkpoint latest.")
            return None
        finally:
            recorder.end(outcome)
    world.channel.any(False)  # No rank leaves before the folder is free.
    return Path(config.output_dir)


@frozen_heap()
def _run(
    config: TrainConfig, given: Settings, base: BaseModel, recorder: JobRecorder, world: World, stop: StopRequest
) -> None:
    on_main, pool = world.channel.on_main, RankPool(world, stop)

    # 2. The resume point, and with it the seed and the global batch.
    start = startup.find_start(config, given, base, world)
    config = replace(config, reading_version=start.reading_version)
    settings = startup.settings_to_record(config, start)
    method = world.node_by_node(lambda: make_method(config, start.base, start.seed))
    method.resumed = start.resumed.checkpoint if start.resumed else None
    with world.channel.together():
        cases = validation_cases(config, method.fields)

    # 3. The data, and the models' skeletons. This is the last of what can be checked without loading a model.
    data = startup.load_data(config, given, method, start, pool)
    total_steps = data.duration.total_steps
    blueprints, exports = startup.make_skeletons(config, method, world)
    job = Job(method, blueprints, OPTIMIZERS[config.optimizer], start.splits, data.mixture.largest_bucket())
    base_hashes = begin_fingerprints(method.family, pool)
    planner = Planner(job, config, start.resumed, settings, pool, world)
    planner.check_model([*data.mixture.buckets], cases)
    fresh = Progress(start.global_batch, data.fingerprint, base_hashes(), start.order_version, start.reading_version)
    with world.channel.together():
        stored, progress = continue_from(start.resumed, fresh, settings, total_steps, blueprints, exports)
    progress.use_loss_scaling(config.mixed_precision == "fp16")
    on_main(lambda: check_disk_space(job, config, total_steps - start.step))
    repository = on_main(lambda: hub_upload.create_repository(config)) if config.push_to_hub else None
    class_items = class_images(job, config, start.seed, planner.traces, pool, world, stop)
    stream = SampleStream(data.mixture, class_items, start.seed, start.global_batch, start.order_version)
    positions = range(progress.position, total_steps * start.global_batch)

    # 4. What is precomputed.
    everything = SampleStream(data.whole, class_items, start.seed, start.global_batch, start.order_version)
    plans = plan_encodings(job, config, everything, positions.stop, planner.traces, pool, world)
    filled = frozenset(name for name, plan in plans.items() if not plan.missing)
    job = replace(job, precomputed_encoders=frozenset(plans), filled_encoders=filled)

    # 5. The layout.
    layout, ideal_seconds, layout_record = planner.decide(job)
    del planner  # It holds the skeletons, which are about to get weights.
    dims = world.dims(layout.strategy, layout.shard_group_size, layout.context)

    # 6. The models and their state.
    varying_shapes = len(data.mixture.buckets) > 1 or method.family.padding_mask is not None
    models = ModelSet(method.family, blueprints, config, layout, world, stop, varying_shapes=varying_shapes)
    with out_of_memory_advice(config, layout, job.splits, lambda: models.is_sampling, world):
        stores, cases = encode_ahead(plans, cases, job, models, config.image_interpolation_mode, pool, world, stop)
        state = build_state(job, config, models, exports, progress, total_steps, dims, world)
        with world.channel.together():
            state.restore(stored)
            models.settle_frozen_weights()
        del stored, plans  # They hold mapped files.
        stop.raise_if_agreed()

        # 7. Training.
        log.info(
            f"Training {method.family.name} {method.name} for {total_steps:,} updates of {start.global_batch} "
            f"samples, on {world.size} x {world.device.type}, with seed {start.seed}."
        )
        template = manifest_template(config, method, exports, layout_record, settings)
        on_main(lambda: folder.clear_the_way(config, start.resumed))
        on_main(lambda: write_run_config(Path(config.output_dir), settings, progress.history))
        checkpoints = Checkpoints(config, template, total_steps, start.resumed, world)
        resumed, slow_ranks = start.resumed.path if start.resumed else None, watch_ranks(world, layout.context)
        with world.channel.together():
            reporter = Reporter(
                config, settings, progress, total_steps, ideal_seconds, resumed, recorder, slow_ranks, world
            )
        with closing(reporter):
            collate = Collator(method.fields, config.image_interpolation_mode, stores)
            validator = Validator(
                config, method, cases, data.held_out, collate, data.duration, start.seed, reporter, world, stop
            )
            batches = updates(
                stream, collate, positions, layout.micro_batch, dims, world, config.dataloader_num_workers
            )
            with closing(batches):
                run_loop(state, batches, method, config.max_grad_norm, checkpoints, validator, reporter, stop, world)

            # 8. The result.
            last = checkpoints.finish()
            files = on_main(lambda: folder.write_result(config, method, last))
            sheet = validator.run_on_result(state)
    on_main(lambda: publish(config, method, progress, start.seed, files, cases, sheet, repository))
