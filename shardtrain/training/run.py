"""A training run, from the user's settings to the files that it leaves."""

from contextlib import closing
from pathlib import Path
from textwrap import indent

from shardtrain.checkpoint.manifest import Manifest
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import updates
from shardtrain.data.sources import source_name
from shardtrain.data.workers import Workers
from shardtrain.methods.recipe import complete_config, config_for, find_base_model
from shardtrain.runtime import device as devices
from shardtrain.runtime.log import log, show_messages
from shardtrain.runtime.stop import Stopped, StopRequest
from shardtrain.runtime.world import join
from shardtrain.training import hub_upload, output
from shardtrain.training.assembly import Assembly, assemble, devices_of, out_of_memory_advice
from shardtrain.training.checkpoints import Checkpoints
from shardtrain.training.loop import run_loop
from shardtrain.training.model_card import usage, write_model_card
from shardtrain.training.preflight import check_same_job
from shardtrain.training.reporting import Reporter
from shardtrain.training.startup import Startup, start_up
from shardtrain.training.validation import Validator


def train(settings: Settings) -> None:
    """Every rank calls this."""
    world = join(settings.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    check_same_job(settings, world)
    source_name(complete_config(settings, None))
    base = world.node_by_node(lambda: find_base_model(settings))
    config = config_for(settings, base)
    dtype = devices.DTYPES[config.mixed_precision]
    devices.configure(world.device, dtype=dtype, deterministic=config.deterministic, allow_tf32=config.allow_tf32)

    with StopRequest(world.channel, config.stop_path) as stop, output.claimed(Path(config.output_dir), world):
        workers = Workers(world, stop)
        try:
            startup = start_up(config, settings, base, workers)
            assembly = assemble(startup, workers)
            with out_of_memory_advice(assembly.state.models, world):
                _train(startup, assembly, workers)
        except Stopped:
            # Gone, so that the next start is not stopped too. A batch script takes this as the acknowledgement.
            world.channel.on_main(lambda: config.stop_path.unlink(missing_ok=True))
            log.info("Stopped on request, with nothing lost. Repeat the command with --resume_from_checkpoint latest.")


def _train(startup: Startup, assembly: Assembly, workers: Workers) -> None:
    method, progress, duration, state = startup.method, startup.progress, startup.duration, assembly.state
    config, world, run = method.config, workers.world, Path(method.config.output_dir)
    log.info(
        f"Training {method.family.name} {method.name} for {duration.total_steps:,} updates of {progress.global_batch} "
        f"samples, on {world.size} x {world.device.type}, with seed {config.seed}."
    )
    template = Manifest(
        step=0,
        exports=startup.exports,
        pipeline=method.pipeline_recipe(startup.exports),
        total_limit=config.checkpoints_total_limit,
        layout=devices_of(world) | state.models.layout.to_manifest(),
        run_config=startup.settings,
    )
    checkpoints = Checkpoints(
        config, template, duration, world, startup.resumed.path if startup.resumed else None, progress.step
    )
    checkpoints.replaced = world.channel.on_main(lambda: output.clear_the_way(run, startup.settings, startup.resumed))
    with world.channel.together():
        reporter = Reporter(config, startup.settings, progress, duration.total_steps, assembly.ideal_seconds, world)
    with closing(reporter):
        validator = Validator(method, startup.cases, startup.held_out, duration, workers, reporter.log_image)
        size = state.models.layout.micro_batch
        with closing(
            updates(assembly.stream, assembly.precomputed, world, size, progress.position, startup.end)
        ) as batches:
            run_loop(state, batches, checkpoints, validator, reporter, workers.stop, world)
        checkpoints.saver.release()
        last = checkpoints.latest
        assert last is not None, "the last update is always saved"
        files = world.channel.on_main(lambda: output.write_result(method, last))
        sheet = validator.run_on_result(state)

    def publish() -> None:
        described = write_model_card(method, duration.total_steps, progress.global_batch, sheet, startup.repository)
        if startup.repository:
            hub_upload.upload(config, startup.repository, files + described)
            log.info(f"Uploaded to {startup.repository}.")

    world.channel.on_main(publish)
    log.info(f"Finished. The result is in {run}, and loads with:\n\n{indent(usage(method, str(run)), '    ')}\n")
