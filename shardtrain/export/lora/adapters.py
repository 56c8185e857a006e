"""peft's LoRA layers as exports."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from shardtrain.checkpoint.manifest import Export
from shardtrain.export.lora.keys import kohya_stem
from shardtrain.export.model_files import published_name
from shardtrain.sharding.unwrapping import is_diffusers_model, stock_modules
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.torch_internals import unwrapped

LORA_FILENAME = "pytorch_lora_weights.safetensors"
KOHYA_FILENAME = "pytorch_lora_weights_kohya.safetensors"


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in stock_modules(model) if getattr(module, "lora_A", None)}


def lora_export(
    models: Mapping[str, nn.Module], kohya_prefixes: Mapping[str, str] | None = None, adapter_name: str | None = None
) -> Export:
    """Describe the file for `load_lora_weights`, or one with kohya's names. Tensors are "<component>.<name>".

    The scale is folded into the weights, so the strength holds for a loader that ignores alpha. Without an
    `adapter_name`, each layer must have one adapter.
    """
    export = Export("", KOHYA_FILENAME if kohya_prefixes else LORA_FILENAME, {})
    for component, model in models.items():
        # A pipeline's second transformer takes keys that are named for its first.
        prefix = component_name(model) if is_diffusers_model(model) else component
        for name, layer in lora_layers(model).items():
            if (len(layer.lora_A) > 1 and not adapter_name) or layer.merged:
                raise ShardtrainError(f"{name} has several adapters, or a merged one: leave one, unmerged, to save it")
            adapter, stored = adapter_name or next(iter(layer.lora_A)), f"{component}.{name}"
            key, down, up = f"{prefix}.{published_name(model, name)}", "lora_A", "lora_B"
            if kohya_prefixes:
                if layer.use_dora[adapter]:
                    raise ShardtrainError("--output_kohya_format cannot hold DoRA: tools disagree on its magnitudes")
                key = kohya_stem(kohya_prefixes[component], published_name(model, name))
                down, up = "lora_down", "lora_up"
                export.constants[f"{key}.alpha"] = layer.r[adapter]
            export.keys[f"{key}.{down}.weight"] = f"{stored}.lora_A.{adapter}.weight"
            export.keys[f"{key}.{up}.weight"] = f"{stored}.lora_B.{adapter}.weight"
            export.scales[f"{key}.{up}.weight"] = layer.scaling[adapter]
            if layer.lora_B[adapter].bias is not None and not kohya_prefixes:
                export.keys[f"{key}.{up}.bias"] = f"{stored}.lora_B.{adapter}.bias"
                export.scales[f"{key}.{up}.bias"] = layer.scaling[adapter]
            if layer.use_dora[adapter]:
                # Text encoders go to transformers' loader, which finds it only under the parameter's full name.
                suffix = "" if is_diffusers_model(model) else ".weight"
                export.keys[f"{key}.lora_magnitude_vector{suffix}"] = f"{stored}.lora_magnitude_vector.{adapter}.weight"
    return export


def adapter_names(model: nn.Module, names: Collection[str]) -> set[str]:
    """Return those of the model's stock keys that any of peft's methods has added."""
    wrappers = {
        name: inner
        for name, module in stock_modules(model)
        for inner in ("base_layer", "original_module")
        if inner in dict(module.named_children())
    }

    def is_added(name: str) -> bool:
        parts = name.split(".")
        return any(wrappers.get(".".join(parts[:index]), part) != part for index, part in enumerate(parts))

    return set(filter(is_added, names))


def complete_lora_export(model: nn.Module, component: str, added: Collection[str]) -> Export:
    """Describe the LoRA file of one model, and refuse if it would lack any of the `added` tensors."""
    export = lora_export({component: model})
    if lost := sorted(set(added) - {name.removeprefix(f"{component}.") for name in export.keys.values()}):
        raise ShardtrainError(
            f"the file that `load_lora_weights` reads has no place for {first_few(lost, 3)}: "
            "take the weights from `full_state_dict`, or merge the adapter into a summoned copy and save that"
        )
    return export


def component_name(model: nn.Module) -> str:
    """Return what a pipeline calls such a model, which is how a LoRA file's keys begin."""
    if not is_diffusers_model(model):
        return "text_encoder"
    return "unet" if "UNet" in type(unwrapped(model)).__name__ else "transformer"
