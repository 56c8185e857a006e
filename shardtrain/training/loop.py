"""This is the training loop. It names no family and no method."""

import math
import time
from collections.abc import Iterator

from shardtrain.data.batches import Batch
from shardtrain.distributed.stop import StopRequest
from shardtrain.distributed.world import World
from shardtrain.methods.method import Method
from shardtrain.training.checkpointing.rescue import saving_first
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.evaluation.validation import Validator
from shardtrain.training.hooks import around_update
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.state import TrainState
from shardtrain.training.step import check_last_weights, train_step


def run_loop(
    state: TrainState,
    updates: Iterator[list[Batch]],
    method: Method,
    max_grad_norm: float,
    checkpoints: Checkpoints,
    validator: Validator,
    reporter: Reporter,
    stop: StopRequest,
    world: World,
) -> None:
    """Return with the last update on disk. Whatever is raised instead, what has been trained is saved first."""
    progress, is_prepared = state.progress, False
    with saving_first(state, checkpoints, reporter, world):
        if progress.step == 0 and validator.due(0):
            validator.run(state)
        while progress.step < checkpoints.total_steps:
            started = time.perf_counter()
            with world.channel.sharing_failure():
                update = next(updates)
            waited = time.perf_counter() - started
            stop.raise_if_agreed()
            with around_update(state):
                metrics = train_step(state, update, method, max_grad_norm, world)
            seconds = time.perf_counter() - started
            try:
                progress.check_health(checkpoints.total_steps)
                metrics |= validator.metrics(state)
            finally:
                reporter.log(metrics, seconds, waited)
            if progress.step == checkpoints.total_steps:
                check_last_weights(state, update, method, world)
            if not is_prepared and math.isfinite(metrics["grad_norm"]):
                checkpoints.prepare(state)
                is_prepared = True
            checkpoints.note_proven(progress.proven_step)
            if checkpoints.due(progress.step):
                reporter.sync()
                checkpoints.save(state)
            if validator.due(progress.step):
                validator.run(state)
        # A run that was resumed at its last step has not been through the check above.
        progress.check_health(checkpoints.total_steps)
        stop.raise_if_agreed()
