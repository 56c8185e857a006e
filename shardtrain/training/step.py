"""One optimizer update: forward and backward passes, gradient clipping and the step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardtrain.data.batches import Batch
from shardtrain.distributed.device import receive, send
from shardtrain.distributed.world import World
from shardtrain.methods.graphs import warn_of_eager
from shardtrain.methods.loss import Loss
from shardtrain.methods.method import Method
from shardtrain.methods.update import run_passes
from shardtrain.sharding.fsdp.wrap import reshard
from shardtrain.training.progress import DIVERGENCE_ADVICE, Diverged
from shardtrain.training.reporting.stopwatch import Stopwatch
from shardtrain.training.runtime import Runtime
from shardtrain.training.state import TrainState
from shardtrain.utils import foreach
from shardtrain.utils.heartbeat import HEAD_START_SECONDS, grace_period
from shardtrain.utils.log import log


class StepResult(NamedTuple):
    """Metrics and flags, all-reduced over the ranks."""

    metrics: dict[str, float]
    squared_norm: float
    any_has_signal: bool
    any_has_replaced: bool
    any_graph_failed: bool
    # Each rank's seconds in the update before, since those of this one are not known until the device is done.
    data_seconds: list[float]
    compute_seconds: list[float]


class TrainStep:
    def __init__(self, runtime: Runtime, state: TrainState, method: Method, stopwatch: Stopwatch) -> None:
        self._world, self._max_grad_norm = runtime.world, runtime.config.max_grad_norm
        self._state, self._method, self._stopwatch = state, method, stopwatch

    def __call__(self, batches: list[Batch], meanwhile: Callable[[], bool]) -> StepResult:
        """Train on this rank's batches. `meanwhile` runs while the device works, and says if this rank has a signal."""
        state, world = self._state, self._world
        scale, graphs = state.progress.loss_scale or 1.0, state.graphs
        with grace_period(HEAD_START_SECONDS):
            if graphs:
                graphs.prepare(batches, scale)
            own = run_passes(graphs.loss if graphs else self._loss, batches, state.parallel, world.device, scale)
            with self._stopwatch.waiting():
                gradients = state.parallel.take_gradients()
        # It may wait for data. A rank that is stuck here gets no grace, so that it speaks first.
        has_signal = meanwhile()
        replaced = [each for batch in batches for each in batch.replaced.items()]
        with grace_period(HEAD_START_SECONDS):
            measured = state.parallel.to_measure(gradients, state.share.names)
            own |= {name: send(torch.as_tensor(each), world.device) for name, each in state.optimizer.metrics().items()}
            flags = has_signal, bool(replaced), bool(graphs and graphs.failure)
            result = _all_reduce(own, measured, flags, self._stopwatch, world)
            if result.any_has_replaced:
                _count_replaced(state, replaced, world)
            if graphs and result.any_graph_failed:
                warn_of_eager(next(filter(None, world.channel.gather(graphs.failure))))
                graphs.release()
                state.graphs = None
            norm = math.sqrt(result.squared_norm)
            result.metrics.update(grad_norm=norm / scale, lr=state.optimizer.learning_rate(state.progress.step))
            _apply(state, gradients, result.metrics["loss"], norm, self._max_grad_norm)
        return result

    def check_last_weights(self, batches: list[Batch]) -> None:
        """Raise unless the weights give a finite loss. No update follows the last one to find that out."""
        state = self._state
        with state.parallel.computing(), torch.no_grad():
            loss = self._loss(batches[0]).value
        for model in state.models.loaded.values():
            reshard(model)
        if self._world.channel.any(not math.isfinite(loss.item())):
            raise Diverged(f"the loss is not finite after the last update, {state.progress.step}. {DIVERGENCE_ADVICE}")

    def _loss(self, batch: Batch) -> Loss:
        return self._method.loss(self._state.models.loaded, batch, self._world.device)


def _count_replaced(state: TrainState, own: list[tuple[int, str]], world: World) -> None:
    # Ranks that share a sample's tokens have each replaced it.
    for _, fault in sorted({each for replaced in world.channel.gather(own) for each in replaced}):
        log.warning(f"{fault}. Another sample takes its place.")
        state.progress.replaced_samples += 1


def _apply(
    state: TrainState, gradients: dict[str, torch.Tensor], loss: float, norm: float, max_grad_norm: float
) -> None:
    """Step the optimizer. All ranks skip an update that is not finite."""
    progress, optimizer = state.progress, state.optimizer
    scale = progress.loss_scale or 1.0
    loss_is_finite, gradients_are_finite = math.isfinite(loss), math.isfinite(norm)
    with state.changing():
        if loss_is_finite and gradients_are_finite:
            clip = min(1.0, max_grad_norm / (norm / scale + 1e-6)) if max_grad_norm else 1.0
            if state.ema:
                state.ema.wait()
            optimizer.step(gradients, clip / scale, progress.step)
            if state.ema:
                state.ema.update()
        progress.advance(loss_is_finite=loss_is_finite, gradients_are_finite=gradients_are_finite)
    if not loss_is_finite:
        log.warning(f"update {progress.step} was skipped: its loss is not finite")
    elif not gradients_are_finite:
        routine = f". That is routine in fp16, and the loss scale is now {scale / 2:g}" if scale > 1 else ""
        log.warning(f"update {progress.step} was skipped: its gradients are not finite{routine}")


def _all_reduce(
    metrics: dict[str, torch.Tensor],
    gradients: list[torch.Tensor],
    flags: tuple[bool, bool, bool],
    stopwatch: Stopwatch,
    world: World,
) -> StepResult:
    """Average the metrics, measure the gradients, and pool the flags and the ranks' times in one small collective.

    It is the only wait for the device.
    """
    norm = torch.stack(foreach.norm(gradients)).norm() if gradients else torch.zeros(())
    # Each rank fills only its own pair of times, so that the sum holds them all.
    times = [0.0] * 2 * world.size
    times[2 * world.rank : 2 * world.rank + 2] = stopwatch.last.data, stopwatch.last.compute
    measures = [send(norm, world.device).double().square(), *metrics.values()]
    sums = torch.cat([torch.stack(measures), send(torch.tensor([*flags, *times], dtype=torch.float64), world.device)])
    with stopwatch.waiting():
        dist.all_reduce(sums)
    stopwatch.stop()
    squared_norm, *rest = receive(sums)
    means = {name: total / world.size for name, total in zip(metrics, rest, strict=False)}
    signals, replaced, failed, *seconds = rest[len(metrics) :]
    return StepResult(means, squared_norm, signals > 0, replaced > 0, failed > 0, seconds[::2], seconds[1::2])
