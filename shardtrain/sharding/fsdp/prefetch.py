"""Telling FSDP which unit comes next, so that its all-gather overlaps the computation before it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardtrain.sharding.shards import trains
from shardtrain.utils.torch_internals import tree_any_only


@contextmanager
def learning_prefetch_order(models: Iterable[nn.Module]) -> Iterator[None]:
    """Watch one forward pass through `models`, and prefetch in that order from then on.

    Left alone, FSDP does not look across models, and in the backward pass it gathers a frozen unit that no
    gradient will reach.
    """
    owners: dict[Any, nn.Module] = {
        unit: model for model in models for unit in model.modules() if isinstance(unit, FSDPModule)
    }
    entered: dict[Any, None] = {}
    left_with_gradient: dict[Any, None] = {}

    def on_leaving(unit: nn.Module, arguments: Any, output: Any) -> None:
        if tree_any_only(torch.Tensor, lambda tensor: tensor.requires_grad, output):
            left_with_gradient.setdefault(unit)

    with ExitStack() as stack:
        for unit in owners:
            stack.enter_context(unit.register_forward_pre_hook(lambda unit, arguments: entered.setdefault(unit)))
            stack.enter_context(unit.register_forward_hook(on_leaving))
        yield

    for unit, following in pairwise(entered):
        # A trained model's gathers must wait for the optimizer, which only its own forward pass ensures.
        if owners[unit] is owners[following] or not trains(owners[following]):
            unit.set_modules_to_forward_prefetch([following])
    for model in set(owners.values()):
        _prefetch_backward([unit for unit in left_with_gradient if owners[unit] is model], model)


def _prefetch_backward(left: list[Any], model: nn.Module) -> None:
    """Set the backward prefetching of the units in `left`, given in the order that their forward passes ended.

    A stage is fetched together with its last inner unit. FSDP prefetches once for each of a unit's outputs, so a
    stage that asked for that one itself would ask again when it was done with.
    """
    upcoming: list[Any] = []
    for unit in left:
        is_stage = bool(upcoming) and unit is not model and upcoming[0] in unit.modules()
        # A unit with nothing to fetch names itself, since an empty list would mean FSDP's own guess.
        unit.set_modules_to_backward_prefetch(upcoming if upcoming and not is_stage else [unit])
        upcoming = [unit, *upcoming] if is_stage else [unit]
