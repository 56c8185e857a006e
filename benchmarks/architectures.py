"""The architectures of public models, as configs alone or with random weights."""

import json
import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.wan_architectures import WAN
from shardtrain.demo.miniature import clip_config, letter_tokenizer
from shardtrain.sharding.blueprint import empty_model

Component = tuple[str, dict[str, Any]]
_ABSENT = [None, None]
_FLOW = "FlowMatchEulerDiscreteScheduler"


@dataclass(frozen=True)
class Architecture:
    """What a config does not give is the stock class's default, which is that of the published model."""

    pipeline: str
    scheduler: Component
    models: dict[str, Component]
    # Further entries of model_index.json.
    index: dict[str, Any] = field(default_factory=dict)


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

_DDIM = ("DDIMScheduler", {"beta_schedule": "scaled_linear", "clip_sample": False, "steps_offset": 1})
_NO_SAFETY_CHECKER = {"safety_checker": _ABSENT, "feature_extractor": _ABSENT, "requires_safety_checker": False}
_FLUX = {
    "transformer": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "vae": _WIDE_VAE,
    "text_encoder": _clip(768, 12, 12),
    "text_encoder_2": _T5_XXL,
}
_QWEN_SHIFT = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
# The text encoder's name for the id of each token.
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def _with_language_model(pipeline: str, transformer: Component, vae: Component, encoder: Component) -> Architecture:
    return Architecture(pipeline, (_FLOW, {}), {"transformer": transformer, "vae": vae, "text_encoder": encoder})


def _chat_tokenizer(*, vision: bool = False) -> Any:
    vocabulary = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], chat_template="{{ messages[-1].content }}!")
    if vision:
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values()], special_tokens=True)
    return tokenizer


def _qwen_editor(pipeline: str, **transformer: Any) -> Architecture:
    tokenizer = _chat_tokenizer(vision=True)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in _VISION_TOKENS.items()}
    models = {
        "transformer": ("QwenImageTransformer2DModel", transformer),
        "vae": ("AutoencoderKLQwenImage", {}),
        "text_encoder": ("Qwen2_5_VLForConditionalGeneration", {**_QWEN_VL_7B, **ids}),
    }
    return Architecture(pipeline, (_FLOW, _QWEN_SHIFT), models, {"processor": ["transformers", "Qwen2VLProcessor"]})


ARCHITECTURES: dict[str, Architecture] = {
    "half": Architecture("StableDiffusionPipeline", _DDIM, _sd(2), _NO_SAFETY_CHECKER),
    "sd15": Architecture("StableDiffusionPipeline", _DDIM, _sd(1), _NO_SAFETY_CHECKER),
    "narrow-sd15": Architecture("StableDiffusionPipeline", _DDIM, _NARROW_SD, _NO_SAFETY_CHECKER),
    "narrow-sdxl": Architecture("StableDiffusionXLPipeline", _DDIM, _NARROW_SDXL),
    "sdxl": Architecture(
        "StableDiffusionXLPipeline",
        _DDIM,
        {
            "unet": ("UNet2DConditionModel", _SDXL_UNET),
            "vae": _vae(),
            "text_encoder": _clip(768, 12, 12),
            "text_encoder_2": _clip(1280, 32, 20, projection=True),
        },
    ),
    "sd35": Architecture(
        "StableDiffusion3Pipeline",
        (_FLOW, {}),
        {
            "transformer": ("SD3Transformer2DModel", _SD35_LARGE),
            "vae": _WIDE_VAE,
            "text_encoder": _clip(768, 12, 12, projection=True),
            "text_encoder_2": _clip(1280, 32, 20, projection=True),
            "text_encoder_3": _T5_XXL,
        },
    ),
    "flux": Architecture("FluxPipeline", (_FLOW, {}), _FLUX),
    "kontext": Architecture("FluxKontextPipeline", (_FLOW, {"use_dynamic_shifting": True, "shift": 3.0}), _FLUX),
    "qwen-image": _with_language_model(
        "QwenImagePipeline",
        ("QwenImageTransformer2DModel", {}),
        ("AutoencoderKLQwenImage", {}),
        ("Qwen2_5_VLForConditionalGeneration", _QWEN_VL_7B),
    ),
    "qwen-image-edit": _qwen_editor("QwenImageEditPipeline"),
    # This is 2511. 2509 differs only in having no zero_cond_t.
    "qwen-image-edit-plus": _qwen_editor("QwenImageEditPlusPipeline", zero_cond_t=True),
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
    **{name: Architecture(**fields) for name, fields in WAN.items()},
}


def _write_model(folder: Path, library: str, class_name: str, config: dict[str, Any], *, weights: bool) -> None:
    is_encoder = library == "transformers"
    model_class = getattr(transformers if is_encoder else diffusers, class_name)
    if weights:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = model_class(model_class.config_class.from_dict(config)) if is_encoder else model_class(**config)
        (model.bfloat16() if torch.cuda.is_available() else model).save_pretrained(folder)
    else:
        model = empty_model(model_class, config)
        (model.config.save_pretrained if is_encoder else model.save_config)(folder)


def _tokenizer(encoder: str, *, vision: bool) -> tuple[str, Any]:
    """Return the class to name in model_index.json, and a stand-in for the encoder's tokenizer."""
    if encoder == "UMT5EncoderModel":
        pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters, *string.digits, *string.punctuation]
        return "T5TokenizerFast", transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)
    stand_in = letter_tokenizer(77) if encoder.startswith(("CLIP", "T5")) else _chat_tokenizer(vision=vision)
    return type(stand_in).__name__, stand_in


def _write_qwen_processor(folder: Path) -> None:
    size = {"shortest_edge": 56 * 56, "longest_edge": 3584 * 3584}  # Despite their names, these are areas.
    # Each part has its own file, as published. The processor itself would merge two into processor_config.json.
    transformers.Qwen2VLImageProcessor(size=size).save_pretrained(folder)
    transformers.Qwen2VLVideoProcessor(size=size).save_pretrained(folder)
    _chat_tokenizer(vision=True).save_pretrained(folder)


def write_pipeline(name: str, folder: Path, *, weights: bool) -> Path:
    """Does nothing if `folder` is already written. Tokenizers are stand-ins, which changes no shape.

    With a GPU, the weights are drawn there and stored in bf16, which takes seconds instead of minutes.
    """
    if (folder / "model_index.json").exists():
        return folder
    architecture = ARCHITECTURES[name]
    scheduler, options = architecture.scheduler
    index = {"_class_name": architecture.pipeline, "scheduler": ["diffusers", scheduler], **architecture.index}
    getattr(diffusers, scheduler)(**options).save_pretrained(folder / "scheduler")
    torch.manual_seed(0)
    for component, (class_name, config) in architecture.models.items():
        library = "transformers" if "encoder" in component else "diffusers"
        index[component] = [library, class_name]
        _write_model(folder / component, library, class_name, config, weights=weights)
        if component.startswith("text_encoder"):
            tokenizer = component.replace("text_encoder", "tokenizer")
            tokenizer_class, stand_in = _tokenizer(class_name, vision="processor" in index)
            stand_in.save_pretrained(folder / tokenizer)
            index[tokenizer] = ["transformers", tokenizer_class]
    if "processor" in index:
        _write_qwen_processor(folder / "processor")
    if "image_encoder" in architecture.models:
        squeezing = transformers.CLIPImageProcessor(size={"height": 224, "width": 224}, do_center_crop=False)
        squeezing.save_pretrained(folder / "image_processor")
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
