"""Context-parallel plans: where a transformer's tokens are divided among ranks, and where they meet again.

The plans here serve `shard()`, which has no family to ask. A family adds its own through `context_plans`.
A ControlNet divides its tokens as its transformer does, so its residuals stay on their ranks.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardtrain.utils.errors import ShardtrainError

# A stream is a sequence of tokens that is divided on its own.
IMAGE, TEXT, BOTH = "image", "text", "both"


class Cut(NamedTuple):
    """A tensor that is divided along its tokens, as it enters or leaves a module."""

    # A pattern of names, in which `*` is any one part and `-1` the last of a list. The model itself is "".
    modules: str
    # The name of an argument; or else the place in the output, which is None if that is a tensor.
    value: str | int | None
    stream: str
    dim: int = 1
    # Whether the tokens are a grid over all dimensions from `dim` on.
    is_grid: bool = False


class ContextPlan(NamedTuple):
    """How context parallelism divides one class of model."""

    cuts: tuple[Cut, ...]
    # The attention modules, each with the streams that it attends over.
    attention: Mapping[str, tuple[str, ...]]
    # The modules whose outputs are made whole again, each with its stream.
    gathers: Mapping[str, str]
    # The config's key for the number of attention heads.
    heads: str = "num_attention_heads"
    # The arguments for a text and its mask, where a text may be shorter than the group.
    masked_text: tuple[str, str] | None = None


def _controlnet(plan: ContextPlan, *cuts: Cut) -> ContextPlan:
    return plan._replace(cuts=(*plan.cuts, *cuts), gathers={})


_JOINT = {"transformer_blocks.*.attn": (IMAGE, TEXT)}
_OUTPUT = {"proj_out": IMAGE}
_SD3 = ContextPlan(
    (Cut("pos_embed", None, IMAGE), Cut("", "encoder_hidden_states", TEXT)),
    {**_JOINT, "transformer_blocks.*.attn2": (IMAGE,)},
    _OUTPUT,
)
_FLUX = ContextPlan(
    (
        *(Cut("", name, IMAGE, -2) for name in ("hidden_states", "img_ids")),
        *(Cut("", name, TEXT, -2) for name in ("encoder_hidden_states", "txt_ids")),
    ),
    {**_JOINT, "single_transformer_blocks.*.attn": (IMAGE, TEXT)},
    _OUTPUT,
)
_QWEN = ContextPlan(
    (
        Cut("", "hidden_states", IMAGE),
        Cut("pos_embed", 0, IMAGE, 0),
        Cut("pos_embed", 1, TEXT, 0),
        # Only here, since the model sizes its rotary table by the text that it is given.
        Cut("transformer_blocks.0", "encoder_hidden_states", TEXT),
        Cut("transformer_blocks.*", "encoder_hidden_states_mask", TEXT),
        Cut("transformer_blocks.*", "modulate_index", IMAGE),
    ),
    _JOINT,
    _OUTPUT,
    masked_text=("encoder_hidden_states", "encoder_hidden_states_mask"),
)
# Every rank keeps the whole text, so its cross-attention needs nothing from the others.
_WAN = ContextPlan(
    (
        Cut("", "timestep", IMAGE),
        Cut("patch_embedding", None, IMAGE, 2, is_grid=True),
        *(Cut("rope", place, IMAGE) for place in (0, 1)),
    ),
    {"blocks.*.attn1": (IMAGE,)},
    _OUTPUT,
)


def _z_image(stacks: dict[str, str], first: dict[str, str], gathers: dict[str, str], *cuts: Cut) -> ContextPlan:
    """Divide the tokens again at each stack of blocks, since Z-Image packs them anew for each."""
    starts = (Cut(f"{name}.0", first.get(name, "x"), stream) for name, stream in stacks.items())
    tables = (
        Cut(f"{name}.*", table, stream) for name, stream in stacks.items() for table in ("attn_mask", "freqs_cis")
    )
    refined = {f"{name}.-1": stream for name, stream in stacks.items() if stream == IMAGE}
    attention = {f"{name}.*.attention": (stream,) for name, stream in stacks.items()}
    return ContextPlan((*starts, *tables, *cuts), attention, refined | gathers, "n_heads")


PLANS = {
    "SD3Transformer2DModel": _SD3,
    "SD3ControlNetModel": _controlnet(_SD3, Cut("pos_embed_input", None, IMAGE)),
    "FluxTransformer2DModel": _FLUX,
    "FluxControlNetModel": _controlnet(_FLUX, Cut("", "controlnet_cond", IMAGE)),
    "Flux2Transformer2DModel": _FLUX,
    "QwenImageTransformer2DModel": _QWEN,
    "QwenImageControlNetModel": _controlnet(_QWEN, Cut("", "controlnet_cond", IMAGE)),
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN._replace(
        cuts=(*_WAN.cuts, Cut("vace_patch_embedding", None, IMAGE, 2, is_grid=True)),
        attention={**_WAN.attention, "vace_blocks.*.attn1": (IMAGE,)},
    ),
    "ZImageTransformer2DModel": _z_image({"noise_refiner": IMAGE, "layers": BOTH}, {}, {"all_final_layer.*": BOTH}),
    "ZImageControlNetModel": _z_image(
        {"noise_refiner": IMAGE, "control_noise_refiner": IMAGE, "control_layers": BOTH},
        {"control_layers": "c"},
        {},
        Cut("control_layers.0", "x", BOTH),
    ),
}
# With any of these in its config, a model moves tokens in a way that its plan does not follow.
_UNPLANNED = ("add_control_noise_refiner", "siglip_feat_dim", "conditioning_embedding_channels", "num_mode")


def add_plans(plans: Mapping[str, ContextPlan]) -> None:
    for class_name, plan in plans.items():
        if PLANS.setdefault(class_name, plan) != plan:
            raise ShardtrainError(f"{class_name} already has another context-parallel plan")


def is_planned(config: Mapping[str, Any]) -> bool:
    return not any(config.get(key) for key in _UNPLANNED)


def context_sizes(class_name: str, config: Mapping[str, Any], ranks: int) -> list[int]:
    """List the sizes of a context group that work for a model on so many ranks, which always include 1."""
    plan = PLANS.get(class_name) if is_planned(config) else None
    heads = config[plan.heads] if plan else 1
    return [size for size in range(1, heads + 1) if heads % size == ranks % size == 0]


def check_context_size(size: int, class_name: str, config: Mapping[str, Any], ranks: int, flag: str) -> None:
    if size in (sizes := context_sizes(class_name, config, ranks)):
        return
    if class_name not in PLANS:
        reason = f"a {class_name} is none of the transformers whose tokens can be divided"
    elif unplanned := [key for key in _UNPLANNED if config.get(key)]:
        reason = f"the tokens of a {class_name} with {unplanned[0]} cannot be divided"
    else:
        reason = f"it must divide both the {ranks} ranks and the {config[PLANS[class_name].heads]} attention heads"
    raise ShardtrainError(f"{flag} {size}: {reason}. The sizes that work: {', '.join(map(str, sizes))}")
