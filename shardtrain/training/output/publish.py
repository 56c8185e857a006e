"""The last thing that a run does is to describe its result, and to upload it if asked."""

import shlex
from pathlib import Path
from textwrap import indent

from shardtrain.checkpoint.best import BEST
from shardtrain.checkpoint.folder import best_of, checkpoint_path
from shardtrain.config.schema import TrainConfig
from shardtrain.training.output.hub_upload import upload
from shardtrain.training.output.model_card import write_model_card
from shardtrain.training.output.usage import usage
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log


def publish(config: TrainConfig, plan: RunPlan, files: list[Path], sheet: Path | None) -> None:
    """Write the model card, and upload it with the result's `files`. `sheet` shows the last validation."""
    method, seed, cases = plan.job.method, plan.start.seed, plan.start.cases
    progress, repository = plan.progress, plan.repository
    facts: dict[str, object] = {"updates": progress.step, "global_batch": progress.global_batch, "seed": seed}
    if config.algorithm != TrainConfig.algorithm:
        facts["algorithm"] = config.algorithm
    if progress.skipped_steps:
        facts["skipped_updates"] = progress.skipped_steps
    if progress.replaced_samples:
        facts["replaced_samples"] = progress.replaced_samples
    if progress.history:
        # Only the names, since a card is published and the values may be local paths.
        facts["changed_after_update"] = {entry["step"]: list(entry["settings"]) for entry in progress.history}
    try:
        described = write_model_card(config, method, facts, cases, sheet, repository)
    except OSError as error:
        raise ShardtrainError(
            f"the result is in {config.output_dir}, but its model card could not be written: {error}. "
            "Run again with --resume_from_checkpoint latest to retry."
        ) from error
    if repository:
        upload(config, repository, files + described)
        log.info(f"Uploaded to {repository}.")
    run = str(Path(config.output_dir))
    if progress.skipped_steps:
        log.warning(f"{progress.skipped_steps:,} of the {progress.step:,} updates were skipped, as not finite")
    if progress.replaced_samples:
        log.warning(
            f"{progress.replaced_samples:,} samples were bad, and replaced. `shardtrain check-data` lists them."
        )
    log.info(
        f"Finished. The result is in {run}, and loads with:\n\n{indent(usage(config, method, cases, run), '    ')}\n"
    )
    if (best := best_of(Path(run))) and best.path != checkpoint_path(Path(run), progress.step):
        command = shlex.join(["shardtrain", "gather", str(Path(run, BEST))])
        log.info(f"By {best.metric}, {best.path.name} is better than this result. `{command}` makes a model of it.")
