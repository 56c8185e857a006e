"""This module profiles a run, and finds what share of the device's arithmetic it uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import profiler

from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import half_precision_tflops
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.layout import Layout
from shardtrain.utils.log import log


def ideal_step_seconds(estimator: Estimator, layout: Layout, config: TrainConfig, device: torch.device) -> float | None:
    """Return how long an update's arithmetic would take at the device's peak, if that is known."""
    peak = config.peak_tflops or (half_precision_tflops(device) if config.mixed_precision != "no" else None)
    if peak is None:
        return None
    try:
        flops = estimator.work(layout).model_flops
    except RuntimeError as error:
        log.warning(f"utilisation will not be reported, since the model could not be traced: {error}")
        return None
    return flops / (peak * 1e12)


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
