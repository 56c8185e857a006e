"""The check, before any model loads, that the configs, the data and the flags agree."""

from collections.abc import Mapping
from typing import Any

import diffusers
import transformers

from shardtrain import __version__
from shardtrain.cache.kinds import TRACES
from shardtrain.cache.results import Result
from shardtrain.config.schema import TrainConfig
from shardtrain.data.digests import digest
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.families.base.family import CAPTIONS
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.planning.job import Job
from shardtrain.planning.traces import Request, Traces, forward_request
from shardtrain.training.evaluation.cases import Case
from shardtrain.utils.errors import ShardtrainError


def unchecked_buckets(
    job: Job, config: TrainConfig, buckets: list[Bucket], cases: list[Case], passed: list[str]
) -> tuple[list[Bucket], list[str]]:
    """Check what needs no trace. Return the buckets that still need one, and the digests of all that must pass.

    A trace takes seconds, so a shape is left out if its digest is in `passed`, which a checkpoint has, or in the cache.
    """
    family = job.method.family
    if isinstance(family, TextToImage):
        for name in family.encoders[CAPTIONS].models:
            _check_tokenizer(name, job.models[name].config.get_text_config(), family)
    if cases or config.with_prior_preservation:
        family.check_sampling(config.validation_inference_steps if cases else None)
    # A limit on the size shows at the widest, the tallest or the longest.
    buckets = [*buckets, *(buckets[0]._replace(size=case.size) for case in cases)]
    extremes = {max(buckets), max(buckets, key=lambda b: b.size[::-1]), max(buckets, key=lambda b: (b.frames, b))}
    digests = {bucket: shapes_digest(job, bucket) for bucket in sorted(extremes)}
    unknown = [bucket for bucket, key in digests.items() if not (key in passed or Result.of(TRACES, key).load())]
    return unknown, list(digests.values())


def check_passes(job: Job, buckets: list[Bucket], traces: Traces, planned: list[Request]) -> None:
    """Trace a pass at each of `buckets`. Every rank must call this.

    `planned` is what the choice of a layout is going to trace, in order. Its first pass checks the largest bucket.
    """
    requests = {bucket: forward_request(bucket) for bucket in buckets}
    if planned and job.bucket in requests:
        requests[job.bucket] = planned[0]
    traces.fetch(requests.values(), planned)
    for bucket, request in requests.items():
        # Fake tensors may be unable to go backward where real ones can.
        failure = traces.failure(request) and traces.failure(forward_request(bucket))
        if failure and not failure.needs_values:
            raise traces.error(failure, bucket)
        Result.of(TRACES, shapes_digest(job, bucket)).save(True)


def _check_tokenizer(name: str, encoder: Any, family: TextToImage) -> None:
    """Refuse tokens or positions that are out of range, which a trace misses since it has no values."""
    place, tokenizer = f"{family.base.root}: the tokenizer of {name}", family.plain_tokenizer(name)
    if tokenizer.vocab_size > encoder.vocab_size:
        raise ShardtrainError(f"{place} has {tokenizer.vocab_size:,} tokens, and the model only {encoder.vocab_size:,}")
    length, positions = family.text_limit(name).tokens, getattr(encoder, "max_position_embeddings", None)
    if positions and length > positions:
        raise ShardtrainError(
            f"{place} pads to {length:.3g} tokens, and the model has {positions} positions. "
            "Set model_max_length in its tokenizer_config.json."
        )


def shapes_digest(job: Job, *others: object) -> str:
    """Name all that decides the shapes in a pass, along with `others`."""
    method = job.method
    shapes = (
        (__version__, diffusers.__version__, transformers.__version__, method.family.name, method.name, *others),
        [phase.name for phase in job.algorithm.phases(0)],
        [encoder.options for encoder in method.family.encoders.values()],
        [getattr(tokenizer, "model_max_length", None) for tokenizer in method.family.tokenizers.values()],
        [(_config_of(model), [tensor.shape for tensor in model.parameters()]) for model in job.models.values()],
    )
    return digest(repr(shapes))


def _config_of(model: Any) -> list[str]:
    values = model.config if isinstance(model.config, Mapping) else model.config.to_dict()
    return sorted(f"{key}={value}" for key, value in values.items() if not key.startswith("_"))
