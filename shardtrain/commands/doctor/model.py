"""The check that training drives the user's own model as its stock pipeline does."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from shardtrain.commands.doctor.finding import Finding
from shardtrain.commands.doctor.stock_run import (
    Arguments,
    StockRun,
    cast_blueprint,
    free_memory,
    record_calls,
    run_stock_pipeline,
    weightless,
)
from shardtrain.config.groups.model import ModelSource
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig, group_from
from shardtrain.data.batches import Batch
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import CAPTION, IMAGE, KEPT, Fields, HoleField, ReferenceField, VideoField, picture_fields
from shardtrain.data.media.holes import Hole
from shardtrain.data.media.images import from_image
from shardtrain.distributed.device import is_host, memory_bytes
from shardtrain.families.base.codecs import VAE
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import Family, Inputs
from shardtrain.families.loading.base_model import find_base_model
from shardtrain.planning.job import USABLE_SHARE
from shardtrain.sharding.weights.loading import materialize
from shardtrain.training.setup.settings import check_sizes, family_of, methods_for, resolve_config
from shardtrain.utils.errors import first_few
from shardtrain.utils.log import log
from shardtrain.utils.torch_internals import tree_leaves, tree_map_only

_PROMPT = "A red fox in the snow"
# Relative errors. Half precision rounds differently when a caption is padded to another length.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2, torch.float16: 5e-2}
# How the pipeline likes its result, and settings that it passes on only to leave them empty.
_NOT_COMPARED = ("return_dict", "attention_kwargs", "joint_attention_kwargs", "cross_attention_kwargs")
_TEXT, _LATENTS, _OTHERS = "text embeddings", "latents", "denoiser inputs"


@torch.no_grad()
def check_model(given: Settings, device: torch.device) -> dict[str, Finding]:
    """Compare one sample's way to the denoiser, whose own weights are never loaded."""
    family, config = _family(given, device)
    if not is_host(device) and _keeps_encoders_off_device(family, config, device):
        log.info("The check runs on the host, since training would not hold a whole encoder on this device.")
        device = torch.device("cpu")
    fields, side = family.fields(config), config.resolution
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((side, side))
    call = family.call_arguments(_PROMPT, side, side)
    mask = Hole("box").mask(picture.size).convert("RGB")
    for field in (field for field in picture_fields(fields) if field.pipeline_argument):
        own = mask if isinstance(field, HoleField) else picture
        call[str(field.pipeline_argument)] = [own] * max(config.num_frames) if field.follows_clip else own
    weights: dict[str, list[str]] = {}

    def compare_weights(name: str, model: nn.Module) -> None:
        if name not in weights:
            weights[name] = list(_different_weights(family, name, model))

    stock = run_stock_pipeline(family, call, device, compare_weights)
    free_memory(device)
    problems = [
        f"{name}: {first_few(keys, 3)} not loaded as from_pretrained does" for name, keys in weights.items() if keys
    ]
    findings = {"weights": Finding(f"compared with from_pretrained's: {', '.join(weights) or 'none'}", problems)}
    for kind, errors in _input_errors(family, _batch(fields, picture, mask, config), fields, stock, device).items():
        tolerance = _TOLERANCE[family.dtype]
        wrong = [
            f"{name} differs from the stock pipeline's by {error:.3g} of its size"
            for name, error in errors.items()
            if not error <= tolerance
        ]
        findings[kind] = Finding(f"{', '.join(errors)}: off by at most {max(errors.values()):.2g}", wrong, errors)
    return findings


def _family(given: Settings, device: torch.device) -> tuple[Family, TrainConfig]:
    base = find_base_model(group_from(ModelSource, given))
    kind = family_of(base)
    usual = {
        "method": "full" if kind.control_for(base, given) else methods_for(kind)[-1],
        "mixed_precision": "no" if is_host(device) else "bf16",
    }
    given = usual | ({"num_frames": (5,)} if "num_frames" in kind.honours else {}) | given
    config = resolve_config(given, kind, base)
    # A model that takes its guidance as an input gets that of training from both sides.
    if (guidance := config.flat().get("guidance_scale")) is not None:
        config = resolve_config(given | {"validation_guidance_scale": guidance}, kind, base)
    family = kind(config, base, 0)
    check_sizes(config, family)
    return family, config


def _keeps_encoders_off_device(family: Family, config: TrainConfig, device: torch.device) -> bool:
    if config.quantize_frozen != "no" or config.shard_frozen == "on" or config.cpu_offload:
        return True
    encoders = {name: family.blueprint(name).model for name in family.encoder_models}
    sizes = (family.storage_dtype(n).itemsize * sum(p.numel() for p in m.parameters()) for n, m in encoders.items())
    return max(sizes, default=0) > USABLE_SHARE * memory_bytes(device, 1)


def _different_weights(family: Family, name: str, stock: nn.Module) -> Iterator[str]:
    blueprint = cast_blueprint(family, name)
    ours = blueprint.model.state_dict()
    for key, tensor in stock.state_dict().items():
        value = blueprint.weights[key].whole() if key in blueprint.weights else ours[key]
        if ours[key].dtype != tensor.dtype or not torch.equal(value.to(tensor.dtype), tensor.cpu()):
            yield key


def _batch(fields: Fields, picture: Image.Image, mask: Image.Image, config: TrainConfig) -> Batch:
    pixels, raw = torch.from_numpy(from_image(picture))[None], dict[str, Any]()
    hole = torch.from_numpy(from_image(mask))[None, :1] > 0
    for field in picture_fields(fields):
        own = hole if isinstance(field, HoleField) else pixels
        if field.erases and field.fill is not None:
            own = own.masked_fill(hole == (field.erases == "hole"), field.fill)
        if isinstance(field, VideoField) or field.follows_clip:
            own = own[:, :, None].repeat(1, 1, max(config.num_frames), 1, 1)
        raw[field.name] = [own] if isinstance(field, ReferenceField) else own
    raw[KEPT] = torch.ones(1)
    geometry = torch.tensor([[*picture.size, 0, 0, *picture.size]], dtype=torch.float32)
    return Batch(raw | {CAPTION: [_PROMPT]}, {}, geometry, [0], torch.ones(1))


def _input_errors(
    family: Family, batch: Batch, fields: Fields, stock: StockRun, device: torch.device
) -> dict[str, dict[str, float]]:
    """Return the error of each argument of the denoiser, sorted by what it is made from."""
    encodings, noisy = _encodings(family, batch, fields, device), _latents(family, stock, device)
    denoiser, calls = weightless(family, family.denoiser, device), list[Arguments]()
    record_calls(denoiser, calls.append)
    timesteps, geometry = stock.timestep.reshape(1).to(device), batch.geometry.to(device)

    def arguments(noisy: torch.Tensor, encodings: dict[str, Encoding]) -> dict[str, Any]:
        inputs = Inputs(noisy.to(family.dtype), timesteps, encodings, geometry)
        family.predict({family.denoiser: denoiser}, family.controlled(inputs, Draws([0], device)))
        return dict(_flattened(calls.pop()))

    ours, theirs = arguments(noisy, encodings), dict(_flattened(stock.arguments))
    other_text = tree_map_only(torch.Tensor, lambda t: t + 1 if t.is_floating_point() else t, encodings.get(CAPTION))
    changed = {_TEXT: arguments(noisy, encodings | {CAPTION: other_text}), _LATENTS: arguments(noisy + 1, encodings)}
    errors: dict[str, dict[str, float]] = {kind: {} for kind in (_TEXT, _LATENTS, _OTHERS)}
    for name in ours | theirs:
        if ours.get(name) is not None or theirs.get(name) is not None:
            kind = next(
                (kind for kind, other in changed.items() if _relative_error(other.get(name), ours.get(name))), _OTHERS
            )
            errors[kind][name] = _relative_error(ours.get(name), theirs.get(name))
    return {kind: found for kind, found in errors.items() if found}


def _encodings(family: Family, batch: Batch, fields: Fields, device: torch.device) -> dict[str, Encoding]:
    """Run each encoder as precomputing does: with the device to itself."""
    encodings: dict[str, Encoding] = {}
    for field in fields:
        names = family.encoders[field.encoder].models if field.encoder else ()
        encodings |= encode_batch(family.encoders, (field,), _loaded(family, names, device), batch, device)
        free_memory(device)
    # The stock pipeline's VAE has no spread either.
    return {
        name: own | ({"std": 0 * own["std"]} if isinstance(own.get("std"), torch.Tensor) else {})
        for name, own in encodings.items()
    }


def _loaded(family: Family, names: tuple[str, ...], device: torch.device) -> dict[str, Any]:
    blueprints = {name: cast_blueprint(family, name) for name in names}
    for blueprint in blueprints.values():
        materialize(blueprint, device)
    return {name: blueprint.model for name, blueprint in blueprints.items()}


def _latents(family: Family, stock: StockRun, device: torch.device) -> torch.Tensor:
    """Normalise what the pipeline gave its VAE. If that is right, it is what the pipeline gave its denoiser."""
    encoder = family.codec.encoder()
    if stock.decoded is None or encoder is None:
        return stock.sample
    models = _loaded(family, (VAE,), device)
    certain = SimpleNamespace(mean=stock.decoded, std=torch.zeros_like(stock.decoded))
    models[VAE].encode = lambda pixels: SimpleNamespace(latent_dist=certain, latent=stock.decoded)
    latents = family.codec.latents(encoder.run(models, device, [torch.zeros(1, 3, 1, 1)]), Draws([0], device), IMAGE)
    if latents.ndim == stock.sample.ndim == 5:
        # VACE denoises its references as frames before the clip, and does not decode them.
        return torch.cat([stock.sample[:, :, : -latents.shape[2]].to(latents), latents], dim=2)
    return latents


def _flattened(arguments: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif name not in _NOT_COMPARED:
            yield prefix + name, value


def _relative_error(ours: Any, theirs: Any) -> float:
    """Return the relative error. A pipeline that guides in one batch has two or three rows, one of them ours."""
    if ours is None or theirs is None:
        return float(ours is not theirs)
    is_batch = isinstance(theirs, list) or (isinstance(theirs, torch.Tensor) and theirs.ndim)
    rows = [theirs[row : row + 1] for row in range(len(theirs))] if is_batch and len(theirs) in (2, 3) else []
    own, found = _values(ours), [_values(each) for each in (theirs, *rows)]
    errors = [(own - other).norm() / other.norm().clamp(min=1e-12) for other in found if other.shape == own.shape]
    return min(errors).item() if errors else float("inf")


def _values(tree: Any) -> torch.Tensor:
    return torch.cat([torch.as_tensor(leaf).double().cpu().flatten() for leaf in tree_leaves(tree)] or [torch.empty(0)])
