"""One update."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardtrain.data.batches import Batch
from shardtrain.methods.loss import batch_loss
from shardtrain.runtime.device import receive, seed_global_generators, send
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.seeds import derive_seed
from shardtrain.runtime.world import World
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
    gradients = state.parallel.take_gradients()
    # Replicas hold the same gradients, so each measures only its share of them.
    loss, norm = _global_loss_and_norm(local_loss, [gradients[name] for name in state.share.names], world)
    result = StepResult(loss / scale, norm / scale, optimizer.learning_rate(progress.step))

    if math.isfinite(loss) and math.isfinite(norm):
        limit = state.models.family.config.max_grad_norm
        clip = min(1.0, limit / (result.grad_norm + 1e-6)) if limit else 1.0
        optimizer.step(gradients, clip / scale, progress.step)
        if state.ema:
            state.ema.update()
    progress.advance(loss_is_finite=math.isfinite(loss), gradients_are_finite=math.isfinite(norm))
    if progress.failures_in_a_row >= _FAILURES_TOLERATED:
        raise ShardtrainError(
            f"the loss or its gradients were not finite in {_FAILURES_TOLERATED} updates in a row, up to step "
            f"{progress.step}. None of them was applied. Try a lower --learning_rate, or bf16 instead of fp16."
        )
    return result


def _accumulate_gradients(state: TrainState, update: list[Batch], scale: float, world: World) -> torch.Tensor:
    """Return this rank's loss, times `scale`."""
    models, parallel = state.models, state.parallel

    def scaled_loss(batch: Batch) -> torch.Tensor:
        # Dropout draws from the global generators. Seeded here, they need no place in a checkpoint.
        seed_global_generators(derive_seed(batch.seeds[0], "dropout"), world.device)
        return batch_loss(models.family, models.loaded, batch, world.device) / len(update) * scale

    with parallel.computing():
        losses = [parallel.accumulate(partial(scaled_loss, batch), is_last=batch is update[-1]) for batch in update]
    return sum(losses[1:], losses[0])


def _global_loss_and_norm(loss: torch.Tensor, gradients: list[torch.Tensor], world: World) -> tuple[float, float]:
    """One small collective, and the update's only wait for the device."""
    norm = torch.nn.utils.get_total_norm([gradient for gradient in gradients if gradient.numel()])
    sums = torch.stack([loss.double() / world.size, send(norm, world.device).double().square()])
    dist.all_reduce(sums)
    mean_loss, squared_norm = receive(sums)
    return mean_loss, math.sqrt(squared_norm)
