"""Finding out before training that its checkpoints will not fit."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import DTYPES
from shardtrain.export.pipeline import files_to_copy
from shardtrain.methods.roles import MODEL
from shardtrain.planning.job import Job
from shardtrain.sharding.shards import trains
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


def disk_use(job: Job, config: TrainConfig, steps: int, unscheduled: int = 0) -> DiskUse:
    every = 4 * sum(parameter.numel() for parameter in job.trained.values())
    weights = 4 * sum(parameter.numel() for parameter in job.optimized[MODEL].values())
    shapes = {name: parameter.shape for role in job.optimized.values() for name, parameter in role.items()}
    state = sum(job.optimizer.state_bytes(config, name, shape).stored for name, shape in shapes.items())
    gathered = weights * (1 + config.use_ema) if config.checkpoint_format == "diffusers" else 0
    one = every + state + weights * config.use_ema + gathered
    count = most_checkpoints(config, steps, unscheduled)
    value_bytes = DTYPES[config.save_weight_dtype.replace("fp32", "no")].itemsize
    pipeline = _pipeline_bytes(job, value_bytes) if job.method.leaves_pipeline else 0
    return DiskUse(one, count, weights * value_bytes // 4 + pipeline)


def most_checkpoints(config: TrainConfig, steps: int, unscheduled: int = 0) -> int:
    """Count what is on disk at once. `unscheduled` are the saves that the clock or a score may add."""
    every, rare = config.checkpointing_steps, config.milestone_steps or steps + 1
    milestones, ends_on_its_own = steps // rare, bool(steps % every and steps % rare)
    rotating = steps // every - steps // math.lcm(every, rare) + ends_on_its_own + unscheduled
    if limit := config.checkpoints_total_limit:
        # The oldest goes only once the newest is whole, and the best and the milestones never do.
        rotating = min(rotating, limit + 1 + bool(config.keep_best))
    return min(steps, rotating + milestones)


def _pipeline_bytes(job: Job, value_bytes: int) -> int:
    """Size the base's components in a whole pipeline: copies, or those that a LoRA is merged into."""
    method = job.method
    recipe = method.pipeline_recipe(method.exports(job.blueprints))
    merged = [name for name in recipe.copies if recipe.merged and name in job.models and trains(job.models[name])]
    copies = {name: location for name, location in recipe.copies.items() if name not in merged}
    size = value_bytes * sum(_values(method.family.blueprint(name).model) for name in merged)
    if method.family.base.with_weights:
        return size + sum(path.stat().st_size for path in files_to_copy(replace(recipe, copies=copies)).values())
    # A plan has only their configs.
    frozen = [method.family.blueprint(name).model for name in copies if name in job.models]
    return size + sum(_stored_dtype(model).itemsize * _values(model) for model in frozen)


def _values(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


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
