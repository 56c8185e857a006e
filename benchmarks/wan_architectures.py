"""The architectures of Wan 2.1 and 2.2. The stock classes' defaults are those of Wan 2.1 T2V 14B."""

from typing import Any

_UMT5_XXL = {
    **{"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24},
    **{"feed_forward_proj": "gated-gelu", "vocab_size": 256384},
}
_CLIP_VIT_H = {
    **{"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16},
    **{"patch_size": 14, "projection_dim": 1024, "hidden_act": "gelu"},
}
_WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
_WAN_5B = {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48, "out_channels": 48}
_WAN_5B_VAE = {
    **{"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True},
    **{"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
    **{"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},  # Stand-ins.
}
_ABSENT = [None, None]


def _wan(
    pipeline: str, transformer: dict[str, Any], *, vae: dict[str, Any] | None = None, shift: float = 3.0, **index: Any
) -> dict[str, Any]:
    scheduler = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    models = {
        "transformer": ("WanTransformer3DModel", transformer),
        "vae": ("AutoencoderKLWan", vae or {}),
        "text_encoder": ("UMT5EncoderModel", _UMT5_XXL),
    }
    if index.get("boundary_ratio"):
        models["transformer_2"] = models["transformer"]
    if transformer.get("image_dim"):
        models["image_encoder"] = ("CLIPVisionModelWithProjection", _CLIP_VIT_H)
        index["image_processor"] = ["transformers", "CLIPImageProcessor"]
    return {"pipeline": pipeline, "scheduler": ("UniPCMultistepScheduler", scheduler), "models": models, "index": index}


# The fields of each one's Architecture.
WAN = {
    "wan-1.3b": _wan("WanPipeline", _WAN_1_3B),
    "wan-14b": _wan("WanPipeline", {}),
    "wan-i2v-14b": _wan("WanImageToVideoPipeline", {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}),
    "wan2.2-a14b": _wan("WanPipeline", {}, boundary_ratio=0.875),
    "wan2.2-i2v-a14b": _wan(
        "WanImageToVideoPipeline",
        {"in_channels": 36},
        boundary_ratio=0.9,
        image_encoder=_ABSENT,
        image_processor=_ABSENT,
    ),
    "wan2.2-5b": _wan(
        "WanPipeline",
        _WAN_5B,
        vae=_WAN_5B_VAE,
        shift=5.0,
        transformer_2=_ABSENT,
        boundary_ratio=None,
        expand_timesteps=True,
    ),
}
