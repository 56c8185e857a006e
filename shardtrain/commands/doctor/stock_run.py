"""A run of the stock pipeline that shows what it gives its denoiser, without the denoiser's weights."""

import gc
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import diffusers
import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import nn

from shardtrain.distributed.device import release_cached_memory
from shardtrain.families.base.codecs import VAE
from shardtrain.families.base.family import SCHEDULER, Family
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.sharding.weights.loading import assign, set_storage_dtypes
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.torch_internals import FakeTensorMode, tree_map_only

# Each of Wan 2.2's experts gets a step with fewer than this many, and a timestep that is not a round number.
_STEPS = 6
Arguments = dict[str, Any]


@dataclass
class StockRun:
    """A record of the pipeline's last step that called the denoiser."""

    arguments: Arguments = field(default_factory=dict)
    timestep: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    # What the scheduler was given as the sample, and what the VAE was given to decode. No step has changed it.
    sample: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    decoded: torch.Tensor | None = None


class _ReachedDecoding(Exception):
    """The signal that ends the pipeline before its last stage, which is not compared."""


def run_stock_pipeline(
    family: Family, call: Arguments, device: torch.device, on_load: Callable[[str, nn.Module], None]
) -> StockRun:
    """Call the pipeline with components from `from_pretrained`, which `on_load` sees one by one.

    The VAE stays on the device, since pipelines read its buffers. Every other model is there only while it runs.
    """
    run, calls = StockRun(), list[Arguments]()

    def load_and_call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
        free_memory(device)
        return _stock(family, name, device, on_load)(*arguments, **keywords)

    def stop_at_decoding(latents: torch.Tensor, *_: Any, **__: Any) -> None:
        run.decoded = latents
        raise _ReachedDecoding

    models = {name: weightless(family, name, device) for name in family.model_names if name != VAE}
    for name, model in models.items():
        if name in family.encoder_models:
            model.forward = wraps(model.forward)(partial(load_and_call, name))
        else:
            record_calls(model, calls.append if name == family.denoiser else lambda arguments: None)
    if VAE in family.model_names:
        models[VAE] = _stock(family, VAE, device, on_load)
        models[VAE].decode = stop_at_decoding
        models[VAE].encode = partial(_without_spread, models[VAE].encode)
    pipeline = _pipeline(family, models)

    def stand_still(output: Any, timestep: Any, sample: torch.Tensor, *_: Any, **options: Any) -> Any:
        if calls:
            run.arguments, run.timestep, run.sample = calls[0], torch.as_tensor(timestep), sample
        calls.clear()
        if VAE not in models:
            raise _ReachedDecoding  # There are no latents to see.
        return SchedulerOutput(sample) if options.get("return_dict", True) else (sample,)

    pipeline.scheduler.step = stand_still
    pipeline.scheduler.scale_model_input = lambda sample, *_: sample
    with suppress(_ReachedDecoding), family.sampling(pipeline, [family.denoiser]):
        pipeline(**call | {"num_inference_steps": _STEPS, "generator": torch.Generator().manual_seed(0)})
    return run


def _without_spread(encode: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Make a pipeline that samples a condition's latents take their mean, which can be compared."""
    encoded = encode(*arguments, **keywords)
    if hasattr(encoded, "latent_dist"):
        encoded.latent_dist.std.zero_()
    return encoded


def cast_blueprint(family: Family, name: str) -> Blueprint:
    """Return a frozen model's blueprint, in the dtypes in which training stores it."""
    blueprint = family.blueprint(name)
    set_storage_dtypes(blueprint.model, frozen=family.storage_dtype(name))
    return blueprint


def weightless(family: Family, name: str, device: torch.device) -> Any:
    """Build a model that has its config, dtype and device, and whose weights take no memory."""
    model = cast_blueprint(family, name).model
    with FakeTensorMode(allow_non_fake_inputs=True):
        assign(model, lambda _, empty: torch.empty(empty.shape, dtype=empty.dtype, device=device), device)
    return model


def record_calls(model: nn.Module, record: Callable[[Arguments], None]) -> None:
    """Make a weightless model note its arguments, and answer with zeros of the right shape."""
    forward, answers = model.forward, list[Any]()
    mode, device = (weight := next(model.parameters())).fake_mode, weight.device  # type: ignore[attr-defined]

    @wraps(forward)
    def recording(*arguments: Any, **keywords: Any) -> Any:
        note_progress()
        bound = inspect.signature(forward).bind(*arguments, **keywords)
        bound.apply_defaults()
        record(dict(bound.arguments))
        if not answers:
            with mode:
                answers.append(forward(*arguments, **keywords))
        return tree_map_only(torch.Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype, device=device), answers[0])

    model.forward = recording


def free_memory(device: torch.device) -> None:
    gc.collect()
    release_cached_memory(device)


def _pipeline(family: Family, models: dict[str, Any]) -> Any:
    """Build the pipeline around `models`, with the stock tokenizers, scheduler and options."""
    base, pipeline_class = family.base, getattr(diffusers, family.pipeline)
    parts = {name: entry for name, entry in base.index.items() if name in inspect.signature(pipeline_class).parameters}
    parts |= {name: None for name, entry in parts.items() if isinstance(entry, list)}
    for name in (SCHEDULER, *family.tokenizers):
        parts[name] = base.component_class(name).from_pretrained(base.components[name].folder)
    pipeline = pipeline_class(**family.pipeline_options() | parts | models)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _stock(family: Family, name: str, device: torch.device, on_load: Callable[[str, nn.Module], None]) -> Any:
    note_progress()
    place = family.base.components[name]
    variant = place.variant if place.variant and place.has_variant() else None
    model = family.base.component_class(name).from_pretrained(
        place.folder, variant=variant, dtype=family.storage_dtype(name), device_map={"": device}
    )
    on_load(name, model)
    return model
