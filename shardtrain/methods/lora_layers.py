"""The layers that a LoRA adapts, and the further adapters that roles have in them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from torch import nn

from shardtrain.config.groups.methods import LoraSettings
from shardtrain.export.lora.adapters import lora_layers
from shardtrain.methods.roles import name_in, original
from shardtrain.methods.starting_lora import ADAPTER
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.utils.errors import ShardtrainError, did_you_mean

_ALL_LINEAR = "all-linear"


def chosen_layers(model: nn.Module, settings: LoraSettings, usual: tuple[str, ...]) -> list[str]:
    """Return the full names of the denoiser's layers that --lora_layers and --lora_blocks choose."""
    chosen = [part.strip() for entry in settings.lora_layers for part in entry.split(",") if part.strip()]
    _check_layers([ending for ending in chosen if ending != _ALL_LINEAR], model)
    if _ALL_LINEAR in chosen:
        chosen += [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    layers = _layers_named(chosen or list(usual), model)
    return _in_blocks(layers, settings.lora_blocks) if settings.lora_blocks else layers


def share_active_adapter(model: nn.Module) -> None:
    """Give all layers one list, for `activating` to change. peft's `set_adapter` also rewrites `requires_grad`."""
    active = [ADAPTER]
    for layer in lora_layers(model).values():
        layer._active_adapter = active


def copy_adapter(blueprint: Blueprint, role: str) -> None:
    for layer in lora_layers(blueprint.model).values():
        for name in (*layer.adapter_layer_names, *layer.other_param_names, "lora_variant"):
            if ADAPTER in (table := getattr(layer, name)):
                table[name_in(role, ADAPTER)] = deepcopy(table[ADAPTER])
    sources = blueprint.weights
    sources |= {name: sources[key] for name in blueprint.model.state_dict() if (key := original(name)) in sources}


@contextmanager
def activating(model: nn.Module, role: str) -> Iterator[None]:
    """Compute with a role's adapter for a block, or with the base alone if it has none."""
    active: Any = next((layer.active_adapters for layer in model.modules() if hasattr(layer, "lora_A")), [ADAPTER])
    before, active[0] = active[0], name_in(role, ADAPTER)
    try:
        yield
    finally:
        active[0] = before


def _layers_named(endings: list[str], model: nn.Module) -> list[str]:
    """Return the full names. One ending can mean a layer in some blocks, and a list of layers in others."""
    suffixes = tuple(f".{ending}" for ending in endings)
    adaptable = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d))
    return [name for name in adaptable if f".{name}".endswith(suffixes)]


def _in_blocks(layers: list[str], blocks: str) -> list[str]:
    """Keep the layers in the given blocks of a transformer's main stack."""
    numbers = {
        name: match[1] for name in layers if (match := re.match(r"(?:transformer_blocks|blocks|layers)\.(\d+)\.", name))
    }
    wanted = {part.strip() for part in blocks.split(",")}
    if missing := sorted(wanted - set(numbers.values())):
        known = f"choose from 0 to {max(map(int, numbers.values()))}" if numbers else "it is for transformers"
        raise ShardtrainError(f'--lora_blocks: the denoiser has no block "{missing[0]}" with such layers: {known}')
    return [name for name, number in numbers.items() if number in wanted]


def _check_layers(endings: list[str], model: nn.Module) -> None:
    """Refuse a name that matches nothing, which peft passes over as long as another matches."""
    for ending in endings:
        if not _layers_named([ending], model):
            known = {
                name.rpartition(".")[2]
                for name, module in model.named_modules()
                if isinstance(module, nn.Linear | nn.Conv2d)
            }
            raise ShardtrainError(
                f'--lora_layers: "{ending}" is not the name of linear or convolution layers in '
                f"{type(model).__name__}{did_you_mean(ending, known - {ending})}"
            )
