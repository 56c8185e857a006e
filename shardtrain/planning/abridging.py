"""Tracing only the ends of each stack of alike blocks, and extending that to the real depth."""

from collections.abc import Collection
from copy import deepcopy
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from shardtrain.planning.stretches import Stretch
from shardtrain.planning.units import UnitName
from shardtrain.sharding.fsdp.policies import innermost_blocks

# The first block of a stack and the last differ from the others in which gradients they compute.
_KEPT_AT_EACH_END = 2


class Gap(NamedTuple):
    """Blocks that a trace leaves out, and their neighbours, which compute just as they do."""

    before: UnitName
    skipped: list[UnitName]
    after: UnitName


class Abridgement:
    """A model's gaps. A UNet has none, since its own lists hold stages that differ."""

    def __init__(
        self, component: str, model: nn.Module, units: Collection[UnitName], recomputed: int | None, least: int
    ) -> None:
        """Find the gaps, where the first `recomputed` blocks differ from the rest. A stack keeps `least` blocks."""
        self._model = model
        names = {block: UnitName(component, path) for path, block in model.named_modules()}
        blocks = innermost_blocks(model)
        self._recomputed = [names[block] for block in blocks[:recomputed]]
        # A trace is cut at units, so it can repeat no other block.
        repeatable = {block for block in blocks if names[block] in units}

        def kind(block: nn.Module) -> object:
            shapes = [(name, each.shape, each.dtype, each.requires_grad) for name, each in block.named_parameters()]
            return (type(block), shapes, names[block] in self._recomputed) if block in repeatable else block

        self.gaps = []
        for stack in _stacks(model):
            for _, alike in groupby(stack, kind):
                run = [names[block] for block in alike]
                first, end = _KEPT_AT_EACH_END, len(run) - max(_KEPT_AT_EACH_END, least - _KEPT_AT_EACH_END)
                self.gaps += [Gap(run[first - 1], run[first:end], run[end])] if first < end else []
        self.skipped = {unit for gap in self.gaps for unit in gap.skipped}

    @property
    def recomputed(self) -> int:
        """How many of the remaining blocks are recomputed."""
        return len(set(self._recomputed) - self.skipped)

    def model(self) -> Any:
        """Copy the skeleton without the gaps. The other blocks keep their names."""
        shared: dict[int, Any] = {id(buffer): buffer.detach() for buffer in self._model.buffers()}
        shared |= {id(self._model.get_submodule(unit.path)): None for unit in self.skipped}
        model = deepcopy(self._model, shared)
        for unit in self.skipped:
            stack, _, index = unit.path.rpartition(".")
            delattr(model.get_submodule(stack), index)
        return model


def depth(model: nn.Module) -> int:
    return max(map(len, _stacks(model)), default=0)


def _stacks(model: nn.Module) -> list[nn.ModuleList]:
    modules = model.modules() if isinstance(model, PreTrainedModel) else model.children()
    return [module for module in modules if isinstance(module, nn.ModuleList)]


def extended(stretches: list[Stretch], gaps: list[Gap]) -> list[Stretch]:
    """Fill each gap with copies of what happened between its neighbours.

    On the way forward, each copy keeps as much more as its model did. The backward pass frees just that.
    """
    result: list[Stretch] = []
    kept: dict[UnitName, list[int]] = {gap.before: [] for gap in gaps}
    activations = gradients = 0
    for stretch in stretches:
        for before, skipped, after in gaps:
            if stretch.is_call and stretch.unit == after:
                period = _since(before, result)
                growth = stretch.activation_bytes + activations - period[0].activation_bytes
                kept[before] += [growth] if growth else []
            elif stretch.is_backward and stretch.unit == before:
                period, growth, skipped = _since(after, result), -kept[before].pop(), skipped[::-1]
            else:
                continue
            computed = stretch.gradient_values + gradients - period[0].gradient_values
            for count, unit in enumerate(skipped, start=1):
                copies = [period[0]._replace(unit=unit), *period[1:]]
                result += [_shifted(each, count * growth, count * computed) for each in copies]
            activations, gradients = activations + len(skipped) * growth, gradients + len(skipped) * computed
        result.append(_shifted(stretch, activations, gradients))
    # An encoder may keep each layer's result to the end, but a training pass that did would be overestimated.
    if activations and any(stretch.is_backward for stretch in stretches):
        raise ValueError("the blocks keep memory that no backward pass through them frees")
    return result


def _since(unit: UnitName, stretches: list[Stretch]) -> list[Stretch]:
    return stretches[max(index for index, stretch in enumerate(stretches) if stretch.unit == unit) :]


def _shifted(stretch: Stretch, activations: int, gradients: int) -> Stretch:
    return stretch._replace(
        activation_bytes=stretch.activation_bytes + activations, gradient_values=stretch.gradient_values + gradients
    )
