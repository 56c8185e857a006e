"""The architectures of public models, as configs alone or with random weights."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from shardtrain.demo.miniature import clip_config, letter_tokenizer
from shardtrain.sharding.blueprint import empty_model

Component = tuple[str, dict[str, Any]]
# The pipeline's class, its scheduler's, and its models.
Architecture = tuple[str, str, dict[str, Component]]


def _clip(width: int, layers: int, heads: int, *, projection: bool = False) -> Component:
    config = clip_config(letter_tokenizer(77), width, layers, heads).to_dict() | {"vocab_size": 49408}
    return "CLIPTextModelWithProjection" if projection else "CLIPTextModel", config


def _vae(width: int = 128, **options: Any) -> Component:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return "AutoencoderKL", {
        "block_out_channels": [width, 2 * width, 4 * width, 4 * width],
        "layers_per_block": 2,
        **blocks,
        **options,
    }


def _sd(scale: int) -> dict[str, Component]:
    unet = {
        "block_out_channels": [width // scale for width in (320, 640, 1280, 1280)],
        "cross_attention_dim": 768 // scale,
        "sample_size": 64,
    }
    return {
        "unet": ("UNet2DConditionModel", unet),
        "vae": _vae(128 // scale),
        "text_encoder": _clip(768 // scale, 12, 12),
    }


_T5_XXL = (
    "T5EncoderModel",
    {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"},
)
_WIDE_VAE = _vae(latent_channels=16, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)
_SDXL_UNET = {
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
    "sample_size": 128,
}
# Every layer of the real models, but so narrow that the host's time is all there is to measure.
_NARROW = {"norm_num_groups": 4, "attention_head_dim": 2}
_NARROW_SD = {
    "unet": ("UNet2DConditionModel", {**_NARROW, "block_out_channels": [8, 16, 32, 32], "cross_attention_dim": 8}),
    "vae": _vae(4, norm_num_groups=4),
    "text_encoder": _clip(8, 2, 2),
}
_NARROW_SDXL_SIZES = {
    "block_out_channels": [8, 16, 32],
    "cross_attention_dim": 16,
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 6 * 4 + 8,
}
_NARROW_SDXL = {
    **_NARROW_SD,
    "unet": ("UNet2DConditionModel", {**_SDXL_UNET, **_NARROW, **_NARROW_SDXL_SIZES}),
    "text_encoder_2": _clip(8, 2, 2, projection=True),
}
_SD35_LARGE = {
    "num_layers": 38,
    "num_attention_heads": 38,
    "caption_projection_dim": 2432,
    "pos_embed_max_size": 192,
    "qk_norm": "rms_norm",
}

_QWEN3_4B = {
    **{"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True},
}
_QWEN_VL_7B = {
    "text_config": {
        **{"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064},
        **{"num_attention_heads": 28, "num_key_value_heads": 4},
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    },
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
}
_KLEIN_4B = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}


def _with_language_model(pipeline: str, transformer: Component, vae: Component, encoder: Component) -> Architecture:
    return (
        pipeline,
        "FlowMatchEulerDiscreteScheduler",
        {"transformer": transformer, "vae": vae, "text_encoder": encoder},
    )


def _chat_tokenizer() -> Any:
    vocabulary = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    return transformers.Qwen2Tokenizer(vocabulary, [], chat_template="{{ messages[-1].content }}!")


ARCHITECTURES: dict[str, Architecture] = {
    "half": ("StableDiffusionPipeline", "DDIMScheduler", _sd(2)),
    "sd15": ("StableDiffusionPipeline", "DDIMScheduler", _sd(1)),
    "narrow-sd15": ("StableDiffusionPipeline", "DDIMScheduler", _NARROW_SD),
    "narrow-sdxl": ("StableDiffusionXLPipeline", "DDIMScheduler", _NARROW_SDXL),
    "sdxl": (
        "StableDiffusionXLPipeline",
        "DDIMScheduler",
        {
            "unet": ("UNet2DConditionModel", _SDXL_UNET),
            "vae": _vae(),
            "text_encoder": _clip(768, 12, 12),
            "text_encoder_2": _clip(1280, 32, 20, projection=True),
        },
    ),
    "sd35": (
        "StableDiffusion3Pipeline",
        "FlowMatchEulerDiscreteScheduler",
        {
            "transformer": ("SD3Transformer2DModel", _SD35_LARGE),
            "vae": _WIDE_VAE,
            "text_encoder": _clip(768, 12, 12, projection=True),
            "text_encoder_2": _clip(1280, 32, 20, projection=True),
            "text_encoder_3": _T5_XXL,
        },
    ),
    "flux": (
        "FluxPipeline",
        "FlowMatchEulerDiscreteScheduler",
        {
            "transformer": ("FluxTransformer2DModel", {"guidance_embeds": True}),
            "vae": _WIDE_VAE,
            "text_encoder": _clip(768, 12, 12),
            "text_encoder_2": _T5_XXL,
        },
    ),
    # What is not given is the stock class's default, which is that of the published model.
    "qwen-image": _with_language_model(
        "QwenImagePipeline",
        ("QwenImageTransformer2DModel", {}),
        ("AutoencoderKLQwenImage", {}),
        ("Qwen2_5_VLForConditionalGeneration", _QWEN_VL_7B),
    ),
    "z-image": _with_language_model(
        "ZImagePipeline", ("ZImageTransformer2DModel", {}), _WIDE_VAE, ("Qwen3Model", _QWEN3_4B)
    ),
    "flux2": _with_language_model(
        "Flux2Pipeline",
        ("Flux2Transformer2DModel", {}),
        ("AutoencoderKLFlux2", {}),
        ("Mistral3ForConditionalGeneration", {"tie_word_embeddings": False}),
    ),
    "flux2-klein": _with_language_model(
        "Flux2KleinPipeline",
        ("Flux2Transformer2DModel", {**_KLEIN_4B, "guidance_embeds": False}),
        ("AutoencoderKLFlux2", {}),
        ("Qwen3ForCausalLM", _QWEN3_4B),
    ),
}


def write_pipeline(name: str, folder: Path, *, weights: bool) -> Path:
    """Does nothing if `folder` is already written. Tokenizers are stand-ins, which changes no shape.

    With a GPU, the weights are drawn there and stored in bf16, which takes seconds instead of minutes.
    """
    if (folder / "model_index.json").exists():
        return folder
    pipeline, scheduler, components = ARCHITECTURES[name]
    index: dict[str, Any] = {"_class_name": pipeline, "scheduler": ["diffusers", scheduler]}
    options = {"beta_schedule": "scaled_linear", "clip_sample": False, "steps_offset": 1} if "DDIM" in scheduler else {}
    getattr(diffusers, scheduler)(**options).save_pretrained(folder / "scheduler")
    torch.manual_seed(0)
    for component, (class_name, config) in components.items():
        is_text = component.startswith("text_encoder")
        model_class = getattr(transformers if is_text else diffusers, class_name)
        index[component] = ["transformers" if is_text else "diffusers", class_name]
        if weights:
            with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
                model = model_class(model_class.config_class.from_dict(config)) if is_text else model_class(**config)
            (model.bfloat16() if torch.cuda.is_available() else model).save_pretrained(folder / component)
        else:
            model = empty_model(model_class, config)
            (model.config.save_pretrained if is_text else model.save_config)(folder / component)
        if is_text:
            tokenizer = component.replace("text_encoder", "tokenizer")
            stand_in = letter_tokenizer(77) if class_name.startswith(("CLIP", "T5")) else _chat_tokenizer()
            stand_in.save_pretrained(folder / tokenizer)
            index[tokenizer] = ["transformers", type(stand_in).__name__]
    if pipeline == "StableDiffusionPipeline":
        index |= {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
