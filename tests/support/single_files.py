"""The single-file layout of the original Stable Diffusion releases."""

import re

from safetensors.torch import save_file

_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
_RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
# For the tiny UNet, whose stages have one resnet on the way down and two on the way up.
_UNET = [
    *((rf"(resnets\.\d\.){new}\.", rf"\1{old}.") for new, old in _RESNET.items()),
    (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (
        r"down_blocks\.(\d)\.(resnets|attentions)\.0",
        lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] != 'resnets')}",
    ),
    (r"down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    (r"mid_block\.attentions\.0", "middle_block.1"),
    (
        r"up_blocks\.(\d)\.(resnets|attentions)\.(\d)",
        lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}",
    ),
    (r"up_blocks\.0\.upsamplers\.0", "output_blocks.1.2"),
]
_VAE = [
    (r"conv_norm_out", "norm_out"),
    (r"down_blocks\.(\d)", r"down.\1"),
    (r"up_blocks\.(\d)", lambda m: f"up.{1 - int(m[1])}"),
    (r"(down|up)samplers\.0", r"\1sample"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"resnets", "block"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
    (r"group_norm", "norm"),
]


def write_single_file(pipeline, path):
    tensors = {}
    for model, prefix, rules in (
        (pipeline.unet, "model.diffusion_model.", _UNET),
        (pipeline.vae, "first_stage_model.", _VAE),
        (pipeline.text_encoder, "cond_stage_model.transformer.text_model.", []),
    ):
        for name, tensor in model.state_dict().items():
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            tensors[prefix + name] = tensor[..., None, None] if "attn_1" in name and tensor.ndim == 2 else tensor
    save_file(tensors, path)
