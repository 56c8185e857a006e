"""A training run, from the user's settings to the files that it leaves."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from shardtrain.checkpoint.manifest import Manifest
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Precomputed, updates
from shardtrain.data.sources import source_name
from shardtrain.data.stream import SampleStream
from shardtrain.data.workers import Workers
from shardtrain.methods.recipe import complete_config, family_of, find_base_model
from shardtrain.planning.auto import choose_layout
from shardtrain.runtime import device as devices
from shardtrain.runtime.log import log, show_messages
from shardtrain.runtime.stop import Stopped, StopRequest
from shardtrain.runtime.world import join
from shardtrain.training import output
from shardtrain.training.checkpoints import Checkpoints
from shardtrain.training.class_images import class_images
from shardtrain.training.ema import Ema
from shardtrain.training.loop import run_loop
from shardtrain.training.models import ModelSet
from shardtrain.training.optimizer import Optimizer
from shardtrain.training.precompute import precompute
from shardtrain.training.preflight import check_same_job
from shardtrain.training.reporting import Reporter
from shardtrain.training.startup import Startup, start_up
from shardtrain.training.state import TrainState
from shardtrain.training.validation import Validator


def train(settings: Settings) -> None:
    """Every rank calls this."""
    world = join(settings.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    check_same_job(settings, world)
    source_name(complete_config(settings, None))
    base = world.node_by_node(lambda: find_base_model(settings))
    config = complete_config(settings, family_of(base, settings.get("method", TrainConfig.method)))
    dtype = devices.DTYPES[config.mixed_precision]
    devices.configure(world.device, dtype=dtype, deterministic=config.deterministic, allow_tf32=config.allow_tf32)

    run = Path(config.output_dir)
    stop_file = Path(config.stop_file or run / "STOP")
    with StopRequest(world.channel, stop_file) as stop, output.claimed(run, world):
        workers = Workers(world, stop)
        try:
            _train(start_up(config, base, workers), workers)
        except Stopped:
            # Gone, so that the next start is not stopped too. A batch script takes this as the acknowledgement.
            world.channel.on_main(lambda: stop_file.unlink(missing_ok=True))
            log.info("Stopped on request, with nothing lost. Continue with --resume_from_checkpoint latest.")


def _train(startup: Startup, workers: Workers) -> None:
    method, progress, duration, resumed = startup.method, startup.progress, startup.duration, startup.resumed
    config, world, stop, run = method.config, workers.world, workers.stop, Path(method.config.output_dir)
    end = progress.position + (duration.total_steps - progress.step) * progress.global_batch

    layout = choose_layout(config)
    models = ModelSet(method.family, startup.blueprints, layout, world, stop)
    stream = SampleStream(startup.dataset, class_images(models, workers), config, progress.global_batch)
    precomputed = precompute(models, stream, end, workers)
    models.load(name for name in models.names if not _replaced(name, precomputed))
    state = TrainState(
        models,
        startup.exports,
        Optimizer(models.parameters(), method, progress.global_batch, duration.total_steps),
        progress,
        Ema(models.parameters(), config) if config.use_ema else None,
    )
    if resumed:
        with world.channel.together():
            state.restore(resumed)
    stop.raise_if_agreed()

    log.info(
        f"Training {method.family.name} {method.name} for {duration.total_steps:,} updates of {progress.global_batch} "
        f"samples, on {world.size} x {world.device.type}, with seed {config.seed}."
    )
    template = Manifest(
        step=0,
        exports=startup.exports,
        pipeline=method.pipeline_recipe(startup.exports),
        total_limit=config.checkpoints_total_limit,
        layout={"ranks": world.size, "device": world.device.type, **asdict(layout)},
        run_config=startup.settings,
    )
    checkpoints = Checkpoints(config, template, duration, world, resumed.path if resumed else None, progress.step)
    world.channel.on_main(lambda: output.prepare(run, startup.settings, resumed))
    with world.channel.together():
        reporter = Reporter(config, startup.settings, progress.step, duration.total_steps, active=world.is_main)
    with closing(reporter):
        validator = Validator(method, startup.cases, duration, world, stop, reporter.log_image)
        with closing(updates(stream, precomputed, world, progress.position, end)) as batches:
            run_loop(state, batches, checkpoints, validator, reporter, stop, world)
        last = checkpoints.latest
        assert last is not None, "the last update is always saved"
        world.channel.on_main(lambda: output.write_result(method, last))
        validator.run_on_result(state)
    usage = method.usage(str(config.pretrained_model_name_or_path), str(run))
    log.info(f"Finished. The result is in {run}, and loads with:\n\n" + "".join(f"    {line}\n" for line in usage))


def _replaced(component: str, precomputed: Precomputed) -> bool:
    if component == "vae":
        return precomputed.images is not None
    return component.startswith("text_encoder") and precomputed.captions is not None
