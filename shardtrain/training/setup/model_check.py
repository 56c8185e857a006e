"""This module finds, before any model loads, where the configs, the data and the flags disagree."""

import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import diffusers
import torch
import transformers

from shardtrain import __version__
from shardtrain.config.schema import TrainConfig
from shardtrain.data.buckets import Bucket
from shardtrain.data.digests import digest
from shardtrain.families.family import CAPTIONS
from shardtrain.families.text_to_image import TextToImage
from shardtrain.methods.method import Blueprints, Method
from shardtrain.planning.tracing import Tracer
from shardtrain.training.evaluation.cases import Case
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import cache_folder
from shardtrain.utils.torch_internals import UNTRACEABLE


def check_model(
    method: Method, blueprints: Blueprints, config: TrainConfig, buckets: list[Bucket], cases: list[Case]
) -> None:
    family = method.family
    if isinstance(family, TextToImage):
        for name in family.encoders[CAPTIONS].models:
            _check_tokenizer(name, blueprints[name].model.config.get_text_config(), family)
    if cases or config.with_prior_preservation:
        family.check_sampling(config.validation_inference_steps if cases else None)
    # A limit on the size shows at the widest, the tallest or the longest.
    buckets = [*buckets, *(buckets[0]._replace(size=case.size) for case in cases)]
    extremes = {max(buckets), max(buckets, key=lambda b: b.size[::-1]), max(buckets, key=lambda b: (b.frames, b))}
    for bucket in sorted(extremes):
        _check_pass(method, blueprints, config, bucket)


def _check_tokenizer(name: str, encoder: Any, family: TextToImage) -> None:
    """A trace has no values, and so misses an index that is out of range."""
    place, tokenizer = f"{family.base.root}: the tokenizer of {name}", family.plain_tokenizer(name)
    if tokenizer.vocab_size > encoder.vocab_size:
        raise ShardtrainError(f"{place} has {tokenizer.vocab_size:,} tokens, and the model only {encoder.vocab_size:,}")
    length, positions = family.text_limit(name).tokens, getattr(encoder, "max_position_embeddings", None)
    if positions and length > positions:
        raise ShardtrainError(
            f"{place} pads to {length:.3g} tokens, and the model has {positions} positions. "
            "Set model_max_length in its tokenizer_config.json."
        )


def _check_pass(method: Method, blueprints: Blueprints, config: TrainConfig, bucket: Bucket) -> None:
    """Trace one forward pass. That takes seconds, so the shapes that have passed are remembered."""
    models = {name: blueprint.model for name, blueprint in blueprints.items()}
    shapes = (
        (__version__, diffusers.__version__, transformers.__version__, method.family.name, method.name, bucket),
        [encoder.options for encoder in method.family.encoders.values()],
        [getattr(tokenizer, "model_max_length", None) for tokenizer in method.family.tokenizers.values()],
        [(_config_of(model), [tensor.shape for tensor in model.parameters()]) for model in models.values()],
    )
    passed = cache_folder("traces") / digest(repr(shapes))
    if passed.exists():
        return
    try:
        Tracer(method, blueprints, config, bucket).forward_pass()
    except UNTRACEABLE:
        return  # The model needs real values, which is no fault of its own.
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise ShardtrainError(
            f"{method.family.base.root or config.model_config_name_or_path} cannot train at {bucket} with "
            f"these settings. {_place(error, models)}: {' '.join(str(error).split())[:400]}"
        ) from error
    with suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _config_of(model: Any) -> list[str]:
    values = model.config if isinstance(model.config, Mapping) else model.config.to_dict()
    return sorted(f"{key}={value}" for key, value in values.items() if not key.startswith("_"))


def _place(error: Exception, models: dict[str, Any]) -> str:
    """Name the model, and the layer in it, that the error came from."""
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [caller for caller in callers if isinstance(caller, torch.nn.Module)]
    if not modules:
        return "Its parts do not fit together"
    component = next((name for name, model in models.items() if type(model) is type(modules[0])), "model")
    layer = next((name for name, module in modules[0].named_modules() if module is modules[-1]), "")
    return f"Its {component} fails{f' in {layer}' if layer else ''}"
