"""TensorBoard, Weights & Biases and MLflow, through accelerate's trackers."""

import os
import secrets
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

# W&B drops whatever is logged below its own highest step, such as the updates that a resumed run makes again.
_WANDB_AXIS = "step"


def check_installed(config: TrainConfig) -> None:
    for name in config.report_to:
        if name != "none" and find_spec(name) is None:
            raise ShardtrainError(f"--report_to {name} needs its client: pip install {name}")


class Trackers:
    """A run's trackers. `runs` has the ids to continue, by "<tracker>/<project>", and gains those that begin."""

    def __init__(self, config: TrainConfig, settings: Settings, start: int, runs: dict[str, str]) -> None:
        # The trackers' logger insists on this state. Making it changes the thread count, and so the rounding.
        threads = torch.get_num_threads()
        with warnings.catch_warnings(action="ignore"):
            PartialState(cpu=True)
        torch.set_num_threads(threads)
        folder, project = Path(config.output_dir, config.logging_dir), config.tracker_project_name
        texts = {name: str(value) for name, value in settings.items()}
        self._trackers: dict[str, Any] = {}
        threading.excepthook = partial(_quiet_tensorboard_thread, threading.excepthook)
        for name in dict.fromkeys(name for name in config.report_to if name != "none"):
            with self._dropping_on_failure(name):
                folder.mkdir(parents=True, exist_ok=True)
                if name == "tensorboard":
                    self._trackers[name] = _start_tensorboard(project, folder, start, texts)
                else:
                    key, begin = f"{name}/{project}", _start_wandb if name == "wandb" else _start_mlflow
                    self._trackers[name], runs[key] = begin(config, folder, runs.get(key), texts)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                if name == "wandb":
                    tracker.log({_WANDB_AXIS: step, **metrics})
                elif name == "tensorboard":
                    _log_to_tensorboard(tracker.writer, step, metrics)
                else:
                    tracker.log(metrics, step=step)

    def log_image(self, step: int, image: Image.Image) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                if name == "tensorboard":
                    tracker.log_images({"validation": np.asarray(image)[None]}, step=step, dataformats="NHWC")
                elif name == "wandb":
                    import wandb

                    tracker.log({_WANDB_AXIS: step, "validation": [wandb.Image(image)]})
                else:
                    import mlflow

                    mlflow.log_image(image, f"validation/step-{step}.png")

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                tracker.finish()

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        """Drop a tracker that fails, since a client may wait minutes for its server at every call."""
        try:
            with grace_period():
                yield
        except Exception as error:  # noqa: BLE001 - each client has errors of its own, and none may end the run
            self._trackers.pop(name, None)
            cause = " ".join(str(error).split())[:300]
            log.warning(f"{name} has failed, and training goes on without it. {type(error).__name__}: {cause}")


def _start_tensorboard(project: str, folder: Path, start: int, settings: dict[str, str]) -> Any:
    # This drops what a killed run logged after its last checkpoint, or all of a run that is being replaced.
    tracker = tracking.TensorBoardTracker(project, folder, purge_step=start + 1 if start else 0)
    tracker.start()
    tracker.store_init_configuration(settings)
    return tracker


def _log_to_tensorboard(writer: Any, step: int, metrics: dict[str, float]) -> None:
    """Write one event. `add_scalar` would write one for each metric, with a checksum that Python computes."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
    writer.file_writer.add_summary(Summary(value=values), step)
    writer.flush()


def _start_wandb(config: TrainConfig, folder: Path, run_id: str | None, settings: dict[str, str]) -> tuple[Any, str]:
    given_id = os.environ.get("WANDB_RUN_ID")
    continues = run_id is not None and given_id in (None, run_id)
    run_id = given_id or run_id or secrets.token_hex(6)
    # No name is sent unasked for a run that goes on, since it may have been renamed in the tracker.
    name = config.run_name or os.environ.get("WANDB_NAME") or (None if continues else _default_name(config))
    tracker = tracking.WandBTracker(
        config.tracker_project_name, dir=str(folder), id=run_id, name=name, resume="allow" if continues else None
    )
    tracker.start()
    tracker.run.define_metric("*", step_metric=_WANDB_AXIS)
    tracker.store_init_configuration(settings)
    return tracker, run_id


def _start_mlflow(config: TrainConfig, folder: Path, run_id: str | None, settings: dict[str, str]) -> tuple[Any, str]:
    import mlflow

    if run_id and not _mlflow_has(run_id):
        log.warning(f"MLflow no longer has the run {run_id}, so a new one begins")
        run_id = None
    name = config.run_name or (None if run_id or "MLFLOW_RUN_ID" in os.environ else _default_name(config))
    tracker = tracking.MLflowTracker(config.tracker_project_name, str(folder), run_id=run_id, run_name=name)
    tracker.start()
    # MLflow refuses to change a parameter, so a setting that a resume has changed becomes a tag.
    first, tags = tracker.active_run.data.params, tracker.active_run.data.tags
    tracker.store_init_configuration({name: value for name, value in settings.items() if name not in first})
    for setting, value in settings.items():
        if tags.get(f"resumed.{setting}", first.get(setting, value)) != value:
            mlflow.set_tag(f"resumed.{setting}", value)
    return tracker, tracker.active_run.info.run_id


def _mlflow_has(run_id: str) -> bool:
    import mlflow

    try:
        return mlflow.get_run(run_id).info.lifecycle_stage == "active"
    except mlflow.MlflowException as error:
        # A server that is only away must not cost the run its id.
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False


def _default_name(config: TrainConfig) -> str:
    return Path(config.output_dir).resolve().name


def _quiet_tensorboard_thread(report: Callable[[Any], object], failure: Any) -> None:
    """Hide the traceback of TensorBoard's writer, which raises its error again at the next call."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        report(failure)
