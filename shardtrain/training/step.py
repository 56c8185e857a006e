"""One update."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardtrain.data.batches import Batch
from shardtrain.methods.loss import batch_loss
from shardtrain.runtime.device import receive, seed_global_generators
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.private import scale_all
from shardtrain.runtime.seeds import derive_seed
from shardtrain.runtime.world import World
from shardtrain.sharding.prefetch import learning_prefetch_order
from shardtrain.sharding.wrap import sync_gradients_on_backward
from shardtrain.training.state import TrainState

_FAILURES_TOLERATED = 10


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    lr: float


def train_step(state: TrainState, update: list[Batch], world: World) -> StepResult:
    """Train on this rank's batches, and advance the progress. All ranks skip an update that is not finite."""
    progress, optimizer = state.progress, state.optimizer
    scale = progress.loss_scale or 1.0
    local_loss = _accumulate_gradients(state, update, scale, world)
    gradients = optimizer.gradients()
    loss, norm = _global_loss_and_norm(state, local_loss, gradients, world)
    result = StepResult(loss, norm / scale, optimizer.learning_rate(progress.step))

    if math.isfinite(loss) and math.isfinite(norm):
        limit = state.models.family.config.max_grad_norm
        clip = min(1.0, limit / (result.grad_norm + 1e-6)) if limit else 1.0
        if clip / scale != 1:
            scale_all(gradients, clip / scale)
        optimizer.step(progress.step)
        if state.ema:
            state.ema.update()
    optimizer.zero_grad()
    progress.advance(loss_is_finite=math.isfinite(loss), gradients_are_finite=math.isfinite(norm))
    if progress.failures_in_a_row >= _FAILURES_TOLERATED:
        raise ShardtrainError(
            f"the loss or its gradients were not finite in {_FAILURES_TOLERATED} updates in a row, up to step "
            f"{progress.step}. None of them was applied. Try a lower --learning_rate, or bf16 instead of fp16."
        )
    return result


def _accumulate_gradients(state: TrainState, update: list[Batch], scale: float, world: World) -> torch.Tensor:
    models = state.models
    total = torch.zeros((), device=world.device)
    for batch in update:
        # Dropout draws from the global generators. Seeded here, they need no place in a checkpoint.
        seed_global_generators(derive_seed(batch.seeds[0], "dropout"), world.device)
        for name in models.trained:
            sync_gradients_on_backward(
                models.loaded[name], batch is update[-1], deferred=models.layout.defer_gradient_sync
            )
        with nullcontext() if state.knows_prefetch_order else learning_prefetch_order(models.loaded.values()):
            loss = batch_loss(models.family, models.loaded, batch, world.device) / len(update)
        state.knows_prefetch_order = True
        (loss * scale).backward()
        total += loss.detach()
    return total


def _global_loss_and_norm(
    state: TrainState, loss: torch.Tensor, gradients: list[torch.Tensor], world: World
) -> tuple[float, float]:
    """One small collective, and the update's only wait for the device."""
    copies = world.size // state.models.layout.shard_count(world.size)
    norm = torch.nn.utils.get_total_norm([gradient for gradient in gradients if gradient.numel()])
    sums = torch.stack([loss.double() / world.size, norm.to(world.device).double().square() / copies])
    dist.all_reduce(sums)
    mean_loss, squared_norm = receive(sums)
    return mean_loss, math.sqrt(squared_norm)
