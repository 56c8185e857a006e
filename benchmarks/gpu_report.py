"""All that needs a GPU, in one command and under ten minutes: `make gpu-report`. It downloads nothing.

Each result is added to the report as soon as it is known, and a step that fails or overruns does not stop the next.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.processes import GIB, torchrun, watch, work_folder
from benchmarks.training import PRESETS, VARIANTS, measure
from shardtrain.distributed import device as devices

_SECONDS = 580
# The tests run side by side, and beside the drawing of weights. What measures time runs alone.
_CHECK_SECONDS = 240
_GOAL = 1.8


class Report:
    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.failed = folder, False
        self._started, self._seconds = time.monotonic(), seconds
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.md").write_text("")

    @property
    def seconds_left(self) -> float:
        return self._seconds - (time.monotonic() - self._started)

    def add(self, text: str, *, failed: bool = False) -> None:
        self.failed |= failed
        line = f"- {'FAILED: ' if failed else ''}{text} (at {self._seconds - self.seconds_left:.0f} s)"
        print(line, flush=True)
        with (self.folder / "report.md").open("a") as file:
            file.write(line + "\n")

    def run(self, name: str, command: list[str], seconds: float) -> None:
        log = self.folder / f"{name}.txt"
        try:
            watch(command, log, interval=0.5, seconds=min(seconds, self.seconds_left))
            self.add(f"{name}: {(log.read_text().strip().splitlines() or ['done'])[-1]}")
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            self.add(f"{name}: {type(error).__name__}, see {log.name}", failed=True)


def benchmark(name: str, report: Report) -> None:
    results, work = {}, work_folder()
    for variant in ("default", "baseline"):
        try:
            result = results[variant] = measure(VARIANTS[variant], PRESETS[name], work, report.seconds_left)
            report.add(f"{name}, {variant}: {result.step_seconds:.3f} s an update, {result.peak_bytes / GIB:.1f} GiB")
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            report.add(f"{name}, {variant}: {type(error).__name__}, see {name}-{variant}.txt", failed=True)
        shutil.copyfile(work / "log.txt", report.folder / f"{name}-{variant}.txt")
    if len(results) == 2:
        speed = results["baseline"].step_seconds / results["default"].step_seconds
        report.add(f"{name}: **{speed:.2f}x** the baseline's speed; the goal on an H100 is {_GOAL}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path(os.environ.get("OUT", "build/gpu-report")))
    parser.add_argument("--rehearse", action="store_true", help="Take every step with tiny models, on any machine.")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --rehearse takes the same steps on the CPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    presets = ["rehearsal-sdxl", "rehearsal-sd15"] if options.rehearse else ["gpu", "gpu-sd15"]
    slack = 4 if options.rehearse else 1
    report, ranks = Report(options.output_dir, slack * _SECONDS), PRESETS[presets[0]].ranks
    report.add(
        f"{ranks} x {torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}"
    )
    report.run("doctor", [*torchrun(ranks), "-m", "shardtrain", "doctor", f"--output_dir={report.folder}"], slack * 90)

    if options.rehearse:
        os.environ["SHARDTRAIN_TEST_GPUS_ON_CPU"] = "1"
    # Each test has a few ranks, and each of those a CUDA context of its own.
    workers = min(8, max(2, len(os.sched_getaffinity(0)) // 2))
    tests = ["-q", "-m", "gpu", "-p", "no:cacheprovider", f"--numprocesses={workers}", "tests/test_gpu.py"]
    steps = {"tests": [sys.executable, "-m", "pytest", *tests]}
    steps["weights"] = [sys.executable, "-m", "benchmarks.training", "--prepare", *presets]
    with ThreadPoolExecutor(len(steps) if torch.cuda.is_available() else 1) as pool:
        list(pool.map(lambda name: report.run(name, steps[name], slack * _CHECK_SECONDS), steps))
    for name in presets:
        benchmark(name, report)
    for name, flags in {"flux-float8": [], "flux-float8-compiled": ["--compile"]}.items():
        if devices.has_float8(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
            command = [sys.executable, "-m", "benchmarks.float8", *flags, *["--rehearse"] * options.rehearse]
            report.run(name, command, report.seconds_left)
        else:
            report.add(f"{name}: skipped, since this GPU has no float8")
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
