"""Pipelines made from the table of published models, at full size or narrowed, as configs or with random weights."""

import json
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import stand_in_tokenizers
from benchmarks.published import PUBLISHED, Part, Published

# The keys that say how wide, deep or long something is. Narrowing may change no other.
_SIZE = re.compile(
    r"(_|^)(channels|dims?|size|layers?|heads|groups|depth|len|lens|length|edge|height|width|section)(_|$)"
    r"|^d_|block_types$|^latents_(mean|std)$|^num_res_blocks$|^temperal_downsample$|^scale_factor_spatial$"
    r"|^max_position_embeddings$|^fullatt_block_indexes$|_qkv_multiscales$"
)
# These lie at the end of a vocabulary, and move with its size.
_ENDS = ("bos_token_id", "eos_token_id")


def narrowed(model: Published, **sizes: Mapping[str, Any]) -> Published:
    """Return the model with other sizes for the named parts."""
    parts = {name: part for name, part in model.parts.items() if part and name in sizes}
    return model.but(None, {}, **{n: replace(p, config=_resized(p.config, sizes[n])) for n, p in parts.items()})


def _resized(config: Mapping[str, Any], sizes: Mapping[str, Any]) -> dict[str, Any]:
    resized = dict(config)
    for key, value in sizes.items():
        if isinstance(value, Mapping):
            resized[key] = _resized(config.get(key, {}), value)
        elif _SIZE.search(key) or (key in _ENDS and "vocab_size" in sizes):
            resized[key] = value
        else:
            raise ValueError(f"{key} is not a size, and so must stay as it was published")
    return resized


def clip_sizes(width: int, layers: int, heads: int) -> dict[str, int]:
    widths = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    return widths | {"num_hidden_layers": layers, "num_attention_heads": heads}


_NAMES = {
    "sd15": "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "sdxl": "stabilityai/stable-diffusion-xl-base-1.0",
    "sd35": "stabilityai/stable-diffusion-3.5-large",
    "flux": "black-forest-labs/FLUX.1-dev",
    "kontext": "black-forest-labs/FLUX.1-Kontext-dev",
    "flux2": "black-forest-labs/FLUX.2-dev",
    "flux2-klein": "black-forest-labs/FLUX.2-klein-base-4B",
    "z-image": "Tongyi-MAI/Z-Image",
    "sana": "Efficient-Large-Model/Sana_1600M_1024px_BF16_diffusers",
    "qwen-image": "Qwen/Qwen-Image",
    "qwen-image-edit": "Qwen/Qwen-Image-Edit",
    "qwen-image-edit-plus": "Qwen/Qwen-Image-Edit-2511",
    "wan-1.3b": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "wan-14b": "Wan-AI/Wan2.1-T2V-14B-Diffusers",
    "wan-i2v-14b": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
    "wan2.2-a14b": "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
    "wan2.2-i2v-a14b": "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
    "wan2.2-5b": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
}
ARCHITECTURES = {name: PUBLISHED[model] for name, model in _NAMES.items()}
ARCHITECTURES["half"] = narrowed(
    ARCHITECTURES["sd15"],
    unet={"block_out_channels": [160, 320, 640, 640], "cross_attention_dim": 384},
    vae={"block_out_channels": [64, 128, 256, 256]},
    text_encoder=clip_sizes(384, 12, 12),
)
# Every layer of the real denoisers, but so narrow that the host's time is all there is to measure.
_NARROW_UNET = {"norm_num_groups": 4, "attention_head_dim": 2}
_NARROW: dict[str, Any] = {
    "vae": {"block_out_channels": [4, 8, 16, 16], "norm_num_groups": 4},
    "text_encoder": clip_sizes(8, 2, 2),
}
ARCHITECTURES["narrow-sd15"] = narrowed(
    ARCHITECTURES["sd15"],
    unet={**_NARROW_UNET, "block_out_channels": [8, 16, 32, 32], "cross_attention_dim": 8},
    **_NARROW,
)
ARCHITECTURES["narrow-sdxl"] = narrowed(
    ARCHITECTURES["sdxl"],
    unet={**_NARROW_UNET, "block_out_channels": [8, 16, 32], "cross_attention_dim": 16}
    | {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + 8},
    text_encoder_2=clip_sizes(8, 2, 2),
    **_NARROW,
)


def config_of(architecture: Published, name: str) -> dict[str, Any]:
    """Return what a part's config file holds."""
    part = _part(architecture, name)
    if hasattr(diffusers, part.class_name):
        return {"_class_name": part.class_name, **part.config}
    config = {"model_type": getattr(transformers, part.class_name).config_class.model_type, **deepcopy(part.config)}
    if part.class_name.startswith("Qwen2_5_VL"):
        tokenizer = new_part(architecture, "tokenizer")
        marks = stand_in_tokenizers.VISION_TOKENS.items()
        config |= {key: tokenizer.convert_tokens_to_ids(token) for key, token in marks}
    return config


def new_part(architecture: Published, name: str) -> Any:
    """Build a part with the stock class's own random weights."""
    part = _part(architecture, name)
    if _is_tokenizer(name):
        return stand_in_tokenizers.stand_in(part, architecture.pipeline)
    config = config_of(architecture, name)
    if hasattr(diffusers, part.class_name):
        return getattr(diffusers, part.class_name).from_config(config)
    model_class = getattr(transformers, part.class_name)
    own_head = {"tie_word_embeddings": False} if part.has_own_head else {}
    return model_class(model_class.config_class.from_dict(config | own_head))


def write_pipeline(
    architecture: str | Published, folder: Path, *, weights: bool, adjust: Callable[[Any], object] = lambda model: None
) -> Path:
    """Write a pipeline as its publisher did, unless `folder` already holds one. `adjust` may change each model.

    With a GPU, the weights are drawn there and stored in bf16, which takes seconds instead of minutes.
    """
    if (folder / "model_index.json").exists():
        return folder
    architecture = ARCHITECTURES[architecture] if isinstance(architecture, str) else architecture
    index: dict[str, Any] = {"_class_name": architecture.pipeline, **architecture.index}
    torch.manual_seed(0)
    for name, part in architecture.parts.items():
        index[name] = [None, None]
        if part is None:
            continue
        index[name] = ["diffusers" if hasattr(diffusers, part.class_name) else "transformers", part.class_name]
        (folder / name).mkdir(parents=True, exist_ok=True)
        if _is_tokenizer(name):
            stand_in_tokenizers.save(part, new_part(architecture, name), folder / name)
            continue
        filename = "scheduler_config.json" if name == "scheduler" else "config.json"
        # diffusers' scripts find a text encoder's class by this key.
        named = {"architectures": [part.class_name]} if index[name][0] == "transformers" else {}
        (folder / name / filename).write_text(json.dumps(named | config_of(architecture, name), indent=2))
        if weights and name != "scheduler":
            with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
                model = new_part(architecture, name)
            adjust(model)
            _write_weights(model.bfloat16() if torch.cuda.is_available() else model, part, folder / name)
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
    return folder


def _write_weights(model: Any, part: Part, folder: Path) -> None:
    tensors, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen and not (name == "encoder.embed_tokens.weight" and hasattr(model, "shared")):
            for pattern, stored in part.stored_names.items():
                name = re.sub(pattern, stored, name)
            tensors[name] = tensor.detach().contiguous()
        seen.add(id(tensor))
    stem = "diffusion_pytorch_model" if hasattr(diffusers, part.class_name) else "model"
    save_file(tensors, folder / f"{stem}.safetensors", {"format": "pt"})


def _part(architecture: Published, name: str) -> Part:
    part = architecture.parts[name]
    assert part is not None, f"this model has no {name}"
    return part


def _is_tokenizer(name: str) -> bool:
    return name.startswith("tokenizer") or name.endswith("processor")
