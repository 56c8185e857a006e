"""Running the real models on fake tensors, which have shapes but no memory."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.algorithms.on_policy import OnPolicy
from shardtrain.algorithms.passes import run_passes
from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Batch
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import IMAGE, picture_fields
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.distributed.context_group import ContextGroup
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import CAPTIONS
from shardtrain.methods.method import Blueprints
from shardtrain.methods.roles import by_role
from shardtrain.planning.layout import Layout
from shardtrain.planning.meter import Meter
from shardtrain.planning.placement import placement_of
from shardtrain.planning.units import UnitName
from shardtrain.sharding.data_parallel import DataParallel, ForwardPass, trained_parameters
from shardtrain.sharding.quantization.convert import quantized_layers
from shardtrain.sharding.quantization.float8 import float8_layers
from shardtrain.sharding.shards import trains
from shardtrain.sharding.transforms import apply_transforms
from shardtrain.sharding.weights.loading import assign
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.torch_internals import FakeTensorMode, in_backward_pass, tree_leaves, tree_map_only

_CPU, _PLAIN = torch.device("cpu"), Layout("none", False)
# Joining, clamping and scaling each make a new one.
_COPIES_OF_A_SAMPLE = 3


class Stretch(NamedTuple):
    """A part of a pass in which one unit computes, or none."""

    unit: UnitName | None
    is_backward: bool
    # The most that is live, without the weights and their gradients.
    activation_bytes: int
    # The trained values whose gradients have been computed by its end.
    gradient_values: int
    # Whether it begins a call of the unit.
    is_call: bool


@dataclass(frozen=True)
class Trace:
    """One forward and backward pass of the whole models. It holds for any sharding."""

    stretches: list[Stretch]
    model_flops: int
    repeated_flops: int
    operations: int
    # What the rank sends to the others of its context group.
    context_bytes: int = 0
    # The frozen encoders are traced apart, by their names, since they may be precomputed.
    encoders: Mapping[str, "Trace"] = field(default_factory=dict)
    # What they make of one sample, by field.
    encoding_bytes: Mapping[str, int] = field(default_factory=dict)
    # The images in the pass.
    size: int = 1

    @property
    def peak_bytes(self) -> int:
        return max(stretch.activation_bytes for stretch in self.stretches)

    def with_encoders(self, precomputed: Collection[str]) -> "Trace":
        """Return the pass as it runs: after each encoder that is not precomputed."""
        parts = [*(trace for name, trace in self.encoders.items() if name not in precomputed), self]
        return Trace(
            [stretch for part in parts for stretch in part.stretches],
            sum(part.model_flops for part in parts),
            self.repeated_flops,
            sum(part.operations for part in parts),
            self.context_bytes,
        )


class SamplingTrace(NamedTuple):
    """The most that is live in each part of making one sample, without the weights."""

    # Encoding what the pipeline is given, and a denoising step with guidance.
    denoising: int
    decoding: int
    decoding_in_tiles: int


class _Encoded(NamedTuple):
    # By field, as meta tensors.
    encodings: dict[str, Encoding]
    traces: dict[str, Trace]


class Tracer:
    """A tracer of copies of the blueprints. `bucket` is the one that takes the most memory."""

    def __init__(
        self, algorithm: Algorithm, blueprints: Blueprints, config: TrainConfig, bucket: Bucket, units: list[UnitName]
    ) -> None:
        self._algorithm, self._method, self._family = algorithm, algorithm.method, algorithm.family
        self._blueprints, self._config, self._bucket, self._units = blueprints, config, bucket, units
        encoders = self._family.encoders
        self._frozen = [
            name for name in encoders if not any(trains(blueprints[m].model) for m in encoders[name].models)
        ]
        self._encoded: dict[tuple[int, Bucket], _Encoded] = {}

    def training_pass(self, index: int, recompute: str, blocks: int | None, size: int, context: int) -> Trace:
        """Trace the first rank of a context group, which has the most tokens."""
        size *= 2 if self._config.with_prior_preservation else 1
        group, encoded = ContextGroup(context), self._encode(size, self._bucket)
        layout = Layout("none", False, recompute=recompute, recompute_blocks=blocks)
        phase = self._algorithm.distinct_phases()[index]
        with self._faked(self._blueprints, layout, group if context > 1 else None) as models:
            batch = self._batch(size, self._bucket)
            with _meter(models) as meter, self._method.acting_as(phase.role, models):
                _discount_recomputation(models, meter)
                recorder = _Recorder(models, by_role(trained_parameters(models))[phase.role], self._units, meter)
                run_passes(lambda batch: self._algorithm.loss(phase, models, batch, _CPU), [batch], recorder, _CPU)
                trace = recorder.trace()
        sizes = {name: _bytes(encoding) // size for name, encoding in encoded.encodings.items()}
        return replace(trace, context_bytes=group.sent_bytes, encoders=encoded.traces, encoding_bytes=sizes, size=size)

    def rollout_step(self, size: int, context: int) -> Trace:
        """Trace one denoising step of an on-policy algorithm's sampling."""
        algorithm, group = cast(OnPolicy, self._algorithm), ContextGroup(context)
        self._encode(size, self._bucket)
        with self._faked(self._blueprints, context=group if context > 1 else None) as models, torch.no_grad():
            batch = self._batch(size, self._bucket)
            with _meter(models) as meter:
                recorder, sent = _Recorder(models, {}, self._units, meter), self._method.to_device(models, batch, _CPU)
                algorithm.sample(algorithm.context(None, models, sent, Draws(batch.seeds, _CPU)), steps=1)
                return replace(recorder.trace(), context_bytes=group.sent_bytes)

    def forward_pass(self, bucket: Bucket) -> dict[str, int]:
        """Compute each loss on one sample, to see whether it raises. Return the size of each frozen encoding."""
        encoded = self._encode(1, bucket)
        with self._faked(self._blueprints) as models, torch.no_grad():
            for phase in self._algorithm.distinct_phases():
                self._algorithm.loss(phase, models, self._batch(1, bucket), _CPU)
        return {name: _bytes(encoding) for name, encoding in encoded.encodings.items()}

    def sampling(self, bucket: Bucket) -> SamplingTrace:
        """Trace the making of one sample."""
        family, fields, size = self._family, self._method.fields, 1 + self._family.guides_in_one_batch
        # The pipeline encodes the pictures that it is given, and the prompt unless it is given embeddings.
        running = {field.encoder for field in picture_fields(fields) if field.pipeline_argument}
        running |= set() if family.takes_embeddings else {CAPTIONS}
        peaks = [
            trace.peak_bytes // size for name, trace in self._encode(size, bucket).traces.items() if name in running
        ]
        with self._faked(self._blueprints) as models, torch.no_grad():
            batch = self._batch(size, bucket)
            batch = batch._replace(encoded=encode_batch(family.encoders, fields, models, batch, _CPU))
            with _meter(models, batch) as meter:
                self._method.loss(models, batch, _CPU)
            denoising = meter.peak_bytes + _bytes([value for name, value in batch.encoded.items() if name != IMAGE])
            return SamplingTrace(max([denoising, *peaks]), *self._decoding(models, batch.encoded[IMAGE], bucket))

    def _decoding(self, models: dict[str, Any], encoding: Encoding, bucket: Bucket) -> tuple[int, int]:
        """Measure decoding whole, and in tiles. Tracing each tile would take minutes, so one stands for all."""
        codec = self._family.codec
        with _meter(models, encoding) as meter:
            sample = codec.decode_one(models, encoding).nbytes
        whole, tile = max(meter.peak_bytes, _COPIES_OF_A_SAMPLE * sample), codec.tile_side(models)
        if not tile or tile >= max(bucket.size):
            return whole, whole
        corner = {part: value[..., : tile // codec.scale, : tile // codec.scale] for part, value in encoding.items()}
        with _meter(models, encoding) as meter:
            codec.decode_one(models, corner)
        # Tiles overlap by a quarter, and all are kept until they are blended.
        covered = [sum(min(tile, side - start) for start in range(0, side, tile * 3 // 4)) for side in bucket.size]
        tiles = sample * math.prod(covered) // math.prod(bucket.size)
        return whole, min(whole, tiles + max(meter.peak_bytes, _COPIES_OF_A_SAMPLE * sample))

    def encoding_bytes(self, name: str, bucket: Bucket) -> int:
        """Measure what a frozen encoder makes of one sample's field."""
        return _bytes(self._encode(1, bucket).encodings[name])

    def _encode(self, size: int, bucket: Bucket) -> _Encoded:
        """Trace the frozen encoders, unless that has been done for such a batch."""
        if (size, bucket) not in self._encoded:
            encoded = _Encoded({}, {})
            for name in self._frozen:
                own, encoded.traces[name] = self._run_encoder(name, size, bucket)
                encoded.encodings.update(_empty_like(own, "meta"))
            self._encoded[size, bucket] = encoded
        return self._encoded[size, bucket]

    def encoder_peak(self, name: str, size: int) -> int:
        """Measure the most that is live while a frozen encoder works on a batch, without its weights."""
        return self._run_encoder(name, size, self._bucket)[1].peak_bytes

    def _run_encoder(self, name: str, size: int, bucket: Bucket) -> tuple[dict[str, Encoding], Trace]:
        encoders, fields = self._family.encoders, self._method.fields
        with self._faked(encoders[name].models) as models, torch.no_grad():
            batch = self._family.example_batch(fields, size, bucket)
            with _meter(models) as meter:
                recorder = _Recorder(models, {}, self._units, meter)
                own = encode_batch(encoders, tuple(f for f in fields if f.encoder == name), models, batch, _CPU)
                return own, recorder.trace()

    def _batch(self, size: int, bucket: Bucket) -> Batch:
        batch = self._family.example_batch(self._method.fields, size, bucket)
        return batch._replace(encoded=_empty_like(self._encoded[size, bucket].encodings, "cpu"))

    @contextmanager
    def _faked(
        self, names: Collection[str], layout: Layout = _PLAIN, context: ContextGroup | None = None
    ) -> Iterator[dict[str, Any]]:
        models = {name: self._blueprints[name].copy().model for name in names}
        for name, model in models.items():
            placement = placement_of(name, model, self._family, self._config, layout, context)
            apply_transforms(model, replace(placement, compile=False, padding_mask=None, shard_options={}))
            # In a run, the trained weights are cast for computing too.
            nn.Module.to(model, placement.frozen_dtype)
        with FakeTensorMode(allow_non_fake_inputs=True):
            for model in models.values():
                assign(model, lambda name, empty: torch.empty(empty.shape, dtype=empty.dtype), _CPU)
            yield models


def _empty_like(tree: Any, device: str) -> Any:
    return tree_map_only(torch.Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device=device), tree)


def _bytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(tree))


def _meter(models: dict[str, Any], inputs: Any = ()) -> Meter:
    weights = [tensor for model in models.values() for tensor in (*model.parameters(), *model.buffers())]
    return Meter([*weights, *(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))])


def _discount_recomputation(models: dict[str, Any], meter: Meter) -> None:
    """Keep recomputed layers out of the model's FLOPs, where they disable gradients and so mislead the meter."""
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
    """A stand-in for FSDP, which cuts a pass into stretches at the points where FSDP would gather a unit."""

    def __init__(self, models: dict[str, Any], trained: dict[str, Any], units: list[UnitName], meter: Meter) -> None:
        super().__init__(models, trained)
        self._stretches: list[Stretch] = []
        self._meter = meter
        self._unit: UnitName | None = None
        self._is_backward = self._is_call = False
        self._gradient_values = 0
        self._callers: list[UnitName | None] = []
        self._reached: set[UnitName] = set()
        for unit in (unit for unit in units if unit.component in models):
            module = models[unit.component].get_submodule(unit.path)
            module.register_forward_pre_hook(partial(self._enter, unit))
            module.register_forward_hook(partial(self._leave, unit))
        for parameter in self.parameters.values():
            parameter.register_post_accumulate_grad_hook(self._drop_gradient)

    def trace(self) -> Trace:
        """End the last stretch, and return what was recorded."""
        self._move_to(None)
        return Trace(self._stretches, self._meter.model_flops, self._meter.repeated_flops, self._meter.operations)

    def take_gradients(self) -> dict[str, torch.Tensor]:
        """Return nothing, since each gradient was dropped as it came."""
        return {}

    def _run_pass(self, forward: ForwardPass, *, is_last: bool) -> None:
        forward().backward()

    def _move_to(self, unit: UnitName | None, *, is_call: bool = False) -> None:
        note_progress()
        peak = self._meter.take_peak()
        self._stretches.append(Stretch(self._unit, self._is_backward, peak, self._gradient_values, self._is_call))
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
