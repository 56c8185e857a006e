"""diffusers' learning-rate schedules, as functions with no state to save."""

from collections.abc import Callable

import torch
from diffusers.optimization import get_scheduler

from shardtrain.config.schema import TrainConfig


def schedule(config: TrainConfig, total_steps: int, peak: float) -> Callable[[int], float]:
    """Return the share of the peak rate as a function of the number of finished updates."""
    scheduler = get_scheduler(
        config.lr_scheduler,
        torch.optim.SGD([torch.empty(0)], lr=peak),
        num_warmup_steps=config.lr_warmup_steps,
        num_training_steps=total_steps,
        num_cycles=config.lr_num_cycles,
        power=config.lr_power,
    )
    return scheduler.lr_lambdas[0]
