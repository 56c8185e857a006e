"""Finding out before training that its checkpoints will not fit."""

import shutil
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.log import format_bytes, log


def check_disk_space(config: TrainConfig, trained_values: int, steps_left: int) -> None:
    """Refuse if one checkpoint cannot be written, and warn if all that the run will keep cannot."""
    if not steps_left:
        return
    weights, copies = 4 * trained_values, 1 + config.use_ema
    one = weights * (2 + copies * (2 if config.checkpoint_format == "diffusers" else 1))
    count = -(-steps_left // config.checkpointing_steps)
    if config.checkpoints_total_limit:
        # The oldest goes only once the newest is whole.
        count = min(count, config.checkpoints_total_limit + 1)
    free, needed = shutil.disk_usage(Path(config.output_dir)).free, one * count + weights
    if free < one:
        raise ShardtrainError(
            f"a checkpoint takes {format_bytes(one)}, and {config.output_dir} has {format_bytes(free)} free"
        )
    if free < needed:
        log.warning(
            f"{count} checkpoints and the result take {format_bytes(needed)}, and {config.output_dir} has "
            f"{format_bytes(free)} free. See --checkpoints_total_limit."
        )
