"""Roles, which are versions of the denoisers, each with its own values of the weights that the method trains.

What a role has of its own is named after the model's, with "<role>:" before one part: "critic:unet" is a copy of a
component, and "unet.mid.lora_A.critic:default.weight" is in a further adapter. Checkpoints store these names.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

# The role that every run has. It is validated, averaged by --use_ema, and exported.
MODEL = "model"
_PREFIX = re.compile(r"(\w+):")


@dataclass(frozen=True)
class Role:
    name: str


@dataclass(frozen=True)
class FrozenRole(Role):
    """The model as the run began. Beside a new LoRA, it takes no memory."""


@dataclass(frozen=True)
class TrainedRole(Role):
    """A second model that trains, with an optimizer of its own. None stands for the run's setting."""

    learning_rate: float | None = None
    lr_scheduler: str | None = None


@dataclass(frozen=True)
class AveragedRole(Role):
    """A moving average of the model. After each update, it keeps the share `decay(finished updates)` of itself."""

    decay: Callable[[int], float]


def name_in(role: str, name: str) -> str:
    """Return what a role calls its own copy of a component or an adapter."""
    return name if role == MODEL else f"{role}:{name}"


def role_of(name: str) -> str:
    """Return the role that owns a component or a tensor."""
    return match[1] if (match := _PREFIX.search(name)) else MODEL


def original(name: str) -> str:
    """Return the name of the model's component or tensor that a role's is a copy of."""
    return _PREFIX.sub("", name)


def by_role(named: Mapping[str, T]) -> dict[str, dict[str, T]]:
    groups: dict[str, dict[str, T]] = {}
    for name, value in named.items():
        groups.setdefault(role_of(name), {})[name] = value
    return groups
