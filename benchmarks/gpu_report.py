"""All that needs a GPU, in steps of under 8 minutes with the most telling first: `make gpu-report`.

It downloads nothing. Each result is added to the report as soon as it is known, and a step that fails or overruns does
not stop the next. To take only some steps, name them.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.processes import GIB, torchrun, watch, work_folder
from benchmarks.training import PRESETS, VARIANTS, Preset, Result, measure, prepare

_STEP_SECONDS = 470
_TARGETS = {"baseline": 2.1, "same-encodings": 1.3}
_BUSY_TARGET = 0.9
# Words in the names of the GPU tests, which sort them into steps.
_NEW_PATHS = "graphs or attention"
_NEVER_RUN = "edit or kontext or wan or context or quantised or float8 or optimizers or compiled or 8bit"
_NEVER_RUN += " or inpaint or concat or union"


class Report:
    def __init__(self, folder: Path, *, is_rehearsal: bool) -> None:
        self.folder, self.is_rehearsal, self.failed = folder, is_rehearsal, False
        self.ranks = PRESETS["gpu"].ranks
        self._deadline = 0.0
        folder.mkdir(parents=True, exist_ok=True)

    def begin(self, step: str) -> None:
        self._deadline = time.monotonic() + _STEP_SECONDS * (4 if self.is_rehearsal else 1)
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        self.add(f"\n## {step}\n\n{self.ranks} x {device}, torch {torch.__version__}\n")

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def add(self, text: str, *, failed: bool = False) -> None:
        self.failed |= failed
        line = f"- FAILED: {text}" if failed else text
        print(line, flush=True)
        with (self.folder / "report.md").open("a") as file:
            file.write(line + "\n")

    def run(self, name: str, command: list[str], lines: int) -> None:
        """Run a command, and add the last `lines` of its output."""
        log = self.folder / f"{name}.txt"
        try:
            watch(command, log, interval=0.5, seconds=self.seconds_left)
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            self.add(f"{name}: {type(error).__name__}, see {log.name}", failed=True)
        self.add("\n".join(log.read_text().strip().splitlines()[-lines:]))

    def train(self, variant: str, preset: Preset) -> Result | None:
        log, result = self.folder / f"{preset.architecture}-{variant}.txt", None
        try:
            result = measure(VARIANTS[variant], preset, work_folder(), self.seconds_left)
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            self.add(f"{variant}: {type(error).__name__}, see {log.name}", failed=True)
        shutil.copyfile(work_folder() / "log.txt", log)
        for line in log.read_text().splitlines():
            if "CUDA graphs" in line or "--attention_backend" in line:
                self.add(f"- {variant} said: {line.rpartition(chr(13))[2]}")
        return result


def doctor(report: Report) -> None:
    report.run("doctor", [*torchrun(report.ranks), "-m", "shardtrain", "doctor", f"--output_dir={report.folder}"], 30)


def tests(name: str, chosen: str, report: Report) -> None:
    # Each test has a few ranks, and each of those a CUDA context of its own.
    workers = min(8, max(2, len(os.sched_getaffinity(0)) // 2))
    options = ["-q", "-m", "gpu", "-p", "no:cacheprovider", f"--numprocesses={workers}", "-k", chosen]
    report.run(name, [sys.executable, "-m", "pytest", *options, "tests/test_gpu.py"], 10)


def controlnet(model: str, variants: list[str], report: Report) -> None:
    """Time each of `variants`, and compare it with those among them that are a reference."""
    preset = PRESETS[f"rehearsal-{model}" if report.is_rehearsal else {"sdxl": "gpu", "sd15": "gpu-sd15"}[model]]
    prepare(preset, work_folder())
    results: dict[str, Result] = {}
    for variant in variants:
        if variant == "flash3" and not find_spec("flash_attn_interface"):
            report.add("- flash3: left out, since it is not installed")
        elif variant == "busy" and "graphs" in results:
            _report_busy(results["graphs"], preset, report)
        elif variant != "busy" and (result := report.train(variant, preset)):
            speeds = [
                f"**{other.step_seconds / result.step_seconds:.2f}x** the speed of {name}"
                + (f" (target: {_TARGETS[name]}x)" if name in _TARGETS and variant not in _TARGETS else "")
                for name, other in results.items()
                if name in (*_TARGETS, "default")
            ]
            results[variant] = result
            size = f"{1000 * result.step_seconds:.0f} ms an update, {result.peak_bytes / GIB:.1f} GiB"
            report.add(f"- {variant}: {', '.join([size, *speeds])}")


def _report_busy(unprofiled: Result, preset: Preset, report: Report) -> None:
    """Report the kernels' time, from a run of its own, since the profiler slows the host down."""
    if not report.train("graphs-profiled", replace(preset, steps=6)):
        return
    events = json.loads((work_folder() / "run/profile.json").read_text())["traceEvents"]
    spans = sorted(
        (e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    )
    busy = reached = 0.0
    for start, end in spans:
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    share = busy / 2 / 1e6 / unprofiled.step_seconds
    report.add(f"- graphs: the GPU is busy for **{share:.0%}** of an update (target: {_BUSY_TARGET:.0%})")


def large_lora(model: str, report: Report) -> None:
    report.run(model, [sys.executable, "-m", "benchmarks.large_lora", model, *["--rehearse"] * report.is_rehearsal], 16)


def exchange(report: Report) -> None:
    if report.ranks == 1:
        report.add("Left out, since it takes two GPUs.")
        return
    command = [*torchrun(report.ranks), "-m", "benchmarks.exchange", *["--emulate"] * (not torch.cuda.is_available())]
    report.run("exchange", command, 6)


_MAIN = ["baseline", "same-encodings", "graphs", "default", "graphs-cudnn", "busy"]
_OPTIONS = ["default", "cudnn", "flash3", "expandable-segments", "graphs-compile"]
STEPS: dict[str, Callable[[Report], None]] = {
    "doctor": doctor,
    "new-tests": partial(tests, "new-tests", _NEW_PATHS),
    "sd15": partial(controlnet, "sd15", _MAIN),
    "sdxl": partial(controlnet, "sdxl", _MAIN),
    "flux": partial(large_lora, "flux"),
    "wan": partial(large_lora, "wan"),
    "unproven-tests": partial(tests, "unproven-tests", f"({_NEVER_RUN}) and not ({_NEW_PATHS})"),
    "exchange": exchange,
    "other-tests": partial(tests, "other-tests", f"not ({_NEVER_RUN} or {_NEW_PATHS})"),
    "sd15-options": partial(controlnet, "sd15", _OPTIONS),
    "sdxl-options": partial(controlnet, "sdxl", _OPTIONS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"Any of: {', '.join(STEPS)}. By default, all.")
    parser.add_argument("--output_dir", type=Path, default=Path(os.environ.get("OUT", "build/gpu-report")))
    parser.add_argument("--rehearse", action="store_true", help="Take the steps with tiny models, on any machine.")
    options = parser.parse_args()
    if unknown := set(options.steps) - STEPS.keys():
        parser.error(f"no such step: {', '.join(sorted(unknown))}")
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --rehearse takes the same steps on the CPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.rehearse:
        os.environ["SHARDTRAIN_TEST_GPUS_ON_CPU"] = "1"
    report = Report(options.output_dir, is_rehearsal=options.rehearse)
    if not options.steps:
        (report.folder / "report.md").unlink(missing_ok=True)
    for name in options.steps or STEPS:
        report.begin(name)
        STEPS[name](report)
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
