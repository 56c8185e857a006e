"""The base class of metrics. docs/plugins.md shows how to add one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, ClassVar, Literal, Protocol

import torch

from shardtrain.algorithms.rewards import Media
from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig

# A value, and its standard error if it has one.
Estimate = tuple[float, float | None]


class Asked(Protocol):
    """What a sample was made from. A picture of the data has neither a prompt nor pictures."""

    @property
    def prompt(self) -> str: ...

    @property
    def pictures(self) -> Mapping[str, Any]:
        """The conditions, by the names of the pipeline's arguments."""

    @property
    def transform(self) -> tuple[str, str] | None:
        """The argument that a conditioning transform has made, and the name of that transform."""


class Metric(Component, ABC):
    higher_is_better: ClassVar[bool]
    # The pictures of the data that are measured too, for `summarize`.
    compares_with: ClassVar[Literal["held_out", "training"] | None] = None
    # The fewest samples, and held-out pictures, that give a score.
    fewest: ClassVar[int] = 1

    def __init__(self, config: TrainConfig) -> None:
        self._config = config

    def check_cases(self, cases: Sequence[Asked]) -> None:
        """Raise if the samples of these cases could not be scored."""

    def memory_bytes(self) -> int:
        """Return what the metric takes on each device, without loading anything."""
        return 0

    def check_files(self) -> None:
        """Find what `load` will need, or raise. A run calls this before any long work, and a plan never does."""

    def load(self, device: torch.device) -> None:
        """Load what `measure` needs. Each rank has its own copy."""

    @abstractmethod
    def measure(self, sample: Media, case: Asked) -> Any:
        """Return a sample's number, or what else `summarize` takes."""

    def summarize(self, measures: Sequence[Any], references: Sequence[Any]) -> Estimate:
        """Combine the measures of all samples with those of the pictures that `compares_with` names."""
        return mean_with_error(measures)

    def closest(self, measures: Sequence[Any], references: Sequence[Any]) -> list[tuple[int, float]]:
        """Return each sample's closest reference, by its place and with its closeness, if those are to be shown."""
        return []


def mean_with_error(numbers: Sequence[Any]) -> Estimate:
    values = [float(number) for number in numbers]
    has_error = len(values) > 1 and all(map(math.isfinite, values))
    return fmean(values), stdev(values) / math.sqrt(len(values)) if has_error else None
