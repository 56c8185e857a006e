"""Quantising a model's frozen layers: first its skeleton, and then each rank's rows as they are read."""

import math
from collections import defaultdict
from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.sharding.fsdp.policies import block_layers
from shardtrain.sharding.quantization.formats import FORMATS
from shardtrain.sharding.quantization.layers import Quantized, QuantizedConv2d, QuantizedEmbedding, QuantizedLinear
from shardtrain.sharding.weights.lazy import LazyTensor, Weights

_CLASSES: dict[type, type[Quantized]] = {
    nn.Linear: QuantizedLinear,
    nn.Conv2d: QuantizedConv2d,
    nn.Embedding: QuantizedEmbedding,
}
# In a shorter row, the scale would take much of what the codes save.
_LEAST_COLUMNS = 16
# So many values are in full precision at a time, however large the tensor is.
_VALUES_AT_ONCE = 1 << 24


def quantize(model: nn.Module, format_name: str, *, kept: Container[int] = (), token_tables: bool = True) -> None:
    """Convert the frozen layers of a meta model's blocks, and a language model's tables of tokens.

    The layers around the blocks stay, however large, since every block depends on them. Weights whose ids are in
    `kept` stay too.
    """
    chosen = {layer for layer in block_layers(model).values() if not isinstance(layer, nn.Embedding)}
    chosen |= _token_tables(model) if token_tables else set()
    users: dict[int, list[Any]] = defaultdict(list)
    for module in model.modules():
        if isinstance(weight := dict(module.named_parameters(recurse=False)).get("weight"), nn.Parameter):
            users[id(weight)].append(module)
    for key, layers in users.items():
        # Layers that share a weight are converted together, and then share the packed one.
        if key not in kept and chosen.intersection(layers) and all(map(_is_convertible, layers)):
            _convert(layers, format_name)


def _token_tables(model: Any) -> set[nn.Module]:
    if not hasattr(model, "get_input_embeddings"):
        return set()
    table = model.get_input_embeddings()
    return {table, model.get_output_embeddings()} if isinstance(table, nn.Embedding) else set()


def _is_convertible(layer: Any) -> bool:
    if type(layer) not in _CLASSES or any(parameter.requires_grad for parameter in layer.parameters()):
        return False
    if isinstance(layer, nn.Conv2d) and (layer.padding_mode != "zeros" or isinstance(layer.padding, str)):
        return False
    return math.prod(layer.weight.shape[1:]) >= _LEAST_COLUMNS


def _convert(layers: list[Any], format_name: str) -> None:
    weight, weight_format = layers[0].weight, FORMATS[format_name]
    shape = (len(weight), weight_format.row_bytes(math.prod(weight.shape[1:])))
    packed = nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)
    for layer in layers:
        del layer.weight
        # The layer stays the same object, as under torch's parametrizations, so whatever refers to it still does.
        layer.__class__ = _CLASSES[type(layer)]
        layer.packed, layer.format_name = packed, format_name
        layer.weight_shape, layer.weight_dtype = tuple(weight.shape), weight.dtype
        layer.register_buffer("levels", torch.tensor(weight_format.levels), persistent=False)


def quantized_layers(model: nn.Module) -> dict[str, Quantized]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, Quantized)}


def packed_sources(model: nn.Module, weights: Weights, device: torch.device) -> Weights:
    """Return a source for each packed weight. It reads only the rows asked for, and quantises them on `device`."""
    return {
        f"{name}.packed": LazyTensor(
            tuple(layer.packed.shape), partial(_read, weights[f"{name}.weight"], layer, device)
        )
        for name, layer in quantized_layers(model).items()
    }


def _read(source: LazyTensor, layer: Quantized, device: torch.device, rows: slice) -> torch.Tensor:
    packed = torch.empty(rows.stop - rows.start, layer.packed.shape[1], dtype=torch.uint8, device=device)
    step = max(1, _VALUES_AT_ONCE // math.prod(source.shape[1:]))
    for first in range(0, len(packed), step):
        values = source.read(slice(rows.start + first, min(rows.stop, rows.start + first + step)))
        packed[first : first + step] = FORMATS[layer.format_name].pack(values.to(device).float().flatten(1))
    return packed


def list_stock_weights(model: nn.Module) -> None:
    """Make the state dict list each quantised weight under its stock key too, with its shape but no values.

    Flux's LoRA loader looks the shapes up there.
    """

    def add_weight(layer: Quantized, state: dict[str, torch.Tensor], prefix: str, metadata: Any) -> None:
        state[f"{prefix}weight"] = torch.empty(layer.weight_shape, dtype=layer.weight_dtype, device="meta")

    for layer in set(quantized_layers(model).values()):
        layer.register_state_dict_post_hook(add_weight)
