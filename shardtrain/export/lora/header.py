"""The header of a LoRA's file, which says how its adapters are built and where it came from.

It is derived from the manifest as the file is written, so the checkpoints of every release get one.
"""

import json
from collections.abc import Mapping
from pathlib import PurePath
from statistics import mode
from typing import Any

from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.export.lora.layers import LoraLayer, layers_in
from shardtrain.utils.tensorfile import TensorSpec


def lora_header(
    export: Export, specs: Mapping[str, TensorSpec], manifest: Manifest | None, given: Mapping[str, str]
) -> dict[str, str]:
    """Return the metadata of an export's file, which is empty unless it is a LoRA."""
    # By the stored names, which are the same whichever tool's keys the file has.
    if not any(".lora_A." in stored for stored in export.keys.values()):
        return {}
    header = {**given, **(_provenance(manifest) if manifest and manifest.run_config else {})}
    layers = layers_in(export)
    if any(layer.prefix == "diffusion_model" for layer in layers):
        return header  # diffusers renames such keys, and would look for the new names in the config.
    configs: dict[str, Any] = {}
    for prefix in {layer.prefix for layer in layers}:
        config = _adapter_config([layer for layer in layers if layer.prefix == prefix], specs)
        configs |= {f"{prefix}.{name}": value for name, value in config.items()}
    return header | ({"lora_adapter_metadata": json.dumps(configs, indent=2, sort_keys=True)} if configs else {})


def _adapter_config(layers: list[LoraLayer], specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    """Return the arguments of peft's LoraConfig. Alpha equals the rank, since the scale is in the weights."""
    # peft matches the ends of names, so these fit a CLIP with or without the prefix that transformers 5 dropped.
    ranks = {layer.name.removeprefix("text_model."): specs[layer.down].rows for layer in layers}
    usual = mode(ranks.values())
    # In a denoiser, one layer's whole name can be the end of another's.
    anchor = "" if layers[0].in_text_encoder else "^"
    others = {anchor + name: rank for name, rank in ranks.items() if rank != usual}
    # Only these are written, because an older peft refuses the arguments that it does not know.
    return {
        "peft_type": "LORA",
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": others,
        "alpha_pattern": others,
        "target_modules": sorted(ranks),
        "use_dora": any(layer.magnitudes for layer in layers),
        "lora_bias": any(layer.bias for layer in layers),
    }


def _provenance(manifest: Manifest) -> dict[str, str]:
    settings, recipe = manifest.run_config, manifest.pipeline
    base, denoiser = settings.get("pretrained_model_name_or_path"), settings.get("denoiser_name_or_path")
    # The recipe has an absolute path for each local model. The file is shared, so of these it gets only the name.
    found = {location.name_or_path for location in recipe.copies.values()} if recipe else set()
    hub_ids = {name for name in found if not PurePath(name).is_absolute()}
    sources = [settings, *(settings.get("datasets") or ())]
    prompts = [source.get("instance_prompt") or source.get("default_caption") for source in sources]
    origin = {
        "base_model": base if base in hub_ids else PurePath(base or "").name,
        "base_model_revision": settings.get("revision") if base in hub_ids else None,
        "denoiser": denoiser if denoiser in hub_ids else PurePath(denoiser or "").name,
        "expert": settings.get("expert"),
        "step": str(manifest.step),
        "trigger_words": "\n".join(dict.fromkeys(filter(None, prompts))),
    }
    return {name: value for name, value in origin.items() if value}
