"""The progress bar, metrics.jsonl and the trackers. Only rank 0 writes."""

import json
import math
import os
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.runtime.files import appearing_whole
from shardtrain.runtime.log import progress_bar
from shardtrain.training.trackers import Trackers

METRICS = "metrics.jsonl"


class Reporter:
    def __init__(self, config: TrainConfig, settings: Settings, start: int, total_steps: int, *, active: bool) -> None:
        self._active = active
        self._stack = ExitStack()
        if not active:
            return
        path = Path(config.output_dir, METRICS)
        _forget_after(path, start)
        self._file = self._stack.enter_context(path.open("a", encoding="utf-8", buffering=1))
        self._trackers = Trackers(config, settings, start)
        self._stack.callback(self._trackers.close)
        self._bar = self._stack.enter_context(progress_bar("training", total_steps, "step", initial=start))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if not self._active:
            return
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        # JSON has no NaN, so a skipped update shows as null.
        self._file.write(json.dumps({"step": step, **dict.fromkeys(metrics), **finite}) + "\n")
        self._trackers.log(step, finite)
        self._bar.set_postfix(loss=f"{metrics['loss']:.4f}", lr=f"{metrics['lr']:.2e}", refresh=False)
        self._bar.update()
        if step == self._bar.total:
            self._bar.close()

    def log_image(self, step: int, image: Image.Image) -> None:
        self._trackers.log_image(step, image)

    def sync(self) -> None:
        """Before a save, so that no checkpoint is ahead of the metrics on disk."""
        if self._active:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._stack.close()


def _forget_after(path: Path, step: int) -> None:
    """The updates after the checkpoint are about to be made, and logged, again."""
    if not path.exists():
        return
    with appearing_whole(path) as scratch, path.open("rb") as old, scratch.open("wb") as new:
        for line in old:
            try:
                if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                    new.write(line)
            except (ValueError, KeyError, TypeError):
                continue  # Cut short by a kill.
