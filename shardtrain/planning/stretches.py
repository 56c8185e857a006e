"""A pass as a list of stretches, and their recording."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardtrain.distributed.context_group import ContextGroup
from shardtrain.planning.meter import Meter
from shardtrain.planning.units import UnitName
from shardtrain.sharding.data_parallel import DataParallel, ForwardPass
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.torch_internals import in_backward_pass, tree_leaves


class Stretch(NamedTuple):
    """A part of a pass in which one unit computes, or none."""

    unit: UnitName | None
    is_backward: bool
    # What is live as it begins, and the most that is, without the weights and their gradients.
    start_bytes: int
    activation_bytes: int
    # The trained values whose gradients have been computed by its end.
    gradient_values: int
    # Whether it begins a call of the unit.
    is_call: bool
    model_flops: int
    repeated_flops: int
    operations: int
    # What the rank sends to the others of its context group.
    context_bytes: int


@dataclass(frozen=True)
class Trace:
    """One forward and backward pass of the whole models. It holds for any sharding."""

    stretches: list[Stretch]
    # The frozen encoders are traced apart, by their names, since they may be precomputed.
    encoders: Mapping[str, "Trace"] = field(default_factory=dict)
    # What they make of one sample, by field.
    encoding_bytes: Mapping[str, int] = field(default_factory=dict)
    # The images in the pass.
    size: int = 1

    @property
    def peak_bytes(self) -> int:
        return max(stretch.activation_bytes for stretch in self.stretches)

    @property
    def model_flops(self) -> int:
        return sum(stretch.model_flops for stretch in self.stretches)

    @property
    def repeated_flops(self) -> int:
        return sum(stretch.repeated_flops for stretch in self.stretches)

    @property
    def operations(self) -> int:
        return sum(stretch.operations for stretch in self.stretches)

    @property
    def context_bytes(self) -> int:
        return sum(stretch.context_bytes for stretch in self.stretches)

    def with_encoders(self, precomputed: Collection[str]) -> "Trace":
        """Return the pass as it runs: after each encoder that is not precomputed."""
        parts = [*(trace for name, trace in self.encoders.items() if name not in precomputed), self]
        return Trace([stretch for part in parts for stretch in part.stretches])


class Recorder(DataParallel):
    """A stand-in for FSDP, which cuts a pass into stretches at the points where FSDP would gather a unit."""

    def __init__(
        self,
        models: dict[str, Any],
        trained: dict[str, Any],
        units: list[UnitName],
        meter: Meter,
        group: ContextGroup | None = None,
    ) -> None:
        super().__init__(models, trained)
        self._stretches: list[Stretch] = []
        self._meter, self._group = meter, group
        self._counted = (0, 0, 0, 0)
        self._unit: UnitName | None = None
        self._is_backward = self._is_call = False
        self._gradient_values = self._start_bytes = 0
        self._callers: list[UnitName | None] = []
        self._reached: set[UnitName] = set()
        self._training: set[UnitName] = set()
        trained_ids = set(map(id, trained.values()))
        for unit in (unit for unit in units if unit.component in models):
            module = models[unit.component].get_submodule(unit.path)
            if unit.path and not trained_ids.isdisjoint(map(id, module.parameters())):
                self._training.add(unit)
            module.register_forward_pre_hook(partial(self._enter, unit))
            module.register_forward_hook(partial(self._leave, unit))
        for parameter in self.parameters.values():
            parameter.register_post_accumulate_grad_hook(self._drop_gradient)

    def stretches(self) -> list[Stretch]:
        """End the last stretch, and return all."""
        self._move_to(None)
        return self._stretches

    @property
    def without_gradients(self) -> set[UnitName]:
        """The units inside the models that have trained weights, and that no backward pass has reached."""
        return self._training - self._reached

    def take_gradients(self) -> dict[str, torch.Tensor]:
        """Return nothing, since each gradient was dropped as it came."""
        return {}

    def _run_pass(self, forward: ForwardPass, *, is_last: bool) -> None:
        forward().backward()

    def _move_to(self, unit: UnitName | None, *, is_call: bool = False) -> None:
        note_progress()
        meter, sent = self._meter, self._group.sent_bytes if self._group else 0
        earlier, self._counted = self._counted, (meter.model_flops, meter.repeated_flops, meter.operations, sent)
        work = (count - before for count, before in zip(self._counted, earlier, strict=True))
        live = self._start_bytes, meter.take_peak()
        self._stretches.append(
            Stretch(self._unit, self._is_backward, *live, self._gradient_values, self._is_call, *work)
        )
        self._start_bytes = meter.live_bytes
        self._unit, self._is_backward, self._is_call = unit, in_backward_pass(), is_call

    def _enter(self, unit: UnitName, module: nn.Module, arguments: Any) -> None:
        if not in_backward_pass():
            self._callers.append(self._unit)
            self._move_to(unit, is_call=True)

    def _leave(self, unit: UnitName, module: nn.Module, arguments: Any, output: Any) -> None:
        if not in_backward_pass():
            self._move_to(self._callers.pop())
            for tensor in tree_leaves(output):
                if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                    tensor.register_hook(partial(self._reach, unit))

    def _reach(self, unit: UnitName, gradient: torch.Tensor) -> None:
        # A stage's output is also that of its last block, which is the one that computes next.
        is_around = self._is_backward and self._unit is not None and unit.encloses(self._unit)
        if unit not in self._reached and not is_around:
            self._move_to(unit)
        self._reached.add(unit)

    def _drop_gradient(self, parameter: torch.Tensor) -> None:
        self._gradient_values += parameter.numel()
        parameter.grad = None
