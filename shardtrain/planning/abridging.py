"""Extending traces of a few blocks to a model's real depth, and those of short clips to the real length."""

from collections.abc import Collection
from copy import deepcopy
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from shardtrain.planning.stretches import Stretch, Trace
from shardtrain.planning.units import UnitName
from shardtrain.sharding.fsdp.policies import innermost_blocks
from shardtrain.utils.torch_internals import tree_leaves, tree_map_only

# A video VAE works on one latent frame after another, and has all that it carries along by the third.
SHORT_CLIPS = (3, 4)


class Gap(NamedTuple):
    """Blocks that a trace leaves out. They compute just as the one before them does."""

    before: UnitName
    skipped: list[UnitName]
    after: UnitName

    def hides(self, unit: UnitName) -> bool:
        return any(block.encloses(unit) for block in self.skipped)


class Abridgement:
    """A model's gaps. A UNet has none, since its own lists hold stages that differ."""

    def __init__(
        self, component: str, model: nn.Module, units: Collection[UnitName], recomputed: int | None, least: int
    ) -> None:
        """Find the gaps. The first `recomputed` blocks differ from the rest, and `least` is a ControlNet's depth."""
        self._model = model
        names = {block: UnitName(component, path) for path, block in model.named_modules()}
        self._recomputed = {names[block] for block in innermost_blocks(model)[:recomputed]} if recomputed else set()
        units = set(units)

        def kind(block: nn.Module) -> object:
            # A trace is cut at units, so it cannot repeat a block that holds none.
            if units.isdisjoint(map(names.get, block.modules())):
                return block
            shapes = [(name, each.shape, each.dtype, each.requires_grad) for name, each in block.named_parameters()]
            return type(block), shapes, names[block] in self._recomputed

        # The first block and the last differ in which gradients they compute. Under a ControlNet, so does the second.
        first = max(3, least - 1) if least else 2
        self.gaps = []
        for stack in _stacks(model):
            for _, alike in groupby(stack, kind):
                run = [names[block] for block in alike]
                self.gaps += [Gap(run[first - 1], run[first:-1], run[-1])] if run[first:-1] else []
        self._skipped = {block for gap in self.gaps for block in gap.skipped}

    @property
    def recomputed(self) -> int:
        """How many of the remaining blocks are recomputed."""
        return len(self._recomputed - self._skipped)

    def model(self) -> Any:
        """Copy the skeleton without the gaps. The other blocks keep their names."""
        shared: dict[int, Any] = {id(buffer): buffer.detach() for buffer in self._model.buffers()}
        shared |= {id(self._model.get_submodule(unit.path)): None for unit in self._skipped}
        model = deepcopy(self._model, shared)
        for unit in self._skipped:
            stack, _, index = unit.path.rpartition(".")
            delattr(model.get_submodule(stack), index)
        return model


def depth(model: nn.Module) -> int:
    return max(map(len, _stacks(model)), default=0)


def _stacks(model: nn.Module) -> list[nn.ModuleList]:
    modules = model.modules() if isinstance(model, PreTrainedModel) else model.children()
    return [module for module in modules if isinstance(module, nn.ModuleList)]


def extended(stretches: list[Stretch], gaps: list[Gap]) -> list[Stretch]:
    """Fill each gap with copies of what the block before it did."""
    for gap in gaps:
        stretches = _filled(stretches, gap)
    return stretches


def _filled(stretches: list[Stretch], gap: Gap) -> list[Stretch]:
    """On the way forward, let each copy keep as much more as the block did. The backward pass frees just that."""
    result: list[Stretch] = []
    # Where the current visit of the block began, and what each visit keeps that has had no backward pass.
    start, kept = None, list[int]()
    activations = gradients = 0
    for stretch in stretches:
        is_inside = stretch.unit is not None and gap.before.encloses(stretch.unit)
        goes_on = stretch.unit is not None and gap.after.encloses(stretch.unit)
        if start is None:
            start = len(result) if is_inside else None
        elif not is_inside if result[start].is_backward else goes_on:
            visit, blocks = result[start:], [gap.before, *gap.skipped]
            computed = visit[-1].gradient_values - result[start - 1].gradient_values
            if visit[0].is_backward:
                growth, blocks = -kept.pop(), blocks[::-1]
            elif growth := stretch.start_bytes + activations - visit[0].start_bytes:
                kept.append(growth)
            result[start:] = [
                _shifted(_moved(each, gap.before, block), count * growth, count * computed)
                for count, block in enumerate(blocks)
                for each in visit
            ]
            activations += len(gap.skipped) * growth
            gradients += len(gap.skipped) * computed
            start = None
        result.append(_shifted(stretch, activations, gradients))
    # An encoder may keep each layer's result to the end, but a training pass that did would be overestimated.
    if start is not None or (kept and any(stretch.is_backward for stretch in stretches)):
        raise ValueError(f"{gap.before.path} does not stand for the blocks after it")
    return result


def _moved(stretch: Stretch, origin: UnitName, block: UnitName) -> Stretch:
    if not (stretch.unit and origin.encloses(stretch.unit)):
        return stretch
    return stretch._replace(unit=block._replace(path=block.path + stretch.unit.path.removeprefix(origin.path)))


def _shifted(stretch: Stretch, activations: int, gradients: int) -> Stretch:
    return stretch._replace(
        start_bytes=stretch.start_bytes + activations,
        activation_bytes=stretch.activation_bytes + activations,
        gradient_values=stretch.gradient_values + gradients,
    )


def lengthened(short: int, longer: int, latent_frames: int) -> int:
    """Extend what was counted for each of the `SHORT_CLIPS` along a line."""
    return longer + (longer - short) * (latent_frames - SHORT_CLIPS[-1])


def lengthened_trace(short: Trace, longer: Trace, latent_frames: int) -> Trace:
    """Add one stretch for all of the later frames."""
    peak = lengthened(short.peak_bytes, longer.peak_bytes, latent_frames)
    flops = lengthened(short.model_flops, longer.model_flops, latent_frames) - longer.model_flops
    operations = lengthened(short.operations, longer.operations, latent_frames) - longer.operations
    return Trace([*longer.stretches, Stretch(None, False, peak, peak, 0, False, flops, 0, operations, 0)])


def lengthened_tensors(short: Any, longer: Any, latent_frames: int) -> Any:
    earlier = iter(tree_leaves(short))

    def lengthen(tensor: torch.Tensor) -> torch.Tensor:
        sides = zip(next(earlier).shape, tensor.shape, strict=True)
        return tensor.new_empty([lengthened(*side, latent_frames) for side in sides])

    return tree_map_only(torch.Tensor, lengthen, longer)
