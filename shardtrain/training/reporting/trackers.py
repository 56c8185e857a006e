"""This module reaches TensorBoard, Weights & Biases and MLflow through accelerate's trackers."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState, tracking
from PIL import Image

from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import grace_period
from shardtrain.utils.log import log


def check_installed(config: TrainConfig) -> None:
    for name in config.report_to:
        if name != "none" and find_spec(name) is None:
            raise ShardtrainError(f"--report_to {name} needs its client: pip install {name}")


class Trackers:
    def __init__(self, config: TrainConfig, settings: Settings, start: int) -> None:
        # The trackers' logger insists on this state. Making it changes the thread count, and so the rounding.
        threads = torch.get_num_threads()
        with warnings.catch_warnings(action="ignore"):
            PartialState(cpu=True)
        torch.set_num_threads(threads)
        folder, project = Path(config.output_dir, config.logging_dir), config.tracker_project_name
        makers = {
            # Tells TensorBoard to drop what a killed run logged after its last checkpoint.
            "tensorboard": lambda: tracking.TensorBoardTracker(
                project, folder, purge_step=start + 1 if start else None
            ),
            "wandb": lambda: tracking.WandBTracker(project, dir=str(folder)),
            "mlflow": lambda: tracking.MLflowTracker(project, str(folder)),
        }
        self._trackers: dict[str, Any] = {}
        threading.excepthook = partial(_quiet_tensorboard_thread, threading.excepthook)
        for name in dict.fromkeys(name for name in config.report_to if name != "none"):
            with self._dropping_on_failure(name):
                folder.mkdir(parents=True, exist_ok=True)
                tracker = self._trackers[name] = makers[name]()
                tracker.start()
                tracker.store_init_configuration({name: str(value) for name, value in settings.items()})

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                tracker.log(metrics, step=step)

    def log_image(self, step: int, image: Image.Image) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                if name == "tensorboard":
                    tracker.log_images({"validation": np.asarray(image)[None]}, step=step, dataformats="NHWC")
                elif name == "wandb":
                    tracker.log_images({"validation": [image]}, step=step)
                else:
                    import mlflow

                    mlflow.log_image(image, f"validation/step-{step}.png")

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                tracker.finish()

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        """A tracker is not tried again, since a client may wait minutes for its server at every call."""
        try:
            with grace_period():
                yield
        except Exception as error:  # noqa: BLE001 - each client has errors of its own, and none may end the run
            self._trackers.pop(name, None)
            cause = " ".join(str(error).split())[:300]
            log.warning(f"{name} has failed, and training goes on without it. {type(error).__name__}: {cause}")


def _quiet_tensorboard_thread(report: Callable[[Any], object], failure: Any) -> None:
    """TensorBoard's writer raises its error again at the next call, where it is reported without a traceback."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        report(failure)
