"""`shardtrain plan`'s bounds on the time of an update, beside measured times: python -m benchmarks.hours [--here]"""

import argparse
import timeit
from collections.abc import Mapping
from typing import NamedTuple

import torch

from benchmarks.architectures import write_pipeline
from benchmarks.processes import GIB, work_folder
from benchmarks.training import PRESETS, VARIANTS, measure, prepare
from shardtrain.commands.libraries import quiet_libraries
from shardtrain.planning.timing import Speeds


class Run(NamedTuple):
    title: str
    architecture: str
    devices: int
    settings: Mapping[str, object]
    seconds: float | None = None
    # Some publish a rate in place of a time. This is in TFLOP/s a device.
    tflops: float | None = None
    samples_per_second: float | None = None
    speeds: Speeds = Speeds()


_CHECKPOINTED = {"train_batch_size": 1, "gradient_checkpointing": True}
_FLUX = {"resolution": 512, "train_batch_size": 4, "gradient_checkpointing": True}
# 24 latent frames of 30 x 52 patches are 37,440 tokens.
_WAN = {**_CHECKPOINTED, "method": "full", "num_frames": (93,), "bucket_list": "480,832", "resolution": 640}
# docs/figures.md has the sources.
ON_H100S = [
    Run("SDXL ControlNet, ours", "sdxl", 1, {"resolution": 1024, "train_batch_size": 2}, seconds=0.234),
    Run("SD 1.5 ControlNet, ours", "sd15", 1, {"resolution": 512, "train_batch_size": 4}, seconds=0.101),
    Run("Qwen-Image LoRA, SimpleTuner", "qwen-image", 1, {**_CHECKPOINTED, "method": "lora", "resolution": 1024}, 1.2),
    Run("Flux.1 full, NeMo Automodel", "flux", 8, {**_FLUX, "method": "full"}, samples_per_second=35.5),
    Run("Flux.1 LoRA, NeMo Automodel", "flux", 8, {**_FLUX, "method": "lora"}, samples_per_second=53.7),
    Run("Wan 14B full, NeMo DFM, slowest", "wan-14b", 8, _WAN, tflops=176),
    Run("Wan 14B full, NeMo DFM, fastest", "wan-14b", 8, _WAN, tflops=229),
]


def _run_here() -> Run:
    """Train on CPU ranks, and measure one core's matrix products as `doctor` does."""
    preset, matrix = PRESETS["half"], torch.ones(512, 512)
    torch.set_num_threads(1)
    tflops = 2 * 512**3 * 20 / min(timeit.repeat(lambda: matrix @ matrix, number=20)) / 1e12
    prepare(preset, work_folder())
    seconds = measure(VARIANTS["default"], preset, work_folder()).step_seconds
    settings = {"resolution": preset.resolution, "train_batch_size": preset.batch, "mixed_precision": "no"}
    return Run("Half-width ControlNet, CPU", "half", preset.ranks, settings, seconds, speeds=Speeds(tflops, 1.0))


def _row(run: Run) -> str:
    from shardtrain.commands.plan import planned_job
    from shardtrain.planning.auto import predictions
    from shardtrain.planning.estimator import Estimator, Traffic
    from shardtrain.planning.job import Cluster
    from shardtrain.planning.timing import update_seconds

    base = write_pipeline(run.architecture, work_folder() / f"{run.architecture}-configs", weights=False)
    given = {"pretrained_model_name_or_path": str(base), "mixed_precision": "bf16", **run.settings}
    cluster = Cluster(run.devices, run.devices, 80 * GIB)
    job, config = planned_job(given, cluster)
    estimator = Estimator(job, config, cluster)
    prediction = next(each for each in predictions(estimator, config) if each.fits(cluster))
    work = estimator.work(prediction.layout)
    low, high = update_seconds(work, prediction.traffic or Traffic(0, 0, 0), prediction.layout, cluster, run.speeds)
    if run.samples_per_second:
        seconds = estimator.splits[0].global_batch(run.devices) / run.samples_per_second
    else:
        seconds = work.model_flops / run.tflops / 1e12 if run.tflops else run.seconds or 0
    middle = (low * high) ** 0.5
    return f"| {run.title} | {run.devices} | {seconds:.3g} | {low:.3g} to {high:.3g} | {middle / seconds:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--here", action="store_true", help="Take a run on this machine's CPU, and not those on H100s.")
    runs = [_run_here()] if parser.parse_args().here else ON_H100S
    quiet_libraries()
    print("| Run | Devices | Measured, s | Predicted, s | Middle over measured |\n|---|--:|--:|--:|--:|")
    for run in runs:
        print(_row(run), flush=True)


if __name__ == "__main__":
    main()
