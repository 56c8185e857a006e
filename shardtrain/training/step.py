"""One update: for each of its phases, the forward and backward passes, gradient clipping and an optimizer step."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardtrain.algorithms.algorithm import Algorithm, Phase
from shardtrain.algorithms.graphs import warn_of_eager
from shardtrain.algorithms.on_policy import OnPolicy
from shardtrain.algorithms.passes import reseeded, run_passes
from shardtrain.data.batches import Batch
from shardtrain.distributed.device import receive, send
from shardtrain.distributed.world import World
from shardtrain.methods.context import Loss
from shardtrain.methods.roles import MODEL, role_of
from shardtrain.sharding.fsdp.wrap import reshard
from shardtrain.training.progress import DIVERGENCE_ADVICE, Diverged
from shardtrain.training.reporting.stopwatch import Stopwatch
from shardtrain.training.rollouts import Rollouts
from shardtrain.training.runtime import Runtime
from shardtrain.training.state import TrainState
from shardtrain.utils import foreach
from shardtrain.utils.heartbeat import HEAD_START_SECONDS, grace_period
from shardtrain.utils.log import log

Tensors = dict[str, torch.Tensor]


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
    def __init__(self, runtime: Runtime, state: TrainState, algorithm: Algorithm, stopwatch: Stopwatch) -> None:
        self._world, self._stop, self._max_grad_norm = runtime.world, runtime.stop, runtime.config.max_grad_norm
        self._state, self._algorithm, self._stopwatch = state, algorithm, stopwatch
        models = state.models
        # A role's copy that ran without a backward pass may have kept its gathered weights.
        has_copies = any(role_of(name) != MODEL for name in models.trained)
        self._resharded = models.trained if has_copies else []
        encoders_train = {*models.trained} & {*algorithm.family.encoder_models}
        self._rollouts = Rollouts(runtime, state, algorithm) if isinstance(algorithm, OnPolicy) else None
        self._encodes_first = (len(algorithm.phases(0)) > 1 or self._rollouts) and not encoders_train

    def __call__(self, batches: list[Batch], meanwhile: Callable[[], bool]) -> StepResult:
        """Train on this rank's batches. `meanwhile` runs while the device works, and says if this rank has a signal."""
        state, progress = self._state, self._state.progress
        phases = self._algorithm.checked_phases(progress.step)
        if self._encodes_first:
            batches = [self._encoded(batch) for batch in batches]
        replaced = [each for batch in batches for each in batch.replaced.items()]
        batches, rewards = self._rollouts(batches) if self._rollouts else (batches, {})
        # A resume with other settings may have fewer phases.
        del progress.finished_phases[len(phases) - 1 :]
        for place in range(len(progress.finished_phases), len(phases)):
            phase, is_last = phases[place], place == len(phases) - 1
            drawn = [reseeded(batch, "phase", place) for batch in batches] if place else batches
            own, gradients = self._run_passes(phase, drawn)
            # It may wait for data. A rank that is stuck here gets no grace, so that it speaks first.
            has_signal = meanwhile() if is_last else self._stop.noticed()
            with grace_period(HEAD_START_SECONDS):
                result = self._reduce(phase, own, gradients, has_signal, replaced * is_last, is_last=is_last)
                with state.changing():
                    progress.finished_phases.append(self._apply(phase, gradients, result))
                    if is_last:
                        result = result._replace(metrics=_finish_update(state, phases) | rewards)
            del gradients
            if result.any_has_signal and not is_last:
                self._stop.raise_if_agreed()  # A whole update may outlast a scheduler's warning.
        return result

    def check_last_weights(self, batches: list[Batch]) -> None:
        """Raise unless the weights give a finite loss. No update follows the last one to find that out."""
        state = self._state
        with state.computing(), torch.no_grad():
            loss = sum(self._loss(phase, batches[0]).value.item() for phase in self._algorithm.distinct_phases())
        for model in state.models.loaded.values():
            reshard(model)
        if self._world.channel.any(not math.isfinite(loss)):
            raise Diverged(f"the loss is not finite after the last update, {state.progress.step}. {DIVERGENCE_ADVICE}")

    def _encoded(self, batch: Batch) -> Batch:
        """Run the encoders once for all phases."""
        with grace_period(HEAD_START_SECONDS):
            sent = self._algorithm.method.to_device(self._state.models.loaded, batch, self._world.device)
        return batch._replace(encoded=sent.encodings)

    def _loss(self, phase: Phase, batch: Batch) -> Loss:
        return self._algorithm.loss(phase, self._state.models.loaded, batch, self._world.device)

    def _run_passes(self, phase: Phase, batches: list[Batch]) -> tuple[Tensors, Tensors]:
        """Return this rank's metrics, and its rows of the averaged gradients."""
        state, models = self._state, self._state.models.loaded
        scale, graphs, parallel = state.progress.loss_scale or 1.0, state.graphs, state.roles[phase.role].parallel
        with grace_period(HEAD_START_SECONDS):
            with state.computing(but=phase.role), self._algorithm.method.acting_as(phase.role, models):
                if graphs:
                    graphs.prepare(phase, batches, scale)
                loss_of = partial(graphs.loss if graphs else self._loss, phase)
                metrics = run_passes(loss_of, batches, parallel, self._world.device, scale)
            for name in self._resharded:
                reshard(models[name])
            with self._stopwatch.waiting():
                return metrics, parallel.take_gradients()

    def _reduce(
        self,
        phase: Phase,
        own: Tensors,
        gradients: Tensors,
        has_signal: bool,
        replaced: list[tuple[int, str]],
        *,
        is_last: bool,
    ) -> StepResult:
        state, world, graphs, role = self._state, self._world, self._state.graphs, self._state.roles[phase.role]
        measured, optimizer = role.parallel.to_measure(gradients, role.share.names), state.optimizers[phase.role]
        own |= {name: send(torch.as_tensor(each), world.device) for name, each in optimizer.metrics().items()}
        flags = has_signal, bool(replaced), bool(graphs and graphs.failure)
        result = _all_reduce(own, measured, flags, self._stopwatch, world)
        if is_last:
            self._stopwatch.stop()
        if result.any_has_replaced:
            _count_replaced(state, replaced, world)
        if graphs and result.any_graph_failed:
            warn_of_eager(next(filter(None, world.channel.gather(graphs.failure))))
            graphs.release()
            state.graphs = None
        return result

    def _apply(self, phase: Phase, gradients: Tensors, result: StepResult) -> dict[str, float]:
        """Step the role's optimizer, and return the phase's metrics. All ranks skip a phase that is not finite."""
        state, optimizer = self._state, self._state.optimizers[phase.role]
        scale, step, ema = state.progress.loss_scale or 1.0, state.progress.step, phase.role == MODEL and state.ema
        norm = math.sqrt(result.squared_norm) / scale
        if math.isfinite(result.metrics["loss"]) and math.isfinite(norm):
            clip = min(1.0, self._max_grad_norm / (norm + 1e-6)) if self._max_grad_norm else 1.0
            if ema:
                ema.wait()
            optimizer.step(gradients, clip / scale, step)
            if ema:
                ema.update()
        return result.metrics | {"grad_norm": norm, "lr": optimizer.learning_rate(step)}


def _finish_update(state: TrainState, phases: Sequence[Phase]) -> dict[str, float]:
    """Count the update, and return its metrics: each role's mean over its phases, such as "critic_loss"."""
    progress, finished, values = state.progress, state.progress.finished_phases, defaultdict(list)
    scale = progress.loss_scale or 1.0
    loss_is_finite = all(math.isfinite(metrics["loss"]) for metrics in finished)
    gradients_are_finite = all(math.isfinite(metrics["grad_norm"]) for metrics in finished)
    progress.advance(loss_is_finite=loss_is_finite, gradients_are_finite=gradients_are_finite)
    state.update_averaged_roles()
    skipped = f"{'a phase of ' * (len(phases) > 1)}update {progress.step} was skipped"
    if not loss_is_finite:
        log.warning(f"{skipped}: its loss is not finite")
    elif not gradients_are_finite:
        routine = f". That is routine in fp16, and the loss scale is now {scale / 2:g}" if scale > 1 else ""
        log.warning(f"{skipped}: its gradients are not finite{routine}")
    for phase, metrics in zip(phases, finished, strict=True):
        for name, value in metrics.items():
            values[name if phase.role == MODEL else f"{phase.role}_{name}"].append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}


def _count_replaced(state: TrainState, own: list[tuple[int, str]], world: World) -> None:
    # Ranks that share a sample's tokens have each replaced it.
    for _, fault in sorted({each for replaced in world.channel.gather(own) for each in replaced}):
        log.warning(f"{fault}. Another sample takes its place.")
        state.progress.replaced_samples += 1


def _all_reduce(
    metrics: dict[str, torch.Tensor],
    gradients: list[torch.Tensor],
    flags: tuple[bool, bool, bool],
    stopwatch: Stopwatch,
    world: World,
) -> StepResult:
    """Average the metrics, measure the gradients, and pool the flags and the ranks' times in one small collective.

    It is a phase's only wait for the device.
    """
    norm = torch.stack(foreach.norm(gradients)).norm() if gradients else torch.zeros(())
    # Each rank fills only its own pair of times, so that the sum holds them all.
    times = [0.0] * 2 * world.size
    times[2 * world.rank : 2 * world.rank + 2] = stopwatch.last.data, stopwatch.last.compute
    measures = [send(norm, world.device).double().square(), *metrics.values()]
    sums = torch.cat([torch.stack(measures), send(torch.tensor([*flags, *times], dtype=torch.float64), world.device)])
    with stopwatch.waiting():
        dist.all_reduce(sums)
    squared_norm, *rest = receive(sums)
    means = {name: total / world.size for name, total in zip(metrics, rest, strict=False)}
    signals, replaced, failed, *seconds = rest[len(metrics) :]
    return StepResult(means, squared_norm, signals > 0, replaced > 0, failed > 0, seconds[::2], seconds[1::2])
