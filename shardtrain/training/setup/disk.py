"""Finding out before training that its checkpoints will not fit."""

import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import DTYPES
from shardtrain.export.pipeline import files_to_copy
from shardtrain.methods.roles import MODEL
from shardtrain.planning.job import Job
from shardtrain.sharding.data_parallel import trained_parameters
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import format_bytes, log


class DiskUse(NamedTuple):
    checkpoint_bytes: int
    # The most that are on disk at once.
    checkpoints: int
    result_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.checkpoint_bytes * self.checkpoints + self.result_bytes


def disk_use(job: Job, config: TrainConfig, steps: int, timed_saves: int = 0) -> DiskUse:
    every = 4 * sum(parameter.numel() for parameter in trained_parameters(job.models).values())
    weights = 4 * sum(parameter.numel() for parameter in job.optimized[MODEL].values())
    shapes = {name: parameter.shape for role in job.optimized.values() for name, parameter in role.items()}
    state = sum(job.optimizer.state_bytes(config, name, shape).stored for name, shape in shapes.items())
    gathered = weights * (1 + config.use_ema) if config.checkpoint_format == "diffusers" else 0
    one = every + state + weights * config.use_ema + gathered
    count = _most_checkpoints(config, steps, timed_saves)
    saved = weights * DTYPES[config.save_weight_dtype.replace("fp32", "no")].itemsize // 4
    return DiskUse(one, count, saved + (_copied_bytes(job) if job.method.leaves_pipeline else 0))


def _most_checkpoints(config: TrainConfig, steps: int, timed_saves: int) -> int:
    every, rare = config.checkpointing_steps, config.milestone_steps or steps + 1
    milestones, ends_on_its_own = steps // rare, bool(steps % every and steps % rare)
    rotating = steps // every - steps // math.lcm(every, rare) + ends_on_its_own + timed_saves
    if limit := config.checkpoints_total_limit:
        # The oldest goes only once the newest is whole, and milestones never do.
        rotating = min(rotating, limit + 1)
    return min(steps, rotating + milestones)


def _copied_bytes(job: Job) -> int:
    """Size the frozen components, which a whole pipeline has copies of. A plan has only their configs."""
    method = job.method
    recipe = method.pipeline_recipe(method.exports(job.blueprints))
    if method.family.base.with_weights:
        return sum(path.stat().st_size for path in files_to_copy(recipe).values())
    frozen = [method.family.blueprint(name).model for name in recipe.copies if name in job.models]
    return sum(
        _stored_dtype(model).itemsize * parameter.numel() for model in frozen for parameter in model.parameters()
    )


def _stored_dtype(model: Any) -> torch.dtype:
    return getattr(model.config, "dtype", None) or torch.float32


def check_disk_space(job: Job, config: TrainConfig, steps_left: int) -> None:
    """Refuse if one checkpoint and the result cannot be written, and warn if all that the run will keep cannot."""
    if not steps_left:
        return
    use, free = disk_use(job, config, steps_left), shutil.disk_usage(Path(config.output_dir)).free
    one, count, needed = use.checkpoint_bytes, use.checkpoints, use.total_bytes
    if free < one + use.result_bytes:
        raise ShardtrainError(
            f"a checkpoint takes {format_bytes(one)} and the result {format_bytes(use.result_bytes)}, and "
            f"{config.output_dir} has {format_bytes(free)} free"
        )
    if free < needed:
        log.warning(
            f"{count} checkpoints and the result take {format_bytes(needed)}, and {config.output_dir} has "
            f"{format_bytes(free)} free. See --checkpoints_total_limit."
        )
