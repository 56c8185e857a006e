"""The progress bar, metrics.jsonl and the trackers. Trouble with any of them never ends a run."""

import json
import math
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import is_host, peak_memory_bytes
from shardtrain.training.output.records import METRICS, forget_metrics_after
from shardtrain.training.reporting.job_record import JobRecord, JobRecorder
from shardtrain.training.reporting.profiling import profiling
from shardtrain.training.reporting.slow_ranks import SlowRanks
from shardtrain.training.reporting.stopwatch import Times
from shardtrain.training.reporting.trackers import Trackers
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.utils.files import sync
from shardtrain.utils.log import log, progress_bar


class Reporter:
    """A run's reports. Every rank makes one, but only that of rank 0 does anything."""

    def __init__(self, runtime: Runtime, plan: RunPlan, recorder: JobRecorder) -> None:
        world, self._progress = runtime.world, plan.progress
        self._active, self._ideal_seconds, self._device = world.is_main, plan.decision.ideal_seconds, world.device
        self._stack = ExitStack()
        # Learned now, so that naming a slow rank's host takes no collective later.
        hosts = [*map(sys.intern, world.channel.gather(socket.gethostname()))]
        with world.channel.together():
            if self._active:
                self._slow_ranks = SlowRanks(hosts, on_cpu=is_host(world.device), context=plan.decision.layout.context)
                self._open(runtime.config, plan, recorder)

    def _open(self, config: TrainConfig, plan: RunPlan, recorder: JobRecorder) -> None:
        progress, total_steps = plan.progress, plan.total_steps
        resumed = plan.start.resumed.path if plan.start.resumed else None
        self._path, self._has_warned = Path(config.output_dir, METRICS), False
        with self._writing_metrics():
            forget_metrics_after(self._path, progress.step if resumed else -1)
        self._recorder, self._warned_of = recorder, set[int]()
        record = JobRecord.for_start(self._path.parent, resumed, asked_to_resume=bool(config.resume_from_checkpoint))
        self._record = replace(record, first_step=progress.step, total_steps=total_steps)
        # Once before the trackers, which can take minutes to start, and again with the ids of their new runs.
        recorder.write(self._record)
        self._trackers = Trackers(config, plan.start.settings, progress.step, self._record.tracker_runs)
        self._stack.callback(self._trackers.close)
        if self._record.tracker_runs:
            recorder.write(self._record)
        self._profiler_step = self._stack.enter_context(profiling(config))
        self._bar = self._stack.enter_context(progress_bar("training", total_steps, "step", initial=progress.step))

    def log(self, metrics: dict[str, float], seconds: float, data_wait_seconds: float, times: Times) -> None:
        """Report the update that has just finished."""
        if not self._active:
            return
        step = self._progress.step
        metrics = metrics | {
            "step_seconds": seconds,
            "data_wait_seconds": data_wait_seconds,
            "step_data_seconds": times.data,
            "step_compute_seconds": max(0.0, seconds - times.data - times.wait),
            "step_wait_seconds": times.wait,
            "samples_per_second": self._progress.global_batch / seconds,
            "peak_memory_bytes": peak_memory_bytes(self._device),
        }
        if self._ideal_seconds:
            metrics["model_flops_utilization"] = self._ideal_seconds / seconds
        self._write_row(metrics)
        self._profiler_step()
        self._bar.set_postfix(loss=f"{metrics['loss']:.4f}", lr=f"{metrics['lr']:.2e}", refresh=False)
        self._bar.update()
        if step == self._bar.total:
            self._bar.close()

    def log_validation(self, metrics: dict[str, float]) -> None:
        """Report, in a row of its own, what a validation has found after the row of its update or before any."""
        if self._active and metrics:
            self._write_row(metrics)
        self.sync()  # --keep_best may save next.

    def _write_row(self, metrics: dict[str, float]) -> None:
        step, finite = self._progress.step, {name: value for name, value in metrics.items() if math.isfinite(value)}
        # JSON has no NaN, so a skipped update shows as null.
        with self._writing_metrics(), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **dict.fromkeys(metrics), **finite}) + "\n")
        self._trackers.log(step, finite)

    def compare_ranks(self, data: list[float], compute: list[float]) -> None:
        """Take each rank's seconds in one update, and warn once of a rank that is persistently slow."""
        if not self._active:
            return
        self._slow_ranks.observe(data, compute)
        named = self._slow_ranks.named
        for rank in sorted(named.keys() - self._warned_of):
            log.warning(f"{named[rank]}. All ranks wait for it. `shardtrain doctor` tests the nodes.")
            self._warned_of.add(rank)
        if (descriptions := list(named.values())) != self._record.slow_ranks:
            self._record.slow_ranks = descriptions
            self._recorder.write(self._record)

    def log_image(self, step: int, image: Image.Image) -> None:
        self._trackers.log_image(step, image)

    def sync(self) -> None:
        """Flush the metrics before a save, so that no checkpoint is ahead of them on disk."""
        if self._active:
            with self._writing_metrics(), suppress(FileNotFoundError):
                sync(self._path)

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def _writing_metrics(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    f"cannot write {self._path} ({error.strerror}). Training goes on, but rows will be missing."
                )
            self._has_warned = True
