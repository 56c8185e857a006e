"""A model's own files as an export."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardtrain.checkpoint.manifest import Export
from shardtrain.sharding.unwrapping import is_diffusers_model
from shardtrain.sharding.weights.lazy import LazyTensor
from shardtrain.utils.tensorfile import TensorSpec
from shardtrain.utils.tensors import spec_of
from shardtrain.utils.torch_internals import stock_class, unwrapped

_PEFT_WRAPPED = re.compile(r"(\.(base_layer|original_module))+\.")


def model_export(model: nn.Module, folder: str, state: Mapping[str, torch.Tensor], prefix: str = "") -> Export:
    """Return the export of a model, whose `state` is stored under `prefix`.

    Adapters are left out, and a tied weight has its first name only, as in stock files. A module that is of neither
    diffusers nor transformers has no config.
    """
    first_names: dict[int, str] = {}
    for name, tensor in state.items():
        if ".lora_" not in name:
            first_names.setdefault(id(tensor), name)
    keys = {published_name(model, _PEFT_WRAPPED.sub(".", name)): prefix + name for name in first_names.values()}
    stock: Any = unwrapped(model)
    class_name = stock_class(stock).__name__
    if is_diffusers_model(model):
        config = {**json.loads(stock.to_json_string()), "_class_name": class_name}
        config.pop("_name_or_path", None)
        return Export(folder, "diffusion_pytorch_model.safetensors", keys, config)
    if not hasattr(getattr(stock, "config", None), "to_json_string"):
        return Export(folder, "model.safetensors", keys)
    config = {**json.loads(stock.config.to_json_string()), "architectures": [class_name]}
    config.pop("dtype", None)  # It described the base model's file. Without it, loaders go by the weights.
    return Export(folder, "model.safetensors", keys, config)


def stored_spec(tensor: LazyTensor) -> TensorSpec:
    """Return the spec of a copy of a file's tensor. fp8 becomes bf16, which holds all of its values exactly."""
    dtype = (tensor.whole() if tensor.mapped is None else tensor.mapped).dtype
    widened = torch.bfloat16 if dtype.is_floating_point and dtype.itemsize == 1 else dtype
    return spec_of(torch.empty(tensor.shape, dtype=widened, device="meta"))


def published_name(model: nn.Module, name: str) -> str:
    """Restore the prefix that transformers 5 dropped from CLIPTextModel, so that every version finds the key."""
    return f"text_model.{name}" if stock_class(unwrapped(model)).__name__ == "CLIPTextModel" else name
