"""The published models, narrowed to a few thousand weights."""

import torch

from benchmarks.architectures import clip_sizes, narrowed
from benchmarks.published import PUBLISHED

WIDTH = 16
LATENTS = 4
_CLIP = {**clip_sizes(WIDTH, 2, 2), "vocab_size": 138, "max_position_embeddings": 48}
_CLIP_LENGTH = {"model_max_length": 48}
_CLIPS = {"text_encoder": _CLIP, "tokenizer": _CLIP_LENGTH, "text_encoder_2": _CLIP, "tokenizer_2": _CLIP_LENGTH}
_T5 = {"vocab_size": 31, "d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
# Two stages, which halve an image's sides.
_VAE = {
    "block_out_channels": [8, 8],
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    **{"layers_per_block": 1, "norm_num_groups": 4, "latent_channels": LATENTS, "sample_size": 32},
}
_UNET = {
    "block_out_channels": [8, 16],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    **{"sample_size": 8, "layers_per_block": 1, "norm_num_groups": 4},
    **{"cross_attention_dim": WIDTH, "attention_head_dim": 2, "transformer_layers_per_block": 1},
}
_HEADS = {"attention_head_dim": 8, "num_attention_heads": 2}
_LANGUAGE = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 264}
_LANGUAGE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_QWEN3 = {**_LANGUAGE, "head_dim": 8}


def _statistics(count):
    return {"latents_mean": [0.1, -0.2, 0.3, 0.0][:count], "latents_std": [1.5, 0.5, 2.0, 1.0][:count]}


def _sd(name):
    return narrowed(PUBLISHED[name], unet=_UNET, vae=_VAE, **_CLIPS)


def _sdxl(name="stabilityai/stable-diffusion-xl-base-1.0"):
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + WIDTH}
    return narrowed(_sd(name), unet={"cross_attention_dim": 2 * WIDTH, **added})


def _sd3():
    transformer = {**_HEADS, "sample_size": 8, "in_channels": LATENTS, "out_channels": LATENTS, "num_layers": 3}
    transformer |= {"joint_attention_dim": 3 * WIDTH, "caption_projection_dim": 16, "pooled_projection_dim": 2 * WIDTH}
    transformer |= {"pos_embed_max_size": 16, "dual_attention_layers": [0]}
    model = PUBLISHED["stabilityai/stable-diffusion-3.5-medium"]
    return narrowed(model, transformer=transformer, vae=_VAE, text_encoder_3={**_T5, "d_model": 3 * WIDTH}, **_CLIPS)


def _flux(name):
    transformer = {**_HEADS, "in_channels": 16, "num_layers": 2, "num_single_layers": 2, "axes_dims_rope": [2, 2, 4]}
    transformer |= {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    # Fill has a channel for each of the four pixels of a latent position.
    if wide := {"FLUX.1-Fill-dev": 48, "FLUX.1-Canny-dev": 32}.get(name):
        transformer |= {"in_channels": wide, "out_channels": 16}
    encoders = {"text_encoder": _CLIP, "tokenizer": _CLIP_LENGTH, "text_encoder_2": _T5}
    return narrowed(PUBLISHED[f"black-forest-labs/{name}"], transformer=transformer, vae=_VAE, **encoders)


def _flux2(name):
    transformer = {**_HEADS, "in_channels": 8, "num_layers": 1, "num_single_layers": 2}
    transformer |= {"joint_attention_dim": 2 * WIDTH, "axes_dims_rope": [2, 2, 2, 2]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    mistral = {"text_config": _QWEN3, "vision_config": {**vision, "image_size": 8, "patch_size": 2}}
    return narrowed(
        PUBLISHED[f"black-forest-labs/{name}"],
        transformer=transformer,
        vae={**_VAE, "latent_channels": 2},
        text_encoder=_QWEN3 if "klein" in name else mistral,
    )


def _z_image(name):
    transformer = {"in_channels": LATENTS, "dim": 16, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2}
    transformer |= {"n_kv_heads": 2, "cap_feat_dim": WIDTH, "axes_dims": [2, 2, 4], "axes_lens": [600, 32, 32]}
    return narrowed(PUBLISHED[f"Tongyi-MAI/{name}"], transformer=transformer, vae=_VAE, text_encoder=_QWEN3)


def _qwen(name):
    # The editors' pipelines scale each reference to a megapixel, which fewer stages would leave too many tokens.
    stages = 4 if "Edit" in name else 1
    vae = {"base_dim": 4, "z_dim": LATENTS, "dim_mult": [1] * stages + [2], "temperal_downsample": [True] * stages}
    transformer = {**_HEADS, "in_channels": 16, "out_channels": LATENTS, "num_layers": 2, "joint_attention_dim": WIDTH}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}
    return narrowed(
        PUBLISHED[f"Qwen/{name}"],
        transformer={**transformer, "axes_dims_rope": [2, 2, 4]},
        vae={**vae, "num_res_blocks": 1, **_statistics(LATENTS)},
        text_encoder={
            "text_config": {
                **_LANGUAGE,
                "bos_token_id": 262,
                "eos_token_id": 263,
                "rope_scaling": {"mrope_section": [1, 1, 2]},
            },
            "vision_config": {**vision, "patch_size": 2},
        },
        processor={"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 16 * 16}},
    )


def _sana(name):
    transformer = {**_HEADS, "in_channels": LATENTS, "out_channels": LATENTS, "num_layers": 3, "sample_size": 8}
    transformer |= {"num_cross_attention_heads": 4, "cross_attention_head_dim": 4, "cross_attention_dim": 16}
    half = {"block_out_channels": [8, 8, 8], "layers_per_block": [1, 1, 1], "qkv_multiscales": [[], [], [5]]}
    half["block_types"] = ["ResBlock", "ResBlock", "EfficientViTBlock"]
    vae = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in half.items()}
    return narrowed(
        PUBLISHED[f"Efficient-Large-Model/{name}_diffusers"],
        transformer={**transformer, "caption_channels": WIDTH},
        vae={**vae, "latent_channels": LATENTS, "attention_head_dim": 4},
        text_encoder={**_QWEN3, "num_hidden_layers": 2},
    )


def _wan(name):
    model = PUBLISHED[f"Wan-AI/{name}-{'d' if 'VACE' in name else 'D'}iffusers"]
    vae = {"base_dim": 4, "z_dim": LATENTS, "dim_mult": [1, 1, 2], "temperal_downsample": [True, True]}
    vae |= {"num_res_blocks": 1, "scale_factor_spatial": 4, **_statistics(LATENTS)}
    if "TI2V" in name:
        vae |= {"decoder_base_dim": 4, "dim_mult": [1, 2, 2], "scale_factor_spatial": 8}
    transformer = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 2, "freq_dim": 16}
    transformer |= {"out_channels": LATENTS, "text_dim": WIDTH, "rope_max_seq_len": 64}
    transformer["in_channels"] = 2 * LATENTS + 4 if "-I2V" in name else LATENTS
    if "VACE" in name:
        transformer |= {"num_layers": 3, "vace_layers": [0, 2], "vace_in_channels": 2 * LATENTS + 4 * 4}
    if model.parts.get("image_encoder"):
        transformer |= {"image_dim": 8, "added_kv_proj_dim": 24}
    return narrowed(
        model,
        transformer=transformer,
        transformer_2=transformer,
        vae=vae,
        text_encoder=_T5,
        image_encoder={**clip_sizes(8, 2, 2), "intermediate_size": 8, "image_size": 8, "patch_size": 4},
        image_processor={"size": {"height": 8, "width": 8}},
    )


_PIXEL_UNET = {
    "block_out_channels": [8, 16],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    **{"sample_size": 16, "layers_per_block": 1, "norm_num_groups": 4},
}

TINY = {
    "sd": _sd("stable-diffusion-v1-5/stable-diffusion-v1-5"),
    "sd_v": _sd("stabilityai/stable-diffusion-2-1"),
    "sdxl": _sdxl(),
    "sd_inpainting": _sd("stable-diffusion-v1-5/stable-diffusion-inpainting"),
    "sd_pix2pix": _sd("timbrooks/instruct-pix2pix"),
    "sdxl_inpainting": _sdxl("diffusers/stable-diffusion-xl-1.0-inpainting-0.1"),
    "flux_fill": _flux("FLUX.1-Fill-dev"),
    "flux_canny": _flux("FLUX.1-Canny-dev"),
    "wan_vace": _wan("Wan2.1-VACE-1.3B"),
    "sd3": _sd3(),
    "flux": _flux("FLUX.1-dev"),
    "flux_schnell": _flux("FLUX.1-schnell"),
    "flux_kontext": _flux("FLUX.1-Kontext-dev"),
    "flux2": _flux2("FLUX.2-dev"),
    "flux2_klein": _flux2("FLUX.2-klein-base-4B"),
    "flux2_klein_distilled": _flux2("FLUX.2-klein-4B"),
    "qwen_image": _qwen("Qwen-Image"),
    "qwen_image_edit": _qwen("Qwen-Image-Edit"),
    "qwen_image_edit_plus": _qwen("Qwen-Image-Edit-2511"),
    "z_image": _z_image("Z-Image"),
    "z_image_turbo": _z_image("Z-Image-Turbo"),
    "sana": _sana("Sana_1600M_1024px_BF16"),
    "sana_1_5": _sana("SANA1.5_1.6B_1024px"),
    "wan": _wan("Wan2.1-T2V-1.3B"),
    "wan_i2v": _wan("Wan2.1-I2V-14B-480P"),
    "wan_experts": _wan("Wan2.2-T2V-A14B"),
    "wan_i2v_experts": _wan("Wan2.2-I2V-A14B"),
    "wan_ti2v": _wan("Wan2.2-TI2V-5B"),
    "unconditional": narrowed(PUBLISHED["google/ddpm-cifar10-32"], unet=_PIXEL_UNET),
}


@torch.no_grad()
def enliven(model):
    """As initialised, these weights would hide mistakes: they are zeros, ones, or too small to show in an image."""
    kind = type(model).__name__
    for name, tensor in model.state_dict().items():
        if name.endswith("pad_token"):
            tensor.normal_()
        elif name == "bn.running_mean":
            tensor.normal_(std=0.3)
        elif name == "bn.running_var":
            tensor.uniform_(0.3, 3)
        elif kind == "Flux2Transformer2DModel" and "modulation" in name:
            tensor.mul_(8)
        elif kind.startswith(("Qwen2", "Qwen3", "Mistral", "Gemma")) and tensor.ndim == 2:
            tensor.normal_(std=0.2)
