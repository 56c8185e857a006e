"""The keys of each model in its authors' files. docs/exporting.md says what they were checked against."""

import re
from collections.abc import Callable, Collection

from shardtrain.export.lora.keys import NAMINGS, WAN_BLOCK, Naming, ldm_naming, renamed

# Given all of a model's keys, this returns the table of their names in the file. An empty name leaves a tensor out.
Layout = Callable[[Collection[str]], Naming]

_LEFT_OUT = {".*": ""}


def _of_tensors(layers: Naming) -> dict[str, str]:
    """Turn the names of layers into those of their weights and biases."""
    return {rf"{pattern}\.(?P<part>weight|bias)": rf"{name}.\g<part>" for pattern, name in layers.items()}


def unet(keys: Collection[str]) -> Naming:
    return _of_tensors(dict(ldm_naming(keys)))


def vae(keys: Collection[str]) -> Naming:
    layers = {
        r"((?:post_)?quant_conv|\w+\.conv_in|\w+\.conv_out)": r"\1",
        r"(\w+)\.conv_norm_out": r"\1.norm_out",
        r"(\w+)\.mid_block\.resnets\.0\.(\w+)": r"\1.mid.block_1.\2",
        r"(\w+)\.mid_block\.resnets\.1\.(\w+)": r"\1.mid.block_2.\2",
    }
    # Early diffusers files have the second names.
    attention = {"group_norm": "norm", "to_q|query": "q", "to_k|key": "k", "to_v|value": "v"}
    for ours, theirs in (attention | {r"to_out\.0|proj_attn": "proj_out"}).items():
        layers[rf"(\w+)\.mid_block\.attentions\.0\.(?:{ours})"] = rf"\1.mid.attn_1.{theirs}"
    levels = len({key.split(".")[2] for key in keys if key.startswith("decoder.up_blocks.")})
    for level in range(levels):
        # The original decoder numbers its levels from the output.
        for half, way, number in (("encoder", "down", level), ("decoder", "up", levels - 1 - level)):
            ours, theirs = rf"{half}\.{way}_blocks\.{level}", f"{half}.{way}.{number}"
            layers[rf"{ours}\.resnets\.(\d+)\.conv_shortcut"] = rf"{theirs}.block.\1.nin_shortcut"
            layers[rf"{ours}\.resnets\.(\d+\.\w+)"] = rf"{theirs}.block.\1"
            layers[rf"{ours}\.{way}samplers\.0\.conv"] = f"{theirs}.{way}sample.conv"
    return _of_tensors(layers)


def clip(keys: Collection[str]) -> Naming:
    """Name the text model, whatever version of transformers saved it. A file may hold more of a CLIP."""
    return {
        r"(?:text_model\.)?((?:embeddings|encoder|final_layer_norm)\..*\b(?:weight|bias))": r"text_model.\1"
    } | _LEFT_OUT


def open_clip(keys: Collection[str]) -> Naming:
    ours, theirs = r"(?:text_model\.)?encoder\.layers\.(\d+)\.", r"transformer.resblocks.\1."
    layers = {
        r"(?:text_model\.)?embeddings\.token_embedding": "token_embedding",
        r"(?:text_model\.)?final_layer_norm": "ln_final",
        rf"{ours}layer_norm(\d)": rf"{theirs}ln_\2",
        rf"{ours}self_attn\.out_proj": f"{theirs}attn.out_proj",
        rf"{ours}mlp\.fc1": f"{theirs}mlp.c_fc",
        rf"{ours}mlp\.fc2": f"{theirs}mlp.c_proj",
    }
    return {
        **_of_tensors(layers),
        rf"{ours}self_attn\.[qkv]_proj\.(weight|bias)": rf"{theirs}attn.in_proj_\2",
        r"(?:text_model\.)?embeddings\.position_embedding\.weight": "positional_embedding",
        r"text_projection\.weight": "text_projection",
        **_LEFT_OUT,
    }


def flux(keys: Collection[str]) -> Naming:
    naming = _of_tensors(NAMINGS["FluxTransformer2DModel"][0])
    for ours, theirs in (("q", "query"), ("k", "key")):
        norm = f"norm.{theirs}_norm.scale"
        naming[rf"transformer_blocks\.(\d+)\.attn\.norm_{ours}\.weight"] = rf"double_blocks.\1.img_attn.{norm}"
        naming[rf"transformer_blocks\.(\d+)\.attn\.norm_added_{ours}\.weight"] = rf"double_blocks.\1.txt_attn.{norm}"
        naming[rf"single_transformer_blocks\.(\d+)\.attn\.norm_{ours}\.weight"] = rf"single_blocks.\1.{norm}"
    return naming


def qwen_image(keys: Collection[str]) -> Naming:
    return {".*": r"\g<0>"}


def wan(keys: Collection[str]) -> Naming:
    norms = {
        rf"{WAN_BLOCK}\.attn1\.(norm_[qk])": r"\1.self_attn.\2",
        rf"{WAN_BLOCK}\.attn2\.(norm_[qk])": r"\1.cross_attn.\2",
        rf"{WAN_BLOCK}\.attn2\.norm_added_k": r"\1.cross_attn.norm_k_img",
        rf"{WAN_BLOCK}\.norm2": r"\1.norm3",
        r"condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
        r"condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    }
    return {
        **_of_tensors({**NAMINGS["WanTransformer3DModel"][0], **norms}),
        rf"{WAN_BLOCK}\.scale_shift_table": r"\1.modulation",
        "scale_shift_table": "head.modulation",
        r"condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
        # diffusers' files may have this, and its model does not.
        r".*\.norm_added_q\.weight": "",
    }


# The transformers that are a file by themselves, by their class.
TRANSFORMERS: dict[str, Layout] = {
    "FluxTransformer2DModel": flux,
    "QwenImageTransformer2DModel": qwen_image,
    "WanTransformer3DModel": wan,
    "WanVACETransformer3DModel": wan,
}


def grouped_keys(keys: Collection[str], layout: Layout) -> dict[str | None, list[str]]:
    """Return a model's keys by their name in the file, in the order of its rows. Those under None have no name."""
    naming = layout(keys)
    groups: dict[str | None, dict[int, str]] = {}
    for key in keys:
        if (name := renamed(key, naming)) != "":
            # A file may hold one tensor under two spellings.
            groups.setdefault(name, {}).setdefault(_place_when_fused(key), key)
    return {name: [own[place] for place in sorted(own)] for name, own in groups.items()}


def _place_when_fused(key: str) -> int:
    found = re.search(r"[._]([qkv])(?:_proj)?\.\w+$", key)
    return "qkv".index(found[1]) if found else 3
