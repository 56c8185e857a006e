"""Lists of parameters that an optimizer steps together, so that the host launches a few kernels for many tensors."""

import math
from collections.abc import Iterable

import torch

from shardtrain.optim.optimizer import Parameter

# A list's temporaries are the size of its gradients. It has at most this many values, or this share of all of them.
_MOST_VALUES, _MOST_SHARE = 64 << 20, 1 / 6


class ParameterList(list[Parameter]):
    """Parameters, with their tensors as lists."""

    @property
    def shards(self) -> list[torch.Tensor]:
        return [each.shard for each in self]

    @property
    def gradients(self) -> list[torch.Tensor]:
        return [each.gradient for each in self]

    def state(self, key: str) -> list[torch.Tensor]:
        return [each.state[key] for each in self]

    @staticmethod
    def by_group(parameters: Iterable[Parameter]) -> "list[ParameterList]":
        groups: dict[int, ParameterList] = {}
        for each in parameters:
            groups.setdefault(id(each.group), ParameterList()).append(each)
        return list(groups.values())


def in_lists(
    parameters: list[Parameter], *, by_shape: bool = False, whole_on: int | None = None
) -> list[ParameterList]:
    """Divide parameters by their groups, and by their shapes if asked. All ranks of a shard group get the same lists.

    `whole_on` is the size of a shard group whose ranks each put a list together. There are then that many lists of
    each kind where possible, and none is large.
    """
    kinds: dict[object, list[Parameter]] = {}
    for each in parameters:
        kinds.setdefault((id(each.group), by_shape and each.whole_shape), []).append(each)
    most, lists = max(_MOST_VALUES, 0 if whole_on else _values(parameters) * _MOST_SHARE), []
    for members in kinds.values():
        limit = filled = min(most, math.ceil(_values(members) / (whole_on or 1)))
        for each in members:
            if filled >= limit:
                lists.append(ParameterList())
                filled = 0
            lists[-1].append(each)
            filled += each.whole_shape.numel()
    return lists


def _values(parameters: Iterable[Parameter]) -> int:
    return sum(each.whole_shape.numel() for each in parameters)
