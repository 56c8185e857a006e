"""A run's settings, resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from shardtrain.config.groups.control import ControlSettings, ControlValidationSettings
from shardtrain.config.groups.data import DataSettings, DreamBoothSettings
from shardtrain.config.groups.model import ModelSettings
from shardtrain.config.groups.output import CheckpointSettings, ReportingSettings, ValidationSettings
from shardtrain.config.groups.training import EmaSettings, LayoutSettings, OptimizationSettings
from shardtrain.utils.errors import ShardtrainError

Group = TypeVar("Group")
# Which files count as samples. Checkpoints record it, and a resumed run keeps its own. See docs/limits.md.
READING_VERSION = 2


@dataclass(frozen=True)
class TrainConfig(
    # A dataclass takes its bases' fields from last to first.
    ReportingSettings,
    ControlValidationSettings,
    ValidationSettings,
    CheckpointSettings,
    LayoutSettings,
    EmaSettings,
    OptimizationSettings,
    DreamBoothSettings,
    ControlSettings,
    DataSettings,
    ModelSettings,
):
    """The settings that every run has. Their defaults are those of diffusers' train_controlnet.py."""

    # The settings of this run's family, method and optimizer.
    groups: tuple[Any, ...] = field(default=(), kw_only=True)
    # What the user set, by a flag or in a config, whatever its value. It may hold a token.
    given: Mapping[str, Any] = field(default_factory=dict, kw_only=True, repr=False, compare=False)
    reading_version: int = field(default=READING_VERSION, kw_only=True)

    def of(self, group: type[Group]) -> Group:
        """Return the values of a settings dataclass that one of this run's components owns."""
        for values in self.groups:
            if type(values) is group:
                return values
        raise ShardtrainError(f"{group.__name__} is not among the `settings_groups` of this run's components")

    def flat(self) -> dict[str, Any]:
        """Return every setting of this run by its flag's name."""
        return {
            each.name: getattr(part, each.name)
            for part in (self, *self.groups)
            for each in fields(part)
            if each.metadata
        }

    @property
    def bucket_sizes(self) -> tuple[tuple[int, int], ...]:
        """The widths and heights of --bucket_list."""
        pairs = [pair.split(",") for pair in (self.bucket_list or "").split(";") if pair.strip()]
        return tuple((int(width), int(height)) for height, width in pairs) if self.aspect_ratio_buckets else ()

    @property
    def wants_cuda_graphs(self) -> bool:
        """Whether to try graphs. `auto` does not, until they have passed on a real GPU."""
        return self.cuda_graphs == "on"

    @property
    def stop_path(self) -> Path:
        return Path(self.stop_file or Path(self.output_dir, "STOP"))


def group_from(group: type[Group], settings: Mapping[str, Any]) -> Group:
    """Fill a settings dataclass with those of `settings` that are its own."""
    return group(**{each.name: settings[each.name] for each in fields(group) if each.name in settings})  # type: ignore[arg-type]
