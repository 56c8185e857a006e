"""This is the training loop. It names no family and no method."""

import math
import time
from collections.abc import Callable, Iterable

from shardtrain.data.batches import Batch
from shardtrain.distributed.stop import Stopped, StopRequest
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.evaluation.validation import Validator
from shardtrain.training.hooks import around_update
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.state import TrainState


def run_loop(
    state: TrainState,
    updates: Iterable[list[Batch]],
    step: Callable[[TrainState, list[Batch]], dict[str, float]],
    checkpoints: Checkpoints,
    validator: Validator,
    reporter: Reporter,
    stop: StopRequest,
) -> None:
    """Return, or raise `Stopped`, with the last finished update safely on disk."""
    progress, is_prepared = state.progress, False
    try:
        if progress.step == 0 and validator.due(0):
            validator.run(state)
        started = time.perf_counter()
        for update in updates:
            waited = time.perf_counter() - started
            with around_update(state):
                metrics = step(state, update)
            seconds = time.perf_counter() - started
            try:
                metrics |= validator.metrics(state)
            finally:
                reporter.log(metrics, seconds, waited)
            stop.raise_if_agreed()
            if not is_prepared and math.isfinite(metrics["grad_norm"]):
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
        checkpoints.finish()
        raise
    except Exception:
        checkpoints.let_finish()
        raise
