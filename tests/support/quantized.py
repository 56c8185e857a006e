"""The formats of --quantize_frozen as plain arithmetic on weights, and a base model that has been through it."""

import shutil

import diffusers
import torch
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

from shardtrain.sharding.quantization.convert import quantized_layers
from tests.support.inprocess import method_for

NF4_LEVELS = to_nf4(torch.randn(64, 256)).nf4


def rounded(weight, format_name):
    """The nearest weight that the format can hold. nf4's levels are torchao's, which have four digits."""
    rows = weight.detach().float().flatten(1)
    if format_name == "nf4":
        blocks = []
        for block in rows.split(64, dim=1):
            scale = block.abs().amax(1, keepdim=True).bfloat16().float()
            blocks.append(NF4_LEVELS[((block / scale)[..., None] - NF4_LEVELS).abs().argmin(-1)] * scale)
        return torch.cat(blocks, dim=1).view(weight.shape)
    scale = rows.abs().amax(1, keepdim=True) / {"int8": 127, "fp8": 448}[format_name]
    codes = (rows / scale).round() if format_name == "int8" else (rows / scale).to(torch.float8_e4m3fn).float()
    return (codes * scale).view(weight.shape)


def rounded_base(source, target, settings):
    """Write a stock pipeline whose weights are rounded wherever a run with these settings quantises them."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(source)
    method = method_for({"pretrained_model_name_or_path": source, **settings})
    shutil.copytree(source, target)
    for component, blueprint in method.make_blueprints().items():
        if model := getattr(pipeline, component, None):
            names = quantized_layers(blueprint.model)
            for weight in {model.get_submodule(name.removesuffix(".base_layer")).weight for name in names}:
                weight.data = rounded(weight, settings["quantize_frozen"])
            model.save_pretrained(target / component)
    return target
