"""Profiling a run with --profile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from shardtrain.config.schema import TrainConfig
from shardtrain.utils.log import log


@contextmanager
def profiling(config: TrainConfig) -> Iterator[Callable[[], None]]:
    """Yield what to call after each update. The third and the fourth are recorded."""
    if not config.profile:
        yield lambda: None
        return
    path = Path(config.output_dir, "profile.json")

    def write(finished: profiler.profile) -> None:
        try:
            finished.export_chrome_trace(str(path))
            log.info(f"Wrote {path}, which Perfetto opens.")
        except (OSError, RuntimeError) as error:
            log.warning(f"cannot write {path}: {error}")

    with profiler.profile(
        schedule=profiler.schedule(wait=1, warmup=1, active=2, repeat=1), on_trace_ready=write
    ) as running:
        yield running.step
