"""ControlNet training, side by side with what users come from: python -m benchmarks.training"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.architectures import write_pipeline
from benchmarks.processes import GIB, loopback_bytes, spread, torchrun, watch, work_folder
from shardtrain.demo.circles import circles, write_dataset


@dataclass(frozen=True)
class Preset:
    architecture: str
    ranks: int
    resolution: int
    batch: int
    precision: str
    steps: int


_RANKS = torch.cuda.device_count() or 2
PRESETS = {
    "half": Preset("half", _RANKS, 256, 2, "no", 8),
    "sd15": Preset("sd15", _RANKS, 256, 2, "no", 4),
    "gpu": Preset("sdxl", _RANKS, 1024, 2, "bf16", 20),
    "gpu-sd15": Preset("sd15", _RANKS, 512, 4, "bf16", 30),
    "rehearsal-sdxl": Preset("narrow-sdxl", _RANKS, 64, 2, "bf16", 4),
    "rehearsal-sd15": Preset("narrow-sd15", _RANKS, 64, 4, "bf16", 4),
}
_HOST_BOUND = "host-bound"
# The first update compiles and allocates the optimizer's state, and the second grows the heap around that.
_WARM_UP_STEPS = 2
_OBSERVED = ["-m", "benchmarks.observed"]
_OURS = ["-m", "shardtrain", "train", "--seed=0", "--report_to=none"]
_SHARDED = [*_OURS, "--sharding_strategy=full", "--shard_frozen=on"]
_GRAPHS = [*_OURS, "--cuda_graphs=on"]
VARIANTS = {
    "baseline": [*_OBSERVED, str(Path(__file__).with_name("baseline.py"))],
    "same-encodings": [*_OBSERVED, str(Path(__file__).with_name("baseline.py")), "--stored_encodings"],
    "pure": ["-m", "benchmarks.baseline", "--pure"],
    "default": _OURS,
    "no-precompute": [*_OURS, "--precompute=off"],
    "selective": [*_OURS, "--recompute=selective"],
    "recompute": [*_OURS, "--recompute=full"],
    "half-batches": [*_OURS, "--gradient_accumulation_steps=2"],
    "smallest": [*_SHARDED, "--recompute=full"],
    "sharded": _SHARDED,
    "one-unit-a-layer": [*_SHARDED, "--wrap_policy=size", "--wrap_min_params=100000"],
    "without-prefetch": ["-m", "benchmarks.without_prefetch", *_SHARDED[2:]],
    "cpu-offload": [*_SHARDED, "--cpu_offload"],
    "8bit-adam": [*_OURS, "--use_8bit_adam"],
    "compile": [*_OURS, "--compile"],
    "graphs": _GRAPHS,
    "graphs-cudnn": [*_GRAPHS, "--attention_backend=cudnn"],
    "graphs-compile": [*_GRAPHS, "--compile"],
    "graphs-profiled": [*_GRAPHS, "--profile"],
    "cudnn": [*_OURS, "--attention_backend=cudnn"],
    "flash3": [*_OURS, "--attention_backend=flash3"],
    "expandable-segments": [
        "--no-python",
        "env",
        "PYTORCH_ALLOC_CONF=expandable_segments:True",
        sys.executable,
        *_OURS,
    ],
    "all-but-attention": [*_OURS, "--recompute=all_but_attention"],
    "tf32": [*_OURS, "--allow_tf32"],
    "loader-workers": [*_OURS, "--dataloader_num_workers=2"],
}
_USUAL = ["baseline", "same-encodings", "default", "pure"]


@dataclass(frozen=True)
class Result:
    step_seconds: float
    first_step_seconds: float
    # From the launch to the exit, if the run was left to end.
    job_seconds: float | None
    peak_bytes: int
    # By each rank in an update. Only gloo's traffic shows on the loopback interface.
    sent_bytes: float


def measure(
    arguments: list[str], preset: Preset, folder: Path, seconds: float = math.inf, *, to_the_end: bool = False
) -> Result:
    """Time one run, with cold caches."""
    run = folder / "run"
    for stale in (run, folder / "cache"):
        shutil.rmtree(stale, ignore_errors=True)
    shared = {
        "pretrained_model_name_or_path": folder / preset.architecture,
        "train_data_dir": folder / f"data-{_samples(preset)}",
        "output_dir": run,
        "resolution": preset.resolution,
        "train_batch_size": preset.batch,
        "max_train_steps": preset.steps,
        "mixed_precision": preset.precision,
    }
    # The time and the traffic so far, as each update is logged.
    marks: list[tuple[float, int]] = []

    def note_updates(seconds: float) -> bool:
        """Say whether to stop. The final save of a large model can take minutes."""
        if (count := len(_rows(run))) > len(marks):
            marks.append((seconds, loopback_bytes()))
        return count >= preset.steps and not to_the_end

    if "--gradient_accumulation_steps=2" in arguments:
        shared["train_batch_size"] = preset.batch // 2
    command = [*torchrun(preset.ranks), *arguments, *(f"--{name}={value}" for name, value in shared.items())]
    watched, rows = watch(command, folder / "log.txt", note_updates, seconds=seconds), _rows(run)
    return Result(
        step_seconds=median(row["step_seconds"] for row in rows[_WARM_UP_STEPS:]),
        first_step_seconds=marks[0][0],
        job_seconds=watched.seconds if to_the_end else None,
        peak_bytes=int(rows[-1]["peak_memory_bytes"]) if torch.cuda.is_available() else watched.peak_bytes_a_process,
        sent_bytes=(marks[-1][1] - marks[0][1]) / max(1, len(marks) - 1) / preset.ranks,
    )


def _rows(run: Path) -> list[dict[str, float]]:
    lines = (run / "metrics.jsonl").read_text().splitlines(True) if (run / "metrics.jsonl").exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--preset", choices=[*PRESETS, _HOST_BOUND], default="gpu" if torch.cuda.is_available() else "half"
    )
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=_USUAL, help="The first is the reference.")
    parser.add_argument("--steps", type=int, help=f"Updates in each run; the first {_WARM_UP_STEPS} are not timed.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--stock_script", type=Path, help="diffusers' train_controlnet.py, as the reference. It needs torchvision."
    )
    parser.add_argument(
        "--whole_job", action="store_true", help="Let each run save its result and exit, and time that."
    )
    options = parser.parse_args()
    if options.steps is not None and options.steps <= _WARM_UP_STEPS:
        parser.error(f"--steps must be more than the {_WARM_UP_STEPS} of the warm-up")
    if options.preset == _HOST_BOUND:
        _host_bound(options.steps)
        return
    preset, folder = PRESETS[options.preset], work_folder()
    preset = replace(preset, steps=options.steps or preset.steps)
    variants = {name: VARIANTS[name] for name in options.variants}
    if options.stock_script:
        script = [*_OBSERVED, str(options.stock_script.absolute()), "--conditioning_image_column=conditioning"]
        variants = {"stock script": script, **variants}
    prepare(preset, folder)

    results: dict[str, list[Result]] = {name: [] for name in variants}
    for _ in range(options.rounds):
        for name, arguments in variants.items():
            results[name].append(measure(arguments, preset, folder, to_the_end=options.whole_job))
            print(name, results[name][-1], flush=True)
    _print_table(results, preset)


def _host_bound(steps: int | None) -> None:
    print("| Ranks | Layout | Model | Precision | EMA | Ours, ms | Bare, ms | Median ratio (95% interval) |")
    print("|--:|---|---|---|---|--:|--:|--:|", flush=True)
    runs = {_RANKS: ["default", "sharded"], 1: ["default"]} if _RANKS > 1 else {1: ["default", "sharded"]}
    for ranks, layouts in runs.items():
        arguments = ["-m", "benchmarks.host_bound", "--layouts", *layouts, *([f"--steps={steps}"] if steps else [])]
        with (work_folder() / "log.txt").open("w") as log:
            subprocess.run(
                [*torchrun(ranks), *arguments], stderr=log, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True
            )


def _samples(preset: Preset) -> int:
    return 2 * preset.batch * preset.ranks


def prepare(preset: Preset, work: Path) -> None:
    """Write the preset's model and data."""
    write_pipeline(preset.architecture, work / preset.architecture, weights=True)
    folder = work / f"data-{_samples(preset)}"
    write_dataset(folder, circles()[: _samples(preset)])
    # `datasets`, which the stock script reads with, makes images only of columns named like this.
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    lines = [json.dumps({**row, "conditioning_file_name": row["conditioning_image"]}) + "\n" for row in rows]
    (folder / "metadata.jsonl").write_text("".join(lines))


def _print_table(results: dict[str, list[Result]], preset: Preset) -> None:
    def ratios(name: str, other: str, measure: str) -> str:
        """Return the other's figure over this one's, within each round."""
        pairs = [
            (getattr(a, measure), getattr(b, measure))
            for a, b in zip(results.get(other, []), results[name], strict=False)
        ]
        return spread([a / b for a, b in pairs]) if pairs and all(map(all, pairs)) else "-"

    first = next(iter(results))
    headings = ["Samples/s", "Speed", "Speed against the same encodings", "Share of the limit", "GiB a rank", "Memory"]
    headings += ["First update done, s", "Its ratio", "Whole job, s", "Its speed", "MiB sent"]
    print(f"\n| Run | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    for name, runs in results.items():
        columns = [
            spread([preset.batch * preset.ranks / run.step_seconds for run in runs]),
            *(ratios(name, other, "step_seconds") for other in (first, "same-encodings", "pure")),
            f"{median(run.peak_bytes for run in runs) / GIB:.2f}",
            ratios(first, name, "peak_bytes"),
            f"{median(run.first_step_seconds for run in runs):.0f}",
            ratios(first, name, "first_step_seconds"),
            f"{median(run.job_seconds or math.nan for run in runs):.0f}",
            ratios(name, first, "job_seconds"),
            "-" if torch.cuda.is_available() else f"{median(run.sent_bytes for run in runs) / 2**20:.0f}",
        ]
        print(f"| {name} | {' | '.join(columns)} |")


if __name__ == "__main__":
    main()
