"""What each tool calls a LoRA's layers and tensors. Reading and writing both go by this one table.

docs/exporting.md says which source each format is from.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import count

# From a pattern of diffusers' names for layers to their name elsewhere. Layers that get one name are one layer there.
Naming = Mapping[str, str]

_QKV, _ADDED_QKV = r"attn\.to_[qkv]", r"attn\.add_[qkv]_proj"
_DOUBLE, _SINGLE = r"transformer_blocks\.(\d+)\.", r"single_transformer_blocks\.(\d+)\."
# The order of the rows in a fused layer.
FUSED_ORDER = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", "proj_mlp")


def _within(pattern: str, name: str, naming: Naming) -> dict[str, str]:
    return {pattern + inner: name + other for inner, other in naming.items()}


def _two_layers(pattern: str, first: str, second: str) -> dict[str, str]:
    return {rf"{pattern}\.linear_1": first, rf"{pattern}\.linear_2": second}


def _joint_block(image: tuple[str, ...], text: tuple[str, ...]) -> dict[str, str]:
    """Name each stream's modulation, its attention's two layers, and its feed-forward's two."""
    ours = (r"norm1\.linear", _QKV, r"attn\.to_out\.0", r"ff\.(?:net\.0\.proj|linear_in)", r"ff\.(?:net\.2|linear_out)")
    added = (r"norm1_context\.linear", _ADDED_QKV, r"attn\.to_add_out", *(f"ff_context{ff[2:]}" for ff in ours[3:]))
    return dict(zip((*ours, *added), (*image, *text), strict=True))


def _flux_stream(name: str) -> tuple[str, ...]:
    return tuple(f"{name}_{layer}" for layer in ("mod.lin", "attn.qkv", "attn.proj", "mlp.0", "mlp.2"))


def _mmdit_stream(name: str) -> tuple[str, ...]:
    return tuple(
        f"{name}_block.{layer}" for layer in ("adaLN_modulation.1", "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    )


def _diffsynth_stream(name: str) -> tuple[str, ...]:
    return (f"norm1_{name}.linear", f"attn.{name}_to_qkv", f"attn.{name}_to_out", f"ff_{name}.0", f"ff_{name}.2")


_FINAL_LAYER = {r"norm_out\.linear": "final_layer.adaLN_modulation.1", "proj_out": "final_layer.linear"}
_BFL = {
    **_within(_DOUBLE, r"double_blocks.\1.", _joint_block(_flux_stream("img"), _flux_stream("txt"))),
    **_within(
        _SINGLE,
        r"single_blocks.\1.",
        {
            rf"(?:{_QKV}|proj_mlp|attn\.to_qkv_mlp_proj)": "linear1",
            r"(?:proj_out|attn\.to_out)": "linear2",
            r"norm\.linear": "modulation.lin",
        },
    ),
    **_two_layers(r"time_\w+_embed\.timestep_embedder", "time_in.in_layer", "time_in.out_layer"),
    **_two_layers(r"time_\w+_embed\.guidance_embedder", "guidance_in.in_layer", "guidance_in.out_layer"),
    **_two_layers(r"time_text_embed\.text_embedder", "vector_in.in_layer", "vector_in.out_layer"),
    r"(\w+_stream_modulation\w*)\.linear": r"\1.lin",
    **{"x_embedder": "img_in", "context_embedder": "txt_in", **_FINAL_LAYER},
}
_DIFFSYNTH_FLUX = {
    **_within(_DOUBLE, r"blocks.\1.", _joint_block(_diffsynth_stream("a"), _diffsynth_stream("b"))),
    **_within(
        _SINGLE,
        r"single_blocks.\1.",
        {rf"(?:{_QKV}|proj_mlp)": "to_qkv_mlp", "proj_out": "proj_out", r"norm\.linear": "norm.linear"},
    ),
    **_two_layers(r"time_text_embed\.timestep_embedder", *(f"time_embedder.timestep_embedder.{n}" for n in (0, 2))),
    **_two_layers(r"time_text_embed\.guidance_embedder", *(f"guidance_embedder.timestep_embedder.{n}" for n in (0, 2))),
    **_two_layers(r"time_text_embed\.text_embedder", "pooled_text_embedder.0", "pooled_text_embedder.2"),
    **{r"norm_out\.linear": "final_norm_out.linear", "proj_out": "final_proj_out"},
}
_XLABS = {
    **_within(
        _DOUBLE,
        r"double_blocks.\1.processor.",
        {
            _QKV: "qkv_lora1",
            _ADDED_QKV: "qkv_lora2",
            r"attn\.to_out\.0": "proj_lora1",
            r"attn\.to_add_out": "proj_lora2",
        },
    ),
    **_within(_SINGLE, r"single_blocks.\1.processor.", {_QKV: "qkv", "proj_out": "proj"}),
}
_MMDIT = {
    **_within(
        _DOUBLE,
        r"joint_blocks.\1.",
        _joint_block(_mmdit_stream("x"), _mmdit_stream("context"))
        | {r"attn2\.to_[qkv]": "x_block.attn2.qkv", r"attn2\.to_out\.0": "x_block.attn2.proj"},
    ),
    **_two_layers(r"time_text_embed\.timestep_embedder", "t_embedder.mlp.0", "t_embedder.mlp.2"),
    **_two_layers(r"time_text_embed\.text_embedder", "y_embedder.mlp.0", "y_embedder.mlp.2"),
    **{r"pos_embed\.proj": "x_embedder.proj", **_FINAL_LAYER},
}
_LUMINA = {
    r"(.*\.attention)\.to_[qkv]": r"\1.qkv",
    r"(.*\.attention)\.to_out\.0": r"\1.out",
    r"all_(x_embedder|final_layer)\.2-1(.*)": r"\1\2",
}
WAN_BLOCK = r"((?:vace_)?blocks\.\d+)"
_WAN = {
    rf"{WAN_BLOCK}\.attn1\.to_(q|k|v|o)(ut\.0)?": r"\1.self_attn.\2",
    rf"{WAN_BLOCK}\.attn2\.to_(q|k|v|o)(ut\.0)?": r"\1.cross_attn.\2",
    rf"{WAN_BLOCK}\.attn2\.add_(k|v)_proj": r"\1.cross_attn.\2_img",
    rf"{WAN_BLOCK}\.ffn\.net\.(0|2)(\.proj)?": r"\1.ffn.\2",
    **_two_layers(r"condition_embedder\.(time|text)_embedder", r"\1_embedding.0", r"\1_embedding.2"),
    r"condition_embedder\.time_proj": "time_projection.1",
    r"condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"(vace_blocks\.\d+)\.proj_in": r"\1.before_proj",
    r"(vace_blocks\.\d+)\.proj_out": r"\1.after_proj",
    **{"((?:vace_)?patch_embedding)": r"\1", "proj_out": "head.head"},
}
_ADDED_EMBEDDING = _two_layers("add_embedding", "label_emb.0.0", "label_emb.0.2")
# Before peft, diffusers kept its adapters in the attention processors.
_PROCESSORS = {r"(.*\.attn\d)\.(to_[qkv]|to_out)(\.0)?": r"\1.processor.\2"}
_OLD_CLIP = {r"(.*)\.(q|k|v|out)_proj": r"\1.to_\2"}

UNET = "UNet2DConditionModel"
# By the denoiser's class. The first of each is that of the model's authors, which kohya's tools and ComfyUI use.
NAMINGS: dict[str, tuple[Naming, ...]] = {
    UNET: (_PROCESSORS,),
    "SD3Transformer2DModel": (_MMDIT,),
    "FluxTransformer2DModel": (_BFL, _DIFFSYNTH_FLUX, _XLABS),
    "Flux2Transformer2DModel": (_BFL,),
    "QwenImageTransformer2DModel": ({},),
    "ZImageTransformer2DModel": (_LUMINA,),
    "WanTransformer3DModel": (_WAN,),
    "WanVACETransformer3DModel": (_WAN,),
    "CLIPTextModel": (_OLD_CLIP,),
    "CLIPTextModelWithProjection": (_OLD_CLIP,),
}

# What comes before a layer's name, with underscores for its dots.
DENOISER_PREFIXES: tuple[str, ...] = (
    *("", "transformer_", "transformer_2_", "unet_", "diffusion_model_", "model_diffusion_model_"),
    *("lora_unet_", "lora_transformer_", "lycoris_", "base_model_model_", "pipe_dit_", "pipe_unet_"),
)
# By a text encoder's place in the pipeline. A T5 is the third to kohya's tools, wherever it stands.
ENCODER_PREFIXES = {
    "text_encoder": ("text_encoder_", "lora_te_", "lora_te1_", "text_encoders_clip_l_transformer_"),
    "text_encoder_2": ("text_encoder_2_", "lora_te2_", "text_encoders_clip_g_transformer_"),
    "text_encoder_3": ("text_encoder_3_", "lora_te3_", "text_encoders_t5xxl_transformer_"),
}

# What follows a layer's name. peft may put an adapter's name in it.
_NAMED = r"(?:\.(?!weight$|bias$)[\w-]+)?"
TENSORS = {
    "down": rf"(?:\.lora_A|\.lora_down|(?:[._]lora|\.lora_linear_layer)?\.down){_NAMED}(?:\.weight)?",
    "up": rf"(?:\.lora_B|\.lora_up|(?:[._]lora|\.lora_linear_layer)?\.up){_NAMED}(?:\.weight)?",
    # LyCORIS may split a convolution's `down` in two.
    "middle": r"\.lora_mid\.weight",
    "alpha": r"(?:[._]lora)?\.alpha",
    # The first is scaled like `up`, and the second is added as it is.
    "bias": rf"\.lora_B{_NAMED}\.bias",
    "bias difference": r"\.diff_b",
    "magnitudes": rf"\.(?:lora_magnitude_vector{_NAMED}(?:\.weight)?|dora_scale|magnitude)",
}
# The keys by which other kinds of adapter are known.
OTHER_ADAPTERS = {
    r"\.lokr_": "LoKr",
    r"\.hada_": "LoHa",
    r"\.b?oft_": "OFT",
    r"\.(on_input|ia3_l)": "IA3",
    r"\.[ab][12]\.weight$": "GLoRA",
    r"\.(diff|diff_b|set_weight|[wb]_norm)$": "changes to whole weights",
}


def renamed(layer: str, naming: Naming) -> str | None:
    return next(
        (match.expand(name) for pattern, name in naming.items() if (match := re.fullmatch(pattern, layer))), None
    )


def kohya_stem(prefix: str, layer: str) -> str:
    """Name a layer of SD or SDXL for a file that kohya's tools, ComfyUI and diffusers all read."""
    # diffusers passes over these two under its own names.
    return f"{prefix}_{(renamed(layer, _ADDED_EMBEDDING) or layer).replace('.', '_')}"


def namings_of(class_name: str, layers: Collection[str]) -> tuple[Naming, ...]:
    listed = NAMINGS.get(class_name, ())
    return (dict(ldm_naming(layers)), *listed) if class_name == UNET else listed


def ldm_naming(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the original UNet's names, given those of a model's layers or tensors, since it numbers them through."""
    resnet = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
    resnet |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}

    def members(prefix: str) -> range:
        return range(len({found[1] for name in names if (found := re.match(rf"{prefix}\.(\d+)\.", name))}))

    def stage(ours: str, index: int, theirs: str, first: int = 0) -> Iterator[tuple[str, str]]:
        yield from _within(rf"{ours}\.resnets\.{index}\.", f"{theirs}.{first}.", resnet).items()
        yield rf"{ours}\.attentions\.{index}\.(.*)", rf"{theirs}.1.\1"

    yield from {"conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "conv_out": "out.2"}.items()
    yield from _two_layers("time_embedding", "time_embed.0", "time_embed.2").items()
    yield from _ADDED_EMBEDDING.items()
    yield from (*stage("mid_block", 0, "middle_block"), *stage("mid_block", 1, "middle_block", first=2))
    inputs, outputs = count(1), count()
    for level in members("down_blocks"):
        down, up = rf"down_blocks\.{level}", rf"up_blocks\.{level}"
        for index in members(rf"{down}\.resnets"):
            yield from stage(down, index, f"input_blocks.{next(inputs)}")
        yield rf"{down}\.downsamplers\.0\.conv", f"input_blocks.{next(inputs)}.0.op"
        blocks = [f"output_blocks.{next(outputs)}" for _ in members(rf"{up}\.resnets")]
        for index, block in enumerate(blocks):
            yield from stage(up, index, block)
        place = 2 if members(rf"{up}\.attentions") else 1
        yield rf"{up}\.upsamplers\.0\.conv", f"{blocks[-1]}.{place}.conv"
