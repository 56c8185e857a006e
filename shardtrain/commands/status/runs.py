"""A run, as its folder describes it. Any of its files may be missing, or just being replaced."""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from shardtrain.checkpoint.best import Best
from shardtrain.checkpoint.folder import LOCK_FILE, RUN_CONFIG, best_of, checkpoints_in
from shardtrain.commands.status.metrics import Row, last_updates
from shardtrain.config.options import OPTIONS
from shardtrain.config.yaml_file import compose_yaml
from shardtrain.training.evaluation.record import Record, validation_folders
from shardtrain.training.output.records import METRICS
from shardtrain.training.reporting.job_record import FINISHED, JOB_RECORD, JobRecord
from shardtrain.utils.errors import ShardtrainError

_RECENT_UPDATES = 100


class Lock(NamedTuple):
    # None if the file system cannot tell.
    is_held: bool | None
    # The last process to take it, as "process 12 on node3", and when it did.
    owner: str
    taken_at: float


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    # Why the settings are empty, if run.yaml is there but cannot be read.
    settings_problem: str | None
    recent: list[Row]
    checkpoints: dict[int, Path]
    best: Best | None
    lock: Lock | None
    record: JobRecord | None

    @staticmethod
    def read(folder: Path) -> "Run":
        try:
            if not folder.is_dir():
                raise ShardtrainError(f"{folder}: {'not a folder' if folder.exists() else 'no such folder'}")
            # The lock comes first. A job that ends meanwhile has then written its outcome, and is not taken for dead.
            lock, checkpoints = _probe_lock(folder / LOCK_FILE), checkpoints_in(folder)
            if not (lock or checkpoints or (folder / RUN_CONFIG).is_file() or (folder / METRICS).is_file()):
                raise ShardtrainError(f"{folder} is not a run's output_dir: it has no {RUN_CONFIG} or {METRICS}")
            recent = last_updates(folder / METRICS, _RECENT_UPDATES) if (folder / METRICS).is_file() else []
            settings, problem = _read_settings(folder / RUN_CONFIG)
            best = best_of(folder)
        except OSError as error:
            raise ShardtrainError(f"{error.filename or folder}: {error.strerror}") from error
        return Run(folder, settings, problem, recent, checkpoints, best, lock, JobRecord.read(folder))

    @property
    def label(self) -> str:
        name = self.settings.get("run_name")
        return f"{self.folder} ({name})" if isinstance(name, str) else str(self.folder)

    @property
    def step(self) -> int:
        return max([0, *self.checkpoints, *(int(row["step"]) for row in self.recent[-1:])])

    @property
    def total_steps(self) -> int | None:
        """The run's length, or None if it was given in epochs and there is no job record."""
        total = self.record.total_steps if self.record else self.settings.get("max_train_steps")
        return total if isinstance(total, int) and total > 0 else None

    @property
    def best_step(self) -> int | None:
        return next((step for step, path in self.checkpoints.items() if self.best and path == self.best.path), None)

    @cached_property
    def validations(self) -> dict[int, Path]:
        """The folder of each validation. Later ones are left from a job that was resumed at an earlier checkpoint."""
        return {step: folder for step, folder in validation_folders(self.folder).items() if step <= self.step}

    @cached_property
    def records(self) -> dict[int, Record]:
        return {step: record for step, folder in self.validations.items() if (record := Record.read(folder))}

    @property
    def has_finished(self) -> bool:
        return self.record is not None and self.record.state == FINISHED and not (self.lock and self.lock.is_held)

    @property
    def has_begun(self) -> bool:
        """Whether the job that last took the lock has come as far as training."""
        written = self.written_at(JOB_RECORD if self.record else RUN_CONFIG)
        return written is not None and (self.lock is None or written >= self.lock.taken_at)

    def written_at(self, name: str) -> float | None:
        with suppress(OSError):
            return (self.folder / name).stat().st_mtime
        return None


def _probe_lock(path: Path) -> Lock | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        is_held: bool | None = False
        try:
            # This only asks. Taking even a shared lock for a moment could refuse a job that is starting.
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            is_held = True if error.errno in (errno.EACCES, errno.EAGAIN) else None
        return Lock(is_held, file.read(300).decode(errors="replace").strip(), os.fstat(file.fileno()).st_mtime)


def _read_settings(path: Path) -> tuple[dict[str, Any], str | None]:
    """Read the file without checking it against this release's flags, or loading the plug-ins that it names."""
    try:
        node = compose_yaml(path) if path.is_file() else None
        settings = yaml.SafeLoader("").construct_document(node) if node else {}
    except ShardtrainError as error:
        return {}, str(error)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        return {}, f"{path}: not valid YAML: {error}"
    if not isinstance(settings, dict):
        return {}, f"{path}: not a mapping of settings"
    # shardtrain records no token, but the user may have added one.
    secret = {name for name, option in OPTIONS.items() if option.facts.secret}
    return {str(name): value for name, value in settings.items() if name not in secret}, None
