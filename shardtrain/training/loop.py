"""This is the training loop. It names no family and no method."""

import math
import time
from collections.abc import Iterator

from shardtrain.data.batches import Batch
from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.distributed.world import World
from shardtrain.methods.method import Method
from shardtrain.training.checkpointing.rescue import saving_first
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.evaluation.validation import Validator
from shardtrain.training.hooks import around_update
from shardtrain.training.news import News, NextUpdate
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.reporting.stopwatch import Stopwatch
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
    news = News(stop, checkpoints, world.channel)
    stopwatch = Stopwatch(world)
    upcoming = NextUpdate(updates, news, stopwatch)

    def look_for_news() -> bool:
        if progress.step + 1 < checkpoints.total_steps:
            upcoming.load()
        return news.is_waiting()

    with saving_first(state, checkpoints, reporter, world), stopwatch.watching(state.models.loaded.values()):
        if validator.is_owed(progress.step):
            validator.run(state)
        must_talk = True
        while progress.step < checkpoints.total_steps:
            started = time.perf_counter()
            stopwatch.start()
            if not upcoming.batches:
                upcoming.load()
            if must_talk:
                with stopwatch.waiting():
                    news.exchange()
            update = upcoming.batches
            with around_update(state):
                pooled = train_step(state, update, method, max_grad_norm, world, stopwatch, look_for_news)
            metrics, any_has_news = pooled.metrics, pooled.any_has_news
            stopwatch.read()
            seconds = time.perf_counter() - started
            try:
                progress.check_health(checkpoints.total_steps)
                metrics |= validator.metrics(state)
            finally:
                with news.holding_failure():
                    reporter.log(metrics, seconds, upcoming.take_seconds_waited(), stopwatch.last)
                    reporter.compare_ranks(pooled.data_seconds, pooled.compute_seconds)
            if progress.step == checkpoints.total_steps:
                check_last_weights(state, update, method, world)
            if prepares := not is_prepared and math.isfinite(metrics["grad_norm"]):
                checkpoints.prepare(state)
                is_prepared = True
            with news.holding_failure():
                checkpoints.note_proven(progress.proven_step)
            if saves := checkpoints.due(progress.step, any_has_news=any_has_news):
                reporter.sync()
                checkpoints.save(state)
            if validates := validator.due(progress.step):
                validator.run(state)
            # Work between updates may have failed on one rank, or lasted long enough for a request to stop to come.
            must_talk = any_has_news or prepares or saves or validates
        # A run that was resumed at its last step has not been through the check above.
        progress.check_health(checkpoints.total_steps)
        news.exchange()
