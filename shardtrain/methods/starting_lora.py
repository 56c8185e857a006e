"""A LoRA that the user brings, put into the run's skeletons: all of it, or none."""

import re
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from huggingface_hub import list_repo_files
from peft import LoraConfig, inject_adapter_in_model

from shardtrain.checkpoint.manifest import MODEL
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.options import OPTIONS
from shardtrain.config.schema import TrainConfig
from shardtrain.export.lora.adapters import LORA_FILENAME
from shardtrain.export.lora.file import PEFT_WEIGHTS, is_of_frozen_part, peft_settings
from shardtrain.export.lora.keys import NAMINGS
from shardtrain.export.lora.layers import layers_in, lora_of
from shardtrain.export.lora.reader import Adapter, read_lora, setting_for
from shardtrain.families.base.family import CAPTIONS, Family
from shardtrain.sharding.weights.blueprint import Blueprint, InitRecorder
from shardtrain.sharding.weights.lazy import LazyTensor, Weights, file_weights
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log
from shardtrain.utils.model_location import ModelLocation

ADAPTER = "default"

Adapters = dict[str, dict[str, Adapter]]


def load_starting_lora(
    source: str, config: TrainConfig, family: Family, blueprints: Mapping[str, Blueprint], resumed: Checkpoint | None
) -> dict[str, Weights]:
    """Add the adapters to the skeletons, and return their weights by component.

    A resumed run keeps the adapters that it has, however the file is read today.
    """
    for name in OPTIONS["lora_model_name_or_path"].facts.displaces:
        if name in config.given and not OPTIONS[name].is_default(config.given[name]):
            raise ShardtrainError(f"--{name} cannot be set: the LoRA in --lora_model_name_or_path decides it")
    path = _weights_file(source, config.cache_dir)
    stored = file_weights(path)
    try:
        settings = peft_settings(path)
        adapters = _stored_adapters(resumed) if resumed else _read(source, stored, settings, family, blueprints)
        # A bare setting is the denoiser's, and stock headers have one name for both of two experts.
        dropouts = {name: settings.get(f"{name}.lora_dropout") for name in adapters}
        dropouts[family.denoiser] = setting_for(settings, family.denoiser.removesuffix("_2"), "lora_dropout")
        return {name: _inject(blueprints[name], own, dropouts[name] or 0.0) for name, own in adapters.items()}
    except (ValueError, RuntimeError, LookupError, TypeError, AttributeError, re.error) as error:
        raise ShardtrainError(f"{source} cannot be loaded as a LoRA for this model: {str(error)[:400]}") from error


def _weights_file(source: str, cache_dir: str | None) -> Path:
    if Path(source).is_file():
        return Path(source)
    location = ModelLocation(source, cache_dir=cache_dir)
    if usual := next(filter(None, map(location.file, (LORA_FILENAME, PEFT_WEIGHTS))), None):
        return usual
    names = [path.name for path in location.folder.iterdir()]
    if not location.is_local and not any(name.endswith(".safetensors") for name in names):
        try:
            names = list_repo_files(source)
        except OSError as error:
            raise ShardtrainError(f"{source}: its files cannot be listed ({error})") from error
    found = sorted(name for name in names if name.endswith(".safetensors"))
    if len(found) != 1 or not (path := location.file(found[0])):
        raise ShardtrainError(
            f"{source} cannot be loaded as a LoRA: it has {first_few(found) or 'no .safetensors file'}. Name one file."
        )
    return path


def _read(
    source: str, stored: Weights, settings: dict[str, Any], family: Family, blueprints: Mapping[str, Blueprint]
) -> Adapters:
    models = {name: blueprints[name].model for name in (family.denoiser, *family.trainable_text_encoders)}
    tensors = {name: lazy.whole() for name, lazy in stored.items()}
    adapters, unplaced = read_lora(tensors, settings, models, family.denoiser)
    if unplaced and type(models[family.denoiser]).__name__ not in NAMINGS:
        # Only its pipeline knows what other tools call the layers of a plug-in's model.
        converted = getattr(diffusers, family.pipeline).lora_state_dict(tensors)
        adapters, unplaced = read_lora(
            converted[0] if isinstance(converted, tuple) else converted, {}, models, family.denoiser
        )
    has_frozen_encoder = any(name not in models for name in family.encoders[CAPTIONS].models)
    frozen = [key for key in unplaced if is_of_frozen_part(key, has_frozen_encoder, models)]
    if unplaced := [key for key in unplaced if key not in frozen]:
        raise ShardtrainError(
            f"{source} has tensors that a LoRA of this model has no place for: {first_few(unplaced, 3)}. "
            "Was it made for another model? To start from the rest, remove them from the file."
        )
    if not adapters:
        raise ShardtrainError(f"{source} has no adapters for this model")
    if frozen:
        log.warning(f"{source} also adapts what stays frozen here, which is left out: {first_few(frozen, 3)}")
    return adapters


def _stored_adapters(checkpoint: Checkpoint) -> Adapters:
    """Describe a checkpoint's adapters. Their values are restored later."""
    export, group = lora_of(checkpoint.manifest, "--lora_model_name_or_path"), checkpoint.group(MODEL)

    def zeros(key: str | None) -> Any:
        return torch.zeros(group.spec(export.keys[key]).shape) if key else None

    adapters: Adapters = {}
    for layer in layers_in(export):
        name = export.keys[layer.down].partition(".")[2].removesuffix(f".lora_A.{ADAPTER}.weight")
        parts = (
            zeros(layer.down),
            zeros(layer.up),
            export.scales[layer.up],
            zeros(layer.bias),
            zeros(layer.magnitudes),
        )
        adapters.setdefault(layer.component, {})[name] = Adapter(*parts)
    return adapters


def _inject(blueprint: Blueprint, adapters: dict[str, Adapter], dropout: float) -> Weights:
    """Add the adapters. If any has a bias or magnitudes, all get them, since a header can only say so for all."""
    model, weights = blueprint.model, Weights()
    use_dora = any(adapter.magnitudes is not None for adapter in adapters.values())
    lora_bias = any(adapter.bias is not None for adapter in adapters.values())
    with InitRecorder(0).building(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        for rank in sorted({len(adapter.down) for adapter in adapters.values()}):
            layers = "|".join(re.escape(name) for name, adapter in adapters.items() if len(adapter.down) == rank)
            config = LoraConfig(
                r=rank, target_modules=layers, lora_dropout=dropout, use_dora=use_dora, lora_bias=lora_bias
            )
            inject_adapter_in_model(config, model, ADAPTER)
    for name, adapter in adapters.items():
        layer = model.get_submodule(name)
        layer.scaling[ADAPTER], layer.lora_alpha[ADAPTER] = adapter.scale, adapter.scale * len(adapter.down)
        weights[f"{name}.lora_A.{ADAPTER}.weight"] = LazyTensor.of(adapter.down)
        weights[f"{name}.lora_B.{ADAPTER}.weight"] = LazyTensor.of(adapter.up)
        if lora_bias:
            bias = torch.zeros(len(adapter.up)) if adapter.bias is None else adapter.bias
            weights[f"{name}.lora_B.{ADAPTER}.bias"] = LazyTensor.of(bias)
        if use_dora:
            shape = layer.lora_magnitude_vector[ADAPTER].weight.shape
            magnitudes = partial(_magnitudes, adapter, blueprint.weights[f"{name}.weight"], shape)
            weights[f"{name}.lora_magnitude_vector.{ADAPTER}.weight"] = LazyTensor.computed(shape, magnitudes)
    return weights


def _magnitudes(adapter: Adapter, base: LazyTensor, shape: torch.Size) -> torch.Tensor:
    """Return DoRA's magnitudes. A plain LoRA's are the norms that its rows have anyway."""
    if adapter.magnitudes is not None:
        return adapter.magnitudes.view(shape)
    weight = base.whole().float().flatten(1) + adapter.scale * adapter.up.flatten(1) @ adapter.down.flatten(1)
    return weight.norm(dim=1).view(shape)
