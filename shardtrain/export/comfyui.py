"""This module gives a LoRA the keys that ComfyUI's loader maps. docs/exporting.md says where they are from."""

import re

from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.export.lora_file import DOWN, UP, LoraLayer, layers_in, lora_of
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.tensorfile import TensorSource

COMFYUI_FILENAME = "pytorch_lora_weights_comfyui.safetensors"

_UNET = "UNet2DConditionModel"
# ComfyUI maps the names that diffusers has for a transformer's layers, except for those that these patterns match.
# It knows them by their names in the model's first release.
_ORIGINAL_NAMES: dict[str, dict[str, str]] = {
    "SD3Transformer2DModel": {},
    "FluxTransformer2DModel": {},
    "QwenImageTransformer2DModel": {},
    "ZImageTransformer2DModel": {},
    "Flux2Transformer2DModel": {
        r"time_guidance_embed\.timestep_embedder\.linear_1": "time_in.in_layer",
        r"time_guidance_embed\.timestep_embedder\.linear_2": "time_in.out_layer",
        r"time_guidance_embed\.guidance_embedder\.linear_1": "guidance_in.in_layer",
        r"time_guidance_embed\.guidance_embedder\.linear_2": "guidance_in.out_layer",
        r"(\w+_stream_modulation\w*)\.linear": r"\1.lin",
    },
    "WanTransformer3DModel": {
        r"(blocks\.\d+)\.attn1\.to_(q|k|v|o)(ut\.0)?": r"\1.self_attn.\2",
        r"(blocks\.\d+)\.attn2\.to_(q|k|v|o)(ut\.0)?": r"\1.cross_attn.\2",
        r"(blocks\.\d+)\.attn2\.add_(k|v)_proj": r"\1.cross_attn.\2_img",
        r"(blocks\.\d+)\.ffn\.net\.(0|2)(\.proj)?": r"\1.ffn.\2",
        r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
        r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
        r"condition_embedder\.time_proj": "time_projection.1",
        r"condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
        r"condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
        "patch_embedding": "patch_embedding",
        "proj_out": "head.head",
    },
}


def comfyui_export(manifest: Manifest, source: TensorSource) -> Export:
    """Describe a checkpoint's LoRA under ComfyUI's keys. The tensors are those of the file for diffusers."""
    lora = lora_of(manifest, "--format comfyui")
    layers = layers_in(lora)
    if any(layer.magnitudes or layer.bias for layer in layers):
        raise ShardtrainError(
            "--format comfyui cannot hold DoRA's magnitudes or an adapter's biases, which tools apply in different "
            "ways. --merge folds them into the base model."
        )
    index = manifest.pipeline.documents.get("model_index.json", {}) if manifest.pipeline else {}
    denoiser = (index.get("unet") or index.get("transformer") or [None, None])[1]
    if denoiser != _UNET and denoiser not in _ORIGINAL_NAMES:
        raise ShardtrainError(
            f"--format comfyui knows ComfyUI's keys only for the built-in families, and this LoRA is of a {denoiser}"
            if denoiser
            else "--format comfyui needs a checkpoint of `shardtrain train`: this one does not name its model"
        )

    export = Export("", COMFYUI_FILENAME, {})
    for layer in layers:
        if denoiser == _UNET:
            stem = _kohya_stem(layer, has_two_encoders="text_encoder_2" in index)
            down, up = f"{stem}.lora_down.weight", f"{stem}.lora_up.weight"
            export.constants[f"{stem}.alpha"] = source.spec(lora.keys[layer.down]).rows
        else:
            stem = _transformer_stem(layer, _ORIGINAL_NAMES[denoiser])
            down, up = stem + DOWN, stem + UP
        export.keys.update({down: lora.keys[layer.down], up: lora.keys[layer.up]})
        export.scales[up] = lora.scales.get(layer.up, 1.0)
    return export


def _kohya_stem(layer: LoraLayer, *, has_two_encoders: bool) -> str:
    prefixes = {"text_encoder": "lora_te1" if has_two_encoders else "lora_te", "text_encoder_2": "lora_te2"}
    return f"{prefixes.get(layer.prefix, 'lora_unet')}_{layer.name.replace('.', '_')}"


def _transformer_stem(layer: LoraLayer, original_names: dict[str, str]) -> str:
    for pattern, original in original_names.items():
        if match := re.fullmatch(pattern, layer.name):
            return f"diffusion_model.{match.expand(original)}"
    return f"{layer.prefix}.{layer.name}"
