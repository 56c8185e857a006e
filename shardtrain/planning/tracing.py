"""This module runs the real models on fake tensors, which have shapes but no memory."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Batch
from shardtrain.data.buckets import Bucket
from shardtrain.data.fields import IMAGE, Field
from shardtrain.distributed.context_group import ContextGroup
from shardtrain.families.encoders import encode_batch
from shardtrain.methods.method import Blueprints, Method
from shardtrain.methods.update import run_passes
from shardtrain.planning.layout import Layout
from shardtrain.planning.meter import Meter
from shardtrain.planning.placement import placement_of
from shardtrain.planning.units import UnitName
from shardtrain.sharding.data_parallel import DataParallel, ForwardPass
from shardtrain.sharding.float8 import float8_layers
from shardtrain.sharding.loading import assign
from shardtrain.sharding.quantizing import quantized_layers
from shardtrain.sharding.transforms import apply_transforms
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.torch_internals import FakeTensorMode, in_backward_pass, tree_leaves

_CPU = torch.device("cpu")


class Stretch(NamedTuple):
    """This is a part of a pass in which one unit computes, or none."""

    unit: UnitName | None
    is_backward: bool
    # The most that is live, without the weights and their gradients.
    activation_bytes: int
    # The trained values whose gradients have been computed by its end.
    gradient_values: int


@dataclass(frozen=True)
class Trace:
    """This is one forward and backward pass of the whole models. It holds for any sharding."""

    stretches: list[Stretch]
    model_flops: int
    repeated_flops: int
    operations: int
    # What the rank sends to the others of its context group.
    context_bytes: int


class Tracer:
    """This traces copies of the blueprints, and leaves those as they are."""

    def __init__(self, method: Method, blueprints: Blueprints, config: TrainConfig, bucket: Bucket) -> None:
        self._method, self._family, self._blueprints, self._config = method, method.family, blueprints, config
        self._example = partial(method.family.example_batch, method.fields, bucket=bucket)

    def training_pass(
        self, units: list[UnitName], precomputed: Collection[str], recompute: str, size: int, context: int
    ) -> Trace:
        """Trace the first rank of a context group, which has the most tokens."""
        group = ContextGroup(context)
        with self._faked(self._blueprints, recompute, group if context > 1 else None) as models:
            batch = self._batch(models, size * (2 if self._config.with_prior_preservation else 1), precomputed)
            with _meter(models) as meter:
                _discount_recomputation(models, meter)
                recorder = _Recorder(models, units, meter)
                run_passes(self._method, models, [batch], recorder, _CPU)
        return Trace(recorder.stretches, meter.model_flops, meter.repeated_flops, meter.operations, group.sent_bytes)

    def forward_pass(self) -> None:
        """Compute the loss on one sample, only to see whether it raises."""
        batch = self._example(1)
        with self._faked(self._blueprints) as models, torch.no_grad():
            self._method.loss(models, batch, _CPU)

    def sampling_bytes(self) -> int:
        """Measure the activations of making one sample: a denoising step with guidance, then decoding."""
        with self._faked(self._blueprints) as models, torch.no_grad():
            batch = self._batch(models, 2, self._family.encoders)
            with _meter(models) as meter:
                self._method.loss(models, batch, _CPU)
                if IMAGE in batch.encoded:
                    self._family.codec.decode_one(models, batch.encoded[IMAGE])
        return meter.peak_bytes

    def encoding_bytes(self, field: Field) -> int:
        """Measure what the field's encoder makes of one sample."""
        encoders = self._family.encoders
        with self._faked(encoders[field.encoder or ""].models) as models, torch.no_grad():
            encoding = encode_batch(encoders, (field,), models, self._example(1), _CPU)[field.name]
        return sum(tensor.nbytes for tensor in tree_leaves(encoding))

    @contextmanager
    def _faked(
        self, names: Collection[str], recompute: str = "off", context: ContextGroup | None = None
    ) -> Iterator[dict[str, Any]]:
        models = {name: self._blueprints[name].copy().model for name in names}
        for name, model in models.items():
            placement = placement_of(
                name, model, self._family, self._config, Layout("none", False, recompute=recompute), context
            )
            apply_transforms(model, replace(placement, compile=False, shard_options={}))
            # In a run, the trained weights are cast for computing too.
            nn.Module.to(model, placement.frozen_dtype)
        with FakeTensorMode(allow_non_fake_inputs=True):
            for model in models.values():
                assign(model, lambda name, empty: torch.empty(empty.shape, dtype=empty.dtype), _CPU)
            yield models

    def _batch(self, models: dict[str, Any], size: int, precomputed: Collection[str]) -> Batch:
        batch, stored = self._example(size), tuple(f for f in self._method.fields if f.encoder in precomputed)
        with torch.no_grad():
            return batch._replace(encoded=encode_batch(self._family.encoders, stored, models, batch, _CPU))


def _meter(models: dict[str, Any]) -> Meter:
    return Meter(tensor for model in models.values() for tensor in (*model.parameters(), *model.buffers()))


def _discount_recomputation(models: dict[str, Any], meter: Meter) -> None:
    """The meter knows recomputation by gradients being enabled, which they are not inside these layers."""
    counts: list[int] = []

    def restore(*_: Any) -> None:
        before = counts.pop()
        if in_backward_pass():
            meter.model_flops = before

    for model in models.values():
        for layer in {*quantized_layers(model).values(), *float8_layers(model)}:
            layer.register_forward_pre_hook(lambda *_: counts.append(meter.model_flops))
            layer.register_forward_hook(restore, always_call=True)


class _Recorder(DataParallel):
    """This stands in for FSDP, and cuts a pass into stretches, at the points where FSDP would gather a unit."""

    def __init__(self, models: dict[str, Any], units: list[UnitName], meter: Meter) -> None:
        super().__init__(models)
        self.stretches: list[Stretch] = []
        self._meter = meter
        self._unit: UnitName | None = None
        self._is_backward = False
        self._gradient_values = 0
        self._callers: list[UnitName | None] = []
        self._reached: set[UnitName] = set()
        for unit in units:
            module = models[unit.component].get_submodule(unit.path)
            module.register_forward_pre_hook(partial(self._enter, unit))
            module.register_forward_hook(partial(self._leave, unit))
        for parameter in self.parameters.values():
            parameter.register_post_accumulate_grad_hook(self._drop_gradient)

    def take_gradients(self) -> dict[str, torch.Tensor]:
        """Each gradient was dropped as it came."""
        return {}

    def _run_pass(self, forward: ForwardPass, *, is_last: bool) -> None:
        forward().backward()
        self._move_to(None)

    def _move_to(self, unit: UnitName | None) -> None:
        note_progress()
        self.stretches.append(Stretch(self._unit, self._is_backward, self._meter.take_peak(), self._gradient_values))
        self._unit, self._is_backward = unit, in_backward_pass()

    def _enter(self, unit: UnitName, module: nn.Module, arguments: Any) -> None:
        if not in_backward_pass():
            self._callers.append(self._unit)
            self._move_to(unit)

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
