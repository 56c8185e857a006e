"""The training loop, which names no family, method or algorithm."""

import time
from contextlib import closing

from shardtrain.data.batches import Batch, updates
from shardtrain.training.checkpointing.rescue import saving_first
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.evaluation.validation import Validator
from shardtrain.training.hooks import around_update
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.reporting.stopwatch import Stopwatch
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.build import Loaded
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.training.signals import Signals
from shardtrain.training.step import StepResult, TrainStep


class Trainer:
    def __init__(self, runtime: Runtime, plan: RunPlan, loaded: Loaded, reporter: Reporter) -> None:
        self.checkpoints = Checkpoints(runtime, plan)
        self.validator = Validator(runtime, plan, loaded, reporter, self.checkpoints)
        self._world, self._state, self._reporter = runtime.world, loaded.state, reporter
        self._progress, self._total_steps = plan.progress, plan.total_steps
        self._signals, self._stopwatch = Signals(runtime, self.checkpoints), Stopwatch(runtime.world)
        self._step = TrainStep(runtime, loaded.state, plan.job.algorithm, self._stopwatch)
        positions = range(plan.progress.position, plan.total_steps * plan.start.global_batch)
        size, workers = plan.decision.layout.micro_batch, runtime.config.dataloader_num_workers
        self._updates = updates(plan.stream, loaded.collate, positions, size, plan.dims, runtime.world, workers)
        self._upcoming: list[Batch] = []
        self._seconds_waited = 0.0
        self._is_ready_to_save = False

    def run(self) -> None:
        """Return with the last update on disk. Whatever is raised instead, what has been trained is saved first."""
        state, progress = self._state, self._progress
        with (
            closing(self._updates),
            saving_first(state, self.checkpoints, self._reporter, self._world),
            self._stopwatch.watching(state.models.loaded.values()),
        ):
            if self.validator.is_owed(progress.step):
                self.validator.run(state)
            while progress.step < self._total_steps:
                started = time.perf_counter()
                batches = self._load()
                with around_update(state):
                    result = self._step(batches, self._load_ahead)
                self._report(result, started)
                if progress.step == self._total_steps:
                    self._step.check_last_weights(batches)
                self._save(result)
                self._validate()
            # A run that was resumed at its last step has not been through `_report`.
            progress.check_health(self._total_steps)
            self._signals.sync()

    def _load(self) -> list[Batch]:
        """Return the batches of the next update, unless a rank has failed or been asked to stop."""
        self._stopwatch.start()
        if not self._upcoming:
            self._take_batches()
        if self._signals.sync_is_due:
            with self._stopwatch.waiting():
                self._signals.sync()
        return self._upcoming

    def _load_ahead(self) -> bool:
        """Take the next update's batches during this one, and say whether its all-reduce has a signal to carry."""
        if self._progress.step + 1 < self._total_steps:
            self._take_batches()
        return self._signals.pending()

    def _take_batches(self) -> None:
        started = time.perf_counter()
        with self._stopwatch.loading(), self._signals.holding_failure():
            self._upcoming = next(self._updates)
        self._seconds_waited += time.perf_counter() - started

    def _report(self, result: StepResult, started: float) -> None:
        self._stopwatch.read()
        metrics, seconds = result.metrics, time.perf_counter() - started
        waited, self._seconds_waited = self._seconds_waited, 0.0
        try:
            self._progress.check_health(self._total_steps)
            metrics |= self.validator.metrics(self._state)
        finally:
            with self._signals.holding_failure():
                self._reporter.log(metrics, seconds, waited, self._stopwatch.last)
                self._reporter.compare_ranks(result.data_seconds, result.compute_seconds)

    def _save(self, result: StepResult) -> None:
        checkpoints, signals = self.checkpoints, self._signals
        signals.sync_is_due = result.any_has_signal
        if not self._is_ready_to_save and self._progress.skipped_steps < self._progress.step:
            checkpoints.prepare(self._state)
            self._is_ready_to_save = signals.sync_is_due = True
        with signals.holding_failure():
            checkpoints.note_proven(self._progress.proven_step)
        if checkpoints.due(self._progress.step, any_needs_sync=result.any_has_signal):
            self._reporter.sync()
            checkpoints.save(self._state)
            signals.sync_is_due = True

    def _validate(self) -> None:
        if self.validator.due(self._progress.step):
            self.validator.run(self._state)
            self._signals.sync_is_due = True
