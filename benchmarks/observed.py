"""Run another trainer unchanged, time its updates, and fail if its ranks do not exchange gradients.

python -m benchmarks.observed SCRIPT --output_dir=DIR [ARGUMENT ...]
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook


class _Observer:
    def __init__(self, metrics: Path) -> None:
        self._metrics = metrics
        self._last: float | None = None

    def __call__(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        row = {}
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            row["peak_memory_bytes"] = float(torch.cuda.max_memory_allocated())
        if self._last is None:
            _check_exchange(optimizer)
        now = time.perf_counter()
        row["step_seconds"], self._last = now - (self._last or now), now
        if os.environ["RANK"] == "0":
            self._metrics.parent.mkdir(parents=True, exist_ok=True)
            with self._metrics.open("a") as file:
                file.write(json.dumps(row) + "\n")


def _check_exchange(optimizer: torch.optim.Optimizer) -> None:
    """Exit unless the ranks' gradients are equal, which they are only if they have been exchanged."""
    totals: list[float | None] = [None] * int(os.environ["WORLD_SIZE"])
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    totals[0] = sum(gradient.abs().sum().item() for gradient in gradients)
    if dist.is_initialized():
        dist.all_gather_object(totals, totals[0])
    if len(set(totals)) > 1:
        sys.exit("the baseline's ranks do not exchange gradients, so its time would mean nothing")


def main() -> None:
    sys.argv = sys.argv[1:]
    if not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"  # Without it, accelerate trains each CPU rank on its own.
    run = next(argument.partition("=")[2] for argument in sys.argv if argument.startswith("--output_dir="))
    register_optimizer_step_post_hook(_Observer(Path(run, "metrics.jsonl")))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
