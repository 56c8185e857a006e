"""A LoRA under the keys that ComfyUI's loader maps. docs/exporting.md says where they are from."""

import re
from typing import Any

from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.export.lora.keys import NAMINGS, UNET, Naming, kohya_stem, renamed
from shardtrain.export.lora.layers import DOWN, INPUT_LAYERS, UP, WIDER_PIPELINES, LoraLayer, layers_in, lora_of
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log
from shardtrain.utils.tensorfile import TensorSource

COMFYUI_FILENAME = "pytorch_lora_weights_comfyui.safetensors"

# ComfyUI maps diffusers' names for a transformer's layers, except for these, which it knows by their authors' names.
_UNMAPPED = {
    "Flux2Transformer2DModel": r"time_guidance_embed\..*|\w+_stream_modulation.*",
    "WanTransformer3DModel": ".*",
    "WanVACETransformer3DModel": ".*",
}
# Once a file has one such name, diffusers reads it only if all but these have theirs. These stay as they are.
_EITHER_WAY = r"transformer_blocks\..*|norm_out\.linear"


def comfyui_export(manifest: Manifest, source: TensorSource) -> Export:
    """Describe a checkpoint's LoRA under ComfyUI's keys. The tensors are those of the file for diffusers."""
    lora = lora_of(manifest, "--format comfyui")
    layers = layers_in(lora)
    if any(layer.magnitudes or layer.bias for layer in layers):
        raise ShardtrainError(
            "--format comfyui cannot hold DoRA's magnitudes or an adapter's biases, which tools apply in different "
            "ways. --single_file folds them into the base model."
        )
    index = manifest.pipeline.documents.get("model_index.json", {}) if manifest.pipeline else {}
    denoiser = (index.get("unet") or index.get("transformer") or [None, None])[1]
    declared: Any = manifest.pipeline.comfyui_names if manifest.pipeline else None
    naming = _known_naming(denoiser, layers) if declared is None else dict(declared)
    takes_more = any(index.get("_class_name") in wider for wider in WIDER_PIPELINES.values())
    if takes_more and any(layer.name in INPUT_LAYERS for layer in layers):
        log.warning(
            "if this LoRA widens its base model's input layer, ComfyUI cannot apply it: --single_file merges it instead"
        )
    export = Export("", COMFYUI_FILENAME, {})
    for layer in layers:
        if denoiser == UNET and declared is None:
            stem = _kohya_stem(layer, has_two_encoders="text_encoder_2" in index)
            down, up = f"{stem}.lora_down.weight", f"{stem}.lora_up.weight"
            export.constants[f"{stem}.alpha"] = source.spec(lora.keys[layer.down]).rows
        else:
            name = None if layer.in_text_encoder else renamed(layer.name, naming)
            stem = f"diffusion_model.{name}" if name else f"{layer.prefix}.{layer.name}"
            down, up = stem + DOWN, stem + UP
        if down in export.keys:
            raise ShardtrainError(f"--format comfyui cannot fuse adapters, and {stem} is the name of several layers")
        export.keys.update({down: lora.keys[layer.down], up: lora.keys[layer.up]})
        export.scales[up] = lora.scales.get(layer.up, 1.0)
    return export


def _kohya_stem(layer: LoraLayer, *, has_two_encoders: bool) -> str:
    prefixes = {"text_encoder": "lora_te1" if has_two_encoders else "lora_te", "text_encoder_2": "lora_te2"}
    return kohya_stem(prefixes.get(layer.prefix, "lora_unet"), layer.name)


def _known_naming(denoiser: str | None, layers: list[LoraLayer]) -> Naming:
    """Return the names for a class of denoiser whose family has declared none."""
    if denoiser is None:
        raise ShardtrainError(
            "--format comfyui needs a checkpoint of `shardtrain train`: this one does not name its model"
        )
    if denoiser not in NAMINGS:
        raise ShardtrainError(
            f"--format comfyui needs a family that declares `comfyui_names`, and this LoRA is of a {denoiser}"
        )
    needs_names = any(re.fullmatch(_UNMAPPED.get(denoiser, ""), layer.name) for layer in layers)
    return {_EITHER_WAY: "", **NAMINGS[denoiser][0]} if needs_names else {}
