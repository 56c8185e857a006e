"""A layout's predicted memory and traffic, for both `auto` and `shardtrain plan`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.encodings.batching import encoding_batch
from shardtrain.data.fields import IMAGE, Field, PictureField, ReferenceField, picture_fields
from shardtrain.families.base.family import CAPTIONS
from shardtrain.planning.candidates import candidates
from shardtrain.planning.footprint import Footprint, footprint
from shardtrain.planning.job import Cluster, Job
from shardtrain.planning.layout import Layout
from shardtrain.planning.placement import graph_obstacle, uses_fsdp
from shardtrain.planning.stretches import Stretch, Trace
from shardtrain.planning.traces import Request, Traces, sampling_request, training_request
from shardtrain.planning.tracing import SamplingTrace
from shardtrain.planning.units import UnitName, Units, UnitSize
from shardtrain.sharding.fsdp.policies import innermost_blocks
from shardtrain.sharding.quantization.convert import quantized_layers
from shardtrain.sharding.quantization.float8 import frozen_float8_layers
from shardtrain.sharding.replicas.replicated import BUCKET_BYTES

Sizes = dict[UnitName, UnitSize]
_BYTES_A_PIXEL = 12


class Traffic(NamedTuple):
    """The bytes that a rank sends in one update, with ring algorithms, within each of its groups."""

    shard: float
    replica: float
    context: float


class Work(NamedTuple):
    """What one rank computes in an update."""

    model_flops: float
    # What activation checkpointing adds.
    repeated_flops: float
    operations: float


class _Phase(NamedTuple):
    """One of the algorithm's distinct phases, or with no number and no role a step of its sampling."""

    number: int | None
    role: str
    repeats: int


@dataclass(frozen=True)
class Prediction:
    """A layout's cost, in bytes for each rank."""

    layout: Layout
    held: Footprint
    # The most in an update, in validation if there is any, and while encoders run ahead of training.
    peak: int
    validation_peak: int
    encoding_peak: int
    # None if the state alone is too large, in which case nothing is traced.
    traffic: Traffic | None

    @property
    def sent_bytes(self) -> float | None:
        return None if self.traffic is None else sum(self.traffic)

    def phases(self, cluster: Cluster) -> dict[str, int]:
        """Return what each phase needs. The export streams from the checkpoint, and adds nothing on the device."""
        on_host = _on_host(self.held, cluster)
        validation = self.validation_peak and self.validation_peak + on_host
        return {"an update": self.peak + on_host, "validation": validation, "encoding": self.encoding_peak}

    def needed(self, cluster: Cluster) -> int:
        return max(self.phases(cluster).values())

    def fits(self, cluster: Cluster) -> bool:
        return self.needed(cluster) <= cluster.budget

    def update_fits(self, cluster: Cluster) -> bool:
        return self.phases(cluster)["an update"] <= cluster.budget


class Estimator:
    """Exact sums for weights and state, added to a traced pass on which a layout's collectives are replayed."""

    def __init__(self, job: Job, config: TrainConfig, cluster: Cluster, traces: Traces | None = None) -> None:
        self.splits, self.bucket, self.cluster = job.splits, job.bucket, cluster
        self._job, self._config, self._family = job, config, job.method.family
        self.traces = traces or Traces(job, config)
        self._held: dict[tuple[Layout, Cluster], Footprint] = {}
        self._sampling = sampling_request(job.sampled) if job.sampled else None
        names = [phase.name for phase in job.algorithm.phases(0)]
        self._phases = [
            _Phase(index, phase.role, names.count(phase.name))
            for index, phase in enumerate(job.algorithm.distinct_phases())
        ]
        self._phases += [_Phase(None, "", job.on_policy.sampling_steps)] if job.on_policy else []

    @property
    def _validates(self) -> bool:
        return self._sampling is not None

    @property
    def _units(self) -> Units:
        return self.traces.units

    @property
    def blocks(self) -> int:
        """About how many blocks the largest denoiser could recompute."""
        return max(len(innermost_blocks(self._job.models[name])) for name in self._job.method.denoisers)

    @property
    def has_frozen_float8(self) -> bool:
        return any(map(frozen_float8_layers, self._job.models.values()))

    @property
    def has_other_phases(self) -> bool:
        """Whether the device does anything but updates."""
        return self._validates or bool(self._job.precomputed_encoders - self._job.filled_encoders)

    def first_traces(self) -> list[Request]:
        """List what predicting the fastest layout traces."""
        return list(islice(self._likely_traces(), len(self._phases) + self._validates))

    def _likely_traces(self) -> Iterator[Request]:
        """Yield what predicting each of the layouts in turn would trace."""
        for layout in candidates(self._config, self.splits, self.cluster):
            yield from (training_request(layout, self._traced_size(layout), phase.number) for phase in self._phases)
            yield from [self._sampling] if self._sampling else []

    def _trace(self, layout: Layout, size: int, phase: _Phase) -> Trace:
        """Return a pass of a phase. Encoders run once an update, and count with the first."""
        trace = self.traces.get(training_request(layout, size, phase.number), self._likely_traces())
        return trace.with_encoders(self._job.precomputed_encoders) if phase.number == 0 else trace

    def _traced_size(self, layout: Layout) -> int:
        """Return the largest or the smallest micro-batch. All grows linearly, so no other is traced."""
        sizes = self._micro_batches(layout)
        return layout.micro_batch if layout.micro_batch == max(sizes) else min(sizes)

    def without_validation(self) -> "Estimator":
        other = copy(self)
        other._sampling = None
        return other

    def held(self, layout: Layout) -> Footprint:
        # Many layouts differ only in what has no part in this sum.
        alike = replace(layout, recompute="off", recompute_blocks=None, defer_gradient_sync=False, micro_batch=1)
        if (key := (alike, self.cluster)) not in self._held:
            self._held[key] = footprint(self._job, self._config, layout, self.cluster.dims(layout))
        return self._held[key]

    def work(self, layout: Layout) -> Work:
        return Work(
            self._in_update(layout, lambda trace: trace.model_flops),
            self._in_update(layout, lambda trace: trace.repeated_flops),
            self._in_pass(layout, lambda trace: trace.operations) * self._passes(layout),
        )

    def _in_update(self, layout: Layout, count: Callable[[Trace], int]) -> float:
        return self._in_pass(layout, count) / self._traced_size(layout) * layout.micro_batch * self._passes(layout)

    def _passes(self, layout: Layout) -> int:
        return layout.accumulation * self._job.algorithm.passes_per_batch

    def _in_pass(self, layout: Layout, count: Callable[[Trace], int]) -> int:
        """Add a count up over all phases, for one micro-batch of the traced size."""
        size = self._traced_size(layout)
        return sum(phase.repeats * count(self._trace(layout, size, phase)) for phase in self._phases)

    def _micro_batches(self, layout: Layout) -> list[int]:
        return [split.micro_batch for split in self.splits if split.context == layout.context]

    def predict(self, layout: Layout) -> Prediction:
        """Predict one layout, and settle how it validates."""
        held, cluster = self.held(layout), self.cluster
        sizes = self._units.sizes(layout, cluster.dims(layout).shard)
        if (state := held.resident + held.gradients) > cluster.device_bytes:
            return Prediction(with_validation_mode(layout, "sharded"), held, state, 0, 0, None)
        passes = {phase: self._stretches(layout, phase) for phase in self._phases}
        largest = max(map(_largest_pass, passes.values()))
        graphs = sum(held.role_gradients.values()) + largest if self._uses_graphs(layout) else 0
        layout, validation = self._validation(layout, held, sizes, held.resident + held.unloaded + graphs)
        # A graph is checked against eager passes, whose gradients are copied. Its own memory stays meanwhile.
        peak, to_shards, to_replicas = graphs and graphs + largest + held.gradients, 0.0, 0.0
        if self._job.on_policy:
            peak = max(peak, graphs + self.traces.get(sampling_request(self.bucket)).decoding)
        as_run = replace(layout, accumulation=self._passes(layout))
        for phase, stretches in passes.items():
            own, sent = self._phase_cost(as_run, phase.role, held.role_gradients.get(phase.role, 0), stretches)
            peak = max(peak, own)
            to_shards, to_replicas = to_shards + phase.repeats * sent[0], to_replicas + phase.repeats * sent[1]
        peak += self._kept_for_update(layout)
        traffic = Traffic(to_shards, to_replicas, self._in_update(layout, lambda trace: trace.context_bytes))
        return Prediction(layout, held, held.resident + peak, validation, self._encoding(layout, held, sizes), traffic)

    def _kept_for_update(self, layout: Layout) -> int:
        """Add up the encodings that several phases share, and the latents of an update's samples."""
        if len(self._phases) == 1:
            return 0
        sizes = self.traces.get(training_request(layout, self._traced_size(layout))).encoding_bytes
        samples = sizes.get(IMAGE, 0) * self._passes(layout) if self._job.on_policy else 0
        return layout.micro_batch * (layout.accumulation * sum(sizes.values()) + samples)

    def _phase_cost(
        self, layout: Layout, role: str, gradients: int, stretches: list[Stretch]
    ) -> tuple[int, tuple[float, float]]:
        """Return a phase's peak beyond the resident state, and what it sends among shards and among replicas."""
        if not uses_fsdp(self._config, layout):
            sent = 0.0, 2 * gradients * _ring_share(self.cluster.ranks)
            return max(_replicated_bytes(layout, gradients, stretches)), sent
        sizes = self._units.sizes(layout, self.cluster.dims(layout).shard, self._job.optimized.get(role, {}).values())
        peak = max(self._sharded_bytes(layout, gradients, sizes, stretches))
        return peak, self._sharded_traffic(layout, sizes, stretches)

    def _validation(self, layout: Layout, held: Footprint, sizes: Sizes, beside: int) -> tuple[Layout, int]:
        """Return the fastest way to validate that fits, or else the smallest, and its peak."""
        trace = self.traces.get(self._sampling, self._likely_traces()) if self._sampling else SamplingTrace(0, 0, 0)
        modes = (
            ["summon", *["sharded"] * bool(held.summoned)]
            if layout.validation_mode == "auto"
            else [layout.validation_mode]
        )
        sampled = {name: size for name, size in sizes.items() if name.component not in self._job.prompt_encoders}
        peaks = {}
        for is_tiled, mode in product((False, True), modes):
            decoding = trace.decoding_in_tiles if is_tiled else trace.decoding
            kept, passing = (held.summoned, 0) if mode == "summon" else _gathered_in_inference(layout, sampled)
            way = replace(layout, validation_mode=mode, tiles_vae=is_tiled)
            peaks[way] = beside + kept + max(passing + trace.denoising, decoding)
        room = self.cluster.budget - _on_host(held, self.cluster)
        best = min(peaks, key=lambda way: max(peaks[way], room))
        return best, peaks[best] * self._validates

    def _encoding(self, layout: Layout, held: Footprint, sizes: Sizes) -> int:
        """Return the peak of the encoders that run before the denoiser loads, which have the device in turn."""
        job, peaks = self._job, [0]
        trace = self.traces.get(training_request(layout, self._traced_size(layout)))
        for name, encoder in self._family.encoders.items():
            if name in job.precomputed_encoders - job.filled_encoders:
                batch = encoding_batch(_pixels_read(name, job), on_host=self.cluster.shares_host_memory)
                # A smaller bucket may fill a batch that the largest leaves short.
                batch = batch if self._config.aspect_ratio_buckets or self._config.datasets else int(batch)
            elif name == CAPTIONS and self._validates and job.prompt_encoders:
                batch = 1
            else:
                continue
            own = {unit: size for unit, size in sizes.items() if unit.component in encoder.models}
            weights = sum(held.models[model] for model in encoder.models) + sum(_gathered_in_inference(layout, own))
            live = trace.encoders[name].peak_bytes / trace.size * batch
            if batch != trace.size and any(quantized_layers(job.models[model]) for model in encoder.models):
                # An expanded weight takes the same room for any batch.
                live = self.traces.get(("encoder_peak", name, math.ceil(batch)))
            peaks.append(weights + round(live + _BYTES_A_PIXEL * _pixels_read(name, job) * batch))
        return max(peaks)

    def _stretches(self, layout: Layout, phase: _Phase) -> list[Stretch]:
        size, largest = self._traced_size(layout), max(self._micro_batches(layout))
        low = self._trace(layout, size, phase).stretches
        if layout.micro_batch == size:
            return low
        share = (layout.micro_batch - size) / (largest - size)
        return [
            a._replace(activation_bytes=round(a.activation_bytes + share * (b.activation_bytes - a.activation_bytes)))
            for a, b in zip(low, self._trace(layout, largest, phase).stretches, strict=True)
        ]

    def _uses_graphs(self, layout: Layout) -> bool:
        """Say whether CUDA graphs hold the gradients, and one pool for the largest pass, for the whole run."""
        config, on_host = self._config, self.cluster.shares_host_memory
        return config.wants_cuda_graphs and not graph_obstacle(self._job.method, config, layout, on_host=on_host)

    def _sharded_bytes(self, layout: Layout, held: int, sizes: Sizes, stretches: list[Stretch]) -> Iterator[int]:
        """Yield what each stretch holds beyond the resident state. `held` is this rank's shard of the gradients."""
        compute, shards = self._family.dtype.itemsize, self.cluster.dims(layout).shard
        trained = {name for name, size in sizes.items() if size.in_trained_model}
        keeps = layout.strategy in ("grad_op", "none")
        kept = set(trained) if layout.defer_gradient_sync and keeps else set()
        reduced_values = last_reduction = 0
        for stretch, following in zip(stretches, [*stretches[1:], stretches[-1]], strict=True):
            computing = set(self._units.enclosing[stretch.unit]) if stretch.unit else set()
            if (layout.defer_gradient_sync and stretch.is_backward) or (keeps and not stretch.is_backward):
                kept |= computing & trained
            elif stretch.is_backward:
                kept -= computing
            # An all-gather fills a buffer, from which the unit's weights are then copied out.
            buffers = [unit for unit in (stretch.unit, following.unit) if unit and unit not in kept - computing]
            weights = sum(sizes[unit].gathered_bytes for unit in [*(kept | computing), *buffers[stretch.is_backward :]])

            # A unit's gradients are whole until its reduce-scatter, whose fp32 input lives until the next one.
            new_values = stretch.gradient_values - reduced_values
            gradients = compute * new_values + max(last_reduction, 4 * new_values)
            if layout.defer_gradient_sync:
                gradients += 4 * sum(size.trained_values for size in sizes.values())
            elif layout.accumulation > 1:
                gradients += held
            else:
                gradients += min(held, 4 * stretch.gradient_values // shards)
            reduced_values, last_reduction = stretch.gradient_values, 4 * new_values or last_reduction
            yield stretch.activation_bytes + weights + gradients

    def _sharded_traffic(self, layout: Layout, sizes: Sizes, stretches: list[Stretch]) -> tuple[float, float]:
        """Return what is sent among the shards of one copy, and among the copies."""
        shards, passes = self.cluster.dims(layout).shard, layout.accumulation
        visits = {(unit, s.is_backward) for s in stretches if s.unit for unit in self._units.enclosing[s.unit]}
        reductions = 1 if layout.defer_gradient_sync else passes
        calls, gathered = Counter(stretch.unit for stretch in stretches if stretch.is_call), 0
        for unit, is_backward in visits:
            size = sizes[unit]
            again = 0 if is_backward else max(0, calls[unit] - 1)
            if not size.in_trained_model:
                gathered += passes * (1 + again) * size.gathered_bytes
            elif not is_backward:
                gathered += (reductions + passes * again * (layout.strategy != "grad_op")) * size.gathered_bytes
            elif layout.strategy != "grad_op":
                gathered += passes * size.gathered_bytes
        gradients = 4 * sum(size.trained_values for size in sizes.values())
        between_replicas = 2 * gradients / shards * _ring_share(self.cluster.dims(layout).replicas)
        if self._job.optimizer.shares_step(self._config):
            between_replicas *= 1.5  # The replicas share the optimizer's step, and broadcast the weights.
        return (gathered + reductions * gradients) * _ring_share(shards), between_replicas


def with_validation_mode(layout: Layout, mode: str) -> Layout:
    """Settle a validation mode that the user has left to us."""
    return replace(layout, validation_mode=mode) if layout.validation_mode == "auto" else layout


def _replicated_bytes(layout: Layout, held: int, stretches: list[Stretch]) -> Iterator[int]:
    """Yield what each stretch holds beyond the resident state. `held` is the size of all gradients."""
    for stretch in stretches:
        gradients = held if layout.accumulation > 1 else 4 * stretch.gradient_values
        yield stretch.activation_bytes + gradients + min(BUCKET_BYTES, stretch.gradient_values)


def _largest_pass(stretches: list[Stretch]) -> int:
    """Return the most that a pass of whole models holds beside the gradients' buckets."""
    return max(stretch.activation_bytes + min(BUCKET_BYTES, stretch.gradient_values) for stretch in stretches)


def _on_host(held: Footprint, cluster: Cluster) -> int:
    return held.host + held.staging if cluster.shares_host_memory else 0


def _gathered_in_inference(layout: Layout, sizes: Sizes) -> tuple[int, int]:
    """Return what stays gathered, and what a pass adds: a unit, the next one's all-gather, and the model's own."""
    keeps = layout.strategy in ("grad_op", "none")
    kept = sum(size.gathered_bytes for size in sizes.values() if size.in_trained_model and keeps)
    return kept, 3 * max(size.gathered_bytes for size in sizes.values())


def _pixels_read(encoder: str, job: Job) -> int:
    """Count the pixels in the largest input of an encoder."""
    bucket, pictures = job.bucket, {field.name for field in picture_fields(job.method.fields)}
    references = [math.prod(size) for size in bucket.references]

    def pixels(field: Field) -> int:
        if isinstance(field, ReferenceField):
            return max(references)
        if isinstance(field, PictureField) and field.side:
            return field.side**2
        own = bucket.frames * math.prod(bucket.size) if field.name in pictures else 0
        return own + (sum(references) if field.encoder_also_reads else 0)

    return max(pixels(field) for field in job.method.fields if field.encoder == encoder)


def _ring_share(ranks: int) -> float:
    """Return the share of a tensor that each rank sends in a ring all-gather or reduce-scatter."""
    return (ranks - 1) / ranks
