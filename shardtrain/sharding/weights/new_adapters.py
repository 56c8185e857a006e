"""Adding a new LoRA to a model that has no weights yet."""

from copy import deepcopy
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from shardtrain.sharding.weights.blueprint import Blueprint, InitRecorder
from shardtrain.sharding.weights.lazy import LazyTensor, Weights
from shardtrain.utils.errors import ShardtrainError

# The fields of a `LoraConfig` that are known to need no base weights. peft adds new ones that do.
_HONOURED = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("bias", "lora_bias", "init_lora_weights"),
    *("task_type", "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
}
_WAY_OUT = "load the model with `from_pretrained`, add the adapter, and call `shard`"


def add_lora(blueprint: Blueprint, config: Any, seed: int) -> None:
    """Adapt the blueprint's model. Each new weight depends only on `seed` and on its name."""
    _require_honoured(config)
    model, recorder = blueprint.model, InitRecorder(seed)
    if not hasattr(model, "add_adapter"):
        raise ShardtrainError(f"{type(model).__name__} has no `add_adapter`, so {_WAY_OUT}")
    try:
        with recorder.building():
            model.add_adapter(deepcopy(config))  # peft writes to the config.
    except ValueError as error:
        raise ShardtrainError(f"the adapter does not fit {type(model).__name__}: {error}") from error
    model.eval()
    attach_adapter_weights(blueprint, recorder.weights(model, "adapter"), is_new=True)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_meta and name not in blueprint.weights:
            raise ShardtrainError(f"load_sharded cannot initialise {name}: {_WAY_OUT}")


def attach_adapter_weights(blueprint: Blueprint, recorded: Weights, *, is_new: bool) -> None:
    """Give an adapted model's blueprint the adapters' weights, and the base weights under their new names."""
    model, base = blueprint.model, blueprint.weights
    blueprint.weights = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        source = recorded.get(name) if ".lora_" in name else base.get(name.replace(".base_layer.", "."))
        layer, is_magnitude, _ = name.partition(".lora_magnitude_vector.")
        if is_magnitude and is_new and base:
            is_linear = isinstance(model.get_submodule(layer).base_layer, torch.nn.Linear | torch.nn.Conv2d)
            norms = partial(_output_norms, base[f"{layer}.weight"], tensor.shape)
            source = LazyTensor.computed(tensor.shape, norms) if is_linear else None
        if source:
            blueprint.weights[name] = source


def _require_honoured(config: Any) -> None:
    # Imported only now, because peft takes seconds to import.
    from peft import LoraConfig

    if not isinstance(config, LoraConfig):
        raise ShardtrainError(
            f"load_sharded takes a LoraConfig as its adapter. For a {type(config).__name__}, {_WAY_OUT}"
        )
    default = LoraConfig()
    changed = {
        field.name for field in fields(config) if getattr(config, field.name) != getattr(default, field.name, None)
    }
    refused = sorted(changed - _HONOURED)
    # DoRA's magnitudes are those of the base weights only if the adapter starts at zero.
    if config.init_lora_weights not in ((True, "gaussian") if config.use_dora else (True, "gaussian", False)):
        refused.insert(0, "init_lora_weights")
    if refused:
        raise ShardtrainError(
            f"load_sharded cannot make an adapter with {refused[0]}={getattr(config, refused[0])!r}: {_WAY_OUT}"
        )


def _output_norms(weight: LazyTensor, shape: torch.Size) -> torch.Tensor:
    """Return the base layer's norms, as DoRA's magnitudes, so that a new adapter changes nothing."""
    return weight.whole().float().flatten(1).norm(dim=1).view(shape)
