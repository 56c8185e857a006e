"""The training loop. It names no family and no method."""

import math
import time
from collections.abc import Iterable

from shardtrain.data.batches import Batch
from shardtrain.runtime.stop import Stopped, StopRequest
from shardtrain.runtime.world import World
from shardtrain.training.checkpoints import Checkpoints
from shardtrain.training.hooks import around_update
from shardtrain.training.reporting import Reporter
from shardtrain.training.state import TrainState
from shardtrain.training.step import train_step
from shardtrain.training.validation import Validator


def run_loop(
    state: TrainState,
    updates: Iterable[list[Batch]],
    checkpoints: Checkpoints,
    validator: Validator,
    reporter: Reporter,
    stop: StopRequest,
    world: World,
) -> None:
    """Returns, or raises Stopped, with the last finished update safely on disk."""
    progress, is_prepared = state.progress, False
    try:
        if progress.step == 0 and validator.due(0):
            validator.run(state)
        started = time.perf_counter()
        for update in updates:
            waited = time.perf_counter() - started
            with around_update(state):
                result = train_step(state, update, world)
            seconds = time.perf_counter() - started
            metrics = result._asdict()
            try:
                metrics |= validator.metrics(state)
            finally:
                reporter.log(metrics, seconds, waited)
            stop.raise_if_agreed()
            if not is_prepared and math.isfinite(result.grad_norm):
                checkpoints.prepare(state)
                is_prepared = True
            if checkpoints.due(progress.step):
                reporter.sync()
                checkpoints.save(state)
            if validator.due(progress.step):
                validator.run(state)
            started = time.perf_counter()
    except Stopped:
        reporter.sync()
        checkpoints.save(state, blocking=True)
        checkpoints.saver.wait()
        raise
    except Exception:
        # For less than the timeout, after which the watchdog would report a stall instead of the cause.
        checkpoints.saver.let_finish(0.8 * state.models.family.config.timeout_seconds)
        raise
