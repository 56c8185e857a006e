"""The stages of a training run, in order. Each is resolved once, and no later one changes it."""

from contextlib import closing
from pathlib import Path

from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.faults.stop import Stopped, StopRequest
from shardtrain.distributed.host import frozen_heap
from shardtrain.distributed.world import join
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.training.loop import Trainer
from shardtrain.training.output import folder
from shardtrain.training.output.publish import publish
from shardtrain.training.output.records import write_run_config
from shardtrain.training.reporting.job_record import FAILED, FINISHED, STOPPED, JobRecorder
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup import startup
from shardtrain.training.setup.build import loading
from shardtrain.training.setup.preflight import check_same_job
from shardtrain.training.setup.run_plan import RunPlan, plan_run
from shardtrain.utils.log import log, show_messages


def train(given: Settings) -> Path | None:
    """Train, and return the output folder unless the run was stopped. Every rank must call this."""
    world = join(given.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    check_same_job(given, world)
    config, base = startup.resolve_settings(given, world)
    startup.configure_device(config, world)
    with StopRequest(world.channel, config.stop_path) as stop, folder.claimed(Path(config.output_dir), world):
        recorder, outcome = JobRecorder(Path(config.output_dir)), FAILED
        try:
            _run(Runtime(config, world, stop), base, recorder)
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
def _run(runtime: Runtime, base: BaseModel, recorder: JobRecorder) -> None:
    runtime, start = startup.find_start(runtime, base)
    config, on_main = runtime.config, runtime.world.channel.on_main
    data = startup.load_data(runtime, start)
    plan = plan_run(runtime, start, data)
    with loading(runtime, plan) as loaded:
        on_main(lambda: _begin(runtime, plan))
        with closing(Reporter(runtime, plan, recorder)) as reporter:
            trainer = Trainer(runtime, plan, loaded, reporter)
            trainer.run()
            last = trainer.checkpoints.finish()
            files = on_main(lambda: folder.write_result(config, start.method, last))
            sheet = trainer.validator.run_on_result(loaded.state)
    on_main(lambda: publish(config, plan, files, sheet))


def _begin(runtime: Runtime, plan: RunPlan) -> None:
    """Make the folder this run's. Until now, nothing of an earlier run has been touched."""
    start, world = plan.start, runtime.world
    log.info(
        f"Training {start.method.family.name} {start.method.name} for {plan.total_steps:,} updates of "
        f"{start.global_batch} samples, on {world.size} x {world.device.type}, with seed {start.seed}."
    )
    folder.clear_the_way(runtime.config, start.resumed)
    write_run_config(Path(runtime.config.output_dir), start.settings, plan.progress.history)
