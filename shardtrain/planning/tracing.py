"""Running the real models on fake tensors, which have shapes but no memory."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from shardtrain.algorithms.on_policy import OnPolicy
from shardtrain.algorithms.passes import run_passes
from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Batch
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import IMAGE, picture_fields
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.distributed.context_group import ContextGroup
from shardtrain.families.base.codecs import VAE
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import CAPTIONS
from shardtrain.families.base.text_to_video import TextToVideo
from shardtrain.methods.roles import by_role, original
from shardtrain.planning.abridging import (
    SHORT_CLIPS,
    Abridgement,
    Gap,
    depth,
    extended,
    lengthened,
    lengthened_tensors,
    lengthened_trace,
)
from shardtrain.planning.job import Job
from shardtrain.planning.layout import Layout
from shardtrain.planning.meter import Meter
from shardtrain.planning.placement import placement_of
from shardtrain.planning.stretches import Recorder, Trace
from shardtrain.planning.units import UnitName
from shardtrain.sharding.data_parallel import trained_parameters
from shardtrain.sharding.quantization.convert import quantized_layers
from shardtrain.sharding.quantization.float8 import float8_layers
from shardtrain.sharding.shards import trains
from shardtrain.sharding.transforms import apply_transforms
from shardtrain.sharding.weights.loading import assign
from shardtrain.utils.torch_internals import FakeTensorMode, in_backward_pass, tree_leaves, tree_map_only

_CPU, _PLAIN = torch.device("cpu"), Layout("none", False)
# Joining, clamping and scaling each make a new one.
_COPIES_OF_A_SAMPLE = 3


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
    """A tracer of copies of a job's skeletons, with `abridged` of only a few of the denoiser's blocks.

    `shared` holds what the frozen encoders and the decoder did, for any job on the same base model and fields.
    """

    def __init__(
        self, job: Job, config: TrainConfig, units: list[UnitName], shared: dict[Any, Any], *, abridged: bool
    ) -> None:
        self._algorithm, self._method, self._family = job.algorithm, job.method, job.method.family
        self._blueprints, self._config, self._bucket, self._units = job.blueprints, config, job.bucket, units
        self._shared, self._abridged = shared, abridged
        self._frame_step = self._family.frame_step if isinstance(self._family, TextToVideo) else 1
        encoders = self._family.encoders
        self._frozen = [name for name in encoders if not any(trains(job.models[m]) for m in encoders[name].models)]
        # Copying a model costs as much as tracing a few blocks, and a pass is given what these have encoded.
        idle = {*self._family.sampling_models, *(encoders[CAPTIONS].models if CAPTIONS in self._frozen else ())}
        self._in_pass = [name for name in job.models if not (abridged and name in idle)]

    def training_pass(self, index: int, recompute: str, blocks: int | None, size: int, context: int) -> Trace:
        """Trace the first rank of a context group, which has the most tokens."""
        size *= 2 if self._config.with_prior_preservation else 1
        group, encoded = ContextGroup(context), self._encode(size, self._bucket)
        layout = Layout("none", False, recompute=recompute, recompute_blocks=blocks)
        phase = self._algorithm.distinct_phases()[index]
        with self._faked(self._in_pass, layout, group if context > 1 else None) as (models, gaps):
            batch = self._batch(size, self._bucket, encoded)
            with _meter(models) as meter, self._method.acting_as(phase.role, models):
                _discount_recomputation(models, meter)
                trained = by_role(trained_parameters(models))[phase.role]
                recorder = Recorder(models, trained, self._units_beside(gaps), meter, group)
                run_passes(lambda batch: self._algorithm.loss(phase, models, batch, _CPU), [batch], recorder, _CPU)
                stretches = extended(recorder.stretches(), gaps)
        # As in Wan's VACE, whose blocks take the results of another stack at set places.
        if {gap.before.component for gap in gaps} & {unit.component for unit in recorder.without_gradients}:
            raise ValueError("some blocks have no effect without those that were left out")
        sizes = {name: _bytes(encoding) // size for name, encoding in encoded.encodings.items()}
        return Trace(stretches, encoded.traces, sizes, size)

    def rollout_step(self, size: int, context: int) -> Trace:
        """Trace one denoising step of an on-policy algorithm's sampling."""
        algorithm, group = cast(OnPolicy, self._algorithm), ContextGroup(context)
        encoded = self._encode(size, self._bucket)
        with self._faked(self._in_pass, context=group if context > 1 else None) as (models, gaps), torch.no_grad():
            batch = self._batch(size, self._bucket, encoded)
            with _meter(models) as meter:
                recorder = Recorder(models, {}, self._units_beside(gaps), meter, group)
                sent = self._method.to_device(models, batch, _CPU)
                algorithm.sample(algorithm.context(None, models, sent, Draws(batch.seeds, _CPU)), steps=1)
                return Trace(extended(recorder.stretches(), gaps))

    def forward_pass(self, bucket: Bucket) -> dict[str, int]:
        """Compute each loss on one sample, to see whether it raises. Return the size of each frozen encoding."""
        encoded = self._encode(1, bucket)
        with self._faked(self._in_pass) as (models, _), torch.no_grad():
            for phase in self._algorithm.distinct_phases():
                self._algorithm.loss(phase, models, self._batch(1, bucket, encoded), _CPU)
        return {name: _bytes(encoding) for name, encoding in encoded.encodings.items()}

    def sampling(self, bucket: Bucket) -> SamplingTrace:
        """Trace the making of one sample."""
        family, fields, size = self._family, self._method.fields, 1 + self._family.guides_in_one_batch
        size += getattr(family.control, "guides_against_picture", False)
        # The pipeline encodes the pictures that it is given, and the prompt unless it is given embeddings.
        running = {field.encoder for field in picture_fields(fields) if field.pipeline_argument}
        running |= set() if family.takes_embeddings else {CAPTIONS}
        encoded = self._encode(size, bucket)
        peaks = [trace.peak_bytes // size for name, trace in encoded.traces.items() if name in running]
        with self._faked(self._in_pass) as (models, _), torch.no_grad():
            batch = self._batch(size, bucket, encoded)
            batch = batch._replace(encoded=encode_batch(family.encoders, fields, models, batch, _CPU))
            with _meter(models, batch) as meter:
                self._method.loss(models, batch, _CPU)
            denoising = meter.peak_bytes + _bytes([value for name, value in batch.encoded.items() if name != IMAGE])
            if (key := ("decoding", bucket, family.dtype)) not in self._shared:
                self._shared[key] = self._decoding(models, batch.encoded[IMAGE], bucket)
        return SamplingTrace(max([denoising, *peaks]), *self._shared[key])

    def _decoding(self, models: dict[str, Any], encoding: Encoding, bucket: Bucket) -> tuple[int, int]:
        """Measure decoding whole, and in tiles. Tracing each tile would take minutes, so one stands for all."""
        codec = self._family.codec
        peak, sample = self._decoded(models, encoding, bucket)
        whole, tile = max(peak, _COPIES_OF_A_SAMPLE * sample), codec.tile_side(models)
        if not tile or tile >= max(bucket.size):
            return whole, whole
        corner = {part: value[..., : tile // codec.scale, : tile // codec.scale] for part, value in encoding.items()}
        peak, _ = self._decoded(models, corner, bucket)
        # Tiles overlap by a quarter, and all are kept until they are blended.
        covered = [sum(min(tile, side - start) for start in range(0, side, tile * 3 // 4)) for side in bucket.size]
        tiles = sample * math.prod(covered) // math.prod(bucket.size)
        return whole, min(whole, tiles + max(peak, _COPIES_OF_A_SAMPLE * sample))

    def _decoded(self, models: dict[str, Any], encoding: Encoding, bucket: Bucket) -> tuple[int, int]:
        """Return the most that is live while a sample is decoded, and its size."""

        def measure(latents: Encoding) -> tuple[int, int]:
            with _meter(models, encoding) as meter:
                sample = self._family.codec.decode_one(models, latents).nbytes
            return meter.peak_bytes, sample

        if not (length := self._length_to_abridge(bucket)):
            return measure(encoding)
        peaks, sizes = zip(*(measure({"mean": encoding["mean"][:, :, :frames]}) for frames in SHORT_CLIPS), strict=True)
        return lengthened(peaks[0], peaks[1], length), lengthened(sizes[0], sizes[1], length)

    def encoding_bytes(self, name: str, bucket: Bucket) -> int:
        """Measure what a frozen encoder makes of one sample's field."""
        return _bytes(self._encode(1, bucket).encodings[name])

    def mean_text_bytes(self, name: str, texts: tuple[str, ...]) -> float:
        """Measure what a frozen encoder makes of these values of a field. Some keep only a text's own tokens."""
        encoder = next(each.encoder for each in self._method.fields if each.name == name)
        encodings, _ = self._trace_encoder(cast(str, encoder), len(texts), self._bucket, {name: list(texts)})
        return _bytes(encodings[name]) / len(texts)

    def encoder_peak(self, name: str, size: int) -> int:
        """Measure the most that is live while a frozen encoder works on a batch, without its weights."""
        return self._run_encoder(name, size, self._bucket)[1].peak_bytes

    def _encode(self, size: int, bucket: Bucket) -> _Encoded:
        encoded = _Encoded({}, {})
        for name in self._frozen:
            own, encoded.traces[name] = self._run_encoder(name, size, bucket)
            encoded.encodings.update(own)
        return encoded

    def _run_encoder(self, name: str, size: int, bucket: Bucket) -> tuple[dict[str, Encoding], Trace]:
        """Trace a frozen encoder, unless that has been done for such a batch."""
        read = {each for field in self._method.fields if field.encoder == name for each in field.encoder_inputs}
        reads_pictures = any(field.name in read for field in picture_fields(self._method.fields))
        is_whole = set(self._family.encoders[name].models) <= set(self._family.unsharded_models)
        key = (name, size, reads_pictures and bucket, self._family.dtype, is_whole or self._config.quantize_frozen)
        if key not in self._shared:
            if reads_pictures and (length := self._length_to_abridge(bucket)):
                clips = [bucket._replace(frames=1 + (each - 1) * self._frame_step) for each in SHORT_CLIPS]
                (first, short), (second, longer) = (self._trace_encoder(name, size, clip, {}) for clip in clips)
                self._shared[key] = lengthened_tensors(first, second, length), lengthened_trace(short, longer, length)
            else:
                self._shared[key] = self._trace_encoder(name, size, bucket, {})
        return self._shared[key]

    def _length_to_abridge(self, bucket: Bucket) -> int | None:
        """Return a clip's latent frames, if tracing the short clips in its place would be quicker."""
        length = 1 + (bucket.frames - 1) // self._frame_step
        return length if self._abridged and length > sum(SHORT_CLIPS) else None

    def _trace_encoder(
        self, name: str, size: int, bucket: Bucket, values: dict[str, Any]
    ) -> tuple[dict[str, Encoding], Trace]:
        encoders, fields = self._family.encoders, self._method.fields
        with self._faked(encoders[name].models, are_encoders=True) as (models, gaps), torch.no_grad():
            batch = self._family.example_batch(fields, size, bucket)
            batch.raw.update(values)
            with _meter(models) as meter:
                recorder = Recorder(models, {}, self._units_beside(gaps), meter)
                own = encode_batch(encoders, tuple(f for f in fields if f.encoder == name), models, batch, _CPU)
                trace = Trace(extended(recorder.stretches(), gaps))
        return _empty_like(own, "meta"), trace

    def _batch(self, size: int, bucket: Bucket, encoded: _Encoded) -> Batch:
        batch = self._family.example_batch(self._method.fields, size, bucket)
        return batch._replace(encoded=_empty_like(encoded.encodings, "cpu"))

    def _units_beside(self, gaps: list[Gap]) -> list[UnitName]:
        return [unit for unit in self._units if not any(gap.hides(unit) for gap in gaps)]

    def _abridgement(self, name: str, recomputed: int | None) -> Abridgement:
        # Each block of a ControlNet must still have one of the denoiser's to add its result to.
        others = [self._blueprints[each].model for each in self._method.denoisers if each != original(name)]
        least = max(map(depth, others), default=0) if original(name) in self._method.denoisers else 0
        return Abridgement(name, self._blueprints[name].model, self._units, recomputed, least)

    @contextmanager
    def _faked(
        self,
        names: Collection[str],
        layout: Layout = _PLAIN,
        context: ContextGroup | None = None,
        *,
        are_encoders: bool = False,
    ) -> Iterator[tuple[dict[str, Any], list[Gap]]]:
        """Give copies of the named models with fake weights, and the blocks that they lack."""
        models, gaps = {}, list[Gap]()
        for name in names:
            placement = placement_of(name, self._blueprints[name].model, self._family, self._config, layout, context)
            if self._abridged and (name != VAE if are_encoders else original(name) == self._family.denoiser):
                abridgement = self._abridgement(name, layout.recompute_blocks)
                models[name], gaps = abridgement.model(), gaps + abridgement.gaps
                placement = replace(placement, recompute_blocks=layout.recompute_blocks and abridgement.recomputed)
            else:
                models[name] = self._blueprints[name].copy().model
            apply_transforms(models[name], replace(placement, compile=False, padding_mask=None, shard_options={}))
            # In a run, the trained weights are cast for computing too.
            nn.Module.to(models[name], placement.frozen_dtype)
        with FakeTensorMode(allow_non_fake_inputs=True):
            for model in models.values():
                assign(model, lambda name, empty: torch.empty(empty.shape, dtype=empty.dtype), _CPU)
            yield models, gaps


def _empty_like(tree: Any, device: str) -> Any:
    return tree_map_only(torch.Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device=device), tree)


def _bytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(tree))


def _meter(models: dict[str, Any], inputs: Any = ()) -> Meter:
    weights = [tensor for model in models.values() for tensor in (*model.parameters(), *model.buffers())]
    return Meter([*weights, *(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))])


def _discount_recomputation(models: dict[str, Any], meter: Meter) -> None:
    """Count a recomputed layer's FLOPs as repeated, where it disables gradients and so misleads the meter."""
    counts: list[int] = []

    def restore(*_: Any) -> None:
        before = counts.pop()
        if in_backward_pass():
            meter.repeated_flops += meter.model_flops - before
            meter.model_flops = before

    for model in models.values():
        for layer in {*quantized_layers(model).values(), *float8_layers(model)}:
            layer.register_forward_pre_hook(lambda *_: counts.append(meter.model_flops))
            layer.register_forward_hook(restore, always_call=True)
