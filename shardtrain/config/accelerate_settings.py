"""An accelerate config, from its file or from the environment that `accelerate launch` sets."""

import os
from pathlib import Path
from typing import Any

import yaml

from shardtrain.config.options import OPTIONS
from shardtrain.config.yaml_file import compose_yaml, plain_text
from shardtrain.utils.errors import ShardtrainError

# FSDP1's strategies by name and by number, and FSDP2's reshard_after_forward.
_STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true"), "full"),
    **dict.fromkeys(("shard_grad_op", "2", "false"), "grad_op"),
    **dict.fromkeys(("no_shard", "3"), "none"),
    **dict.fromkeys(("hybrid_shard", "4", "hybrid_shard_zero2", "5"), "hybrid"),
}
_ENVIRONMENT = {
    "ACCELERATE_MIXED_PRECISION": "mixed_precision",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "gradient_accumulation_steps",
    "ACCELERATE_DYNAMO_BACKEND": "dynamo_backend",
    "FSDP_TRANSFORMER_CLS_TO_WRAP": "fsdp_transformer_layer_cls_to_wrap",
}
# Giving one of these overrides everything in its group.
_GROUPS = (
    ("wrap_policy", "wrap_classes"),
    ("wrap_policy", "wrap_min_params"),
    ("global_batch_size", "gradient_accumulation_steps"),
    ("recompute", "gradient_checkpointing"),
)


def accelerate_settings(path: Path | None, given: dict[str, Any]) -> dict[str, Any]:
    """Return what the accelerate config asks for, apart from what the user's own settings overrule."""
    from_environment = _take_environment()
    values = _read(path) if path else from_environment
    try:
        settings = _mapped(values)
    except ValueError as error:
        raise ShardtrainError(f"{path or 'the accelerate config'}: {error}") from error
    overruled = {name for leader, name in _GROUPS if leader in given}
    return {name: value for name, value in settings.items() if name not in given and name not in overruled}


def _read(path: Path) -> dict[str, str]:
    """Read the file into one flat mapping. accelerate's nested keys carry their section's name anyway."""
    values, pending = {}, [compose_yaml(path)]
    if not isinstance(pending[0], yaml.MappingNode):
        raise ShardtrainError(f"{path}: not an accelerate config")
    for section in [*pending, *{node: None for _, node in pending[0].value if isinstance(node, yaml.MappingNode)}]:
        for key, node in section.value if section else ():
            if isinstance(node, yaml.SequenceNode):
                values[plain_text(key, path)] = ",".join(dict.fromkeys(plain_text(item, path) for item in node.value))
            elif isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
                values[plain_text(key, path)] = node.value
    return values


def _take_environment() -> dict[str, str]:
    values = {name: os.environ[variable] for variable, name in _ENVIRONMENT.items() if variable in os.environ}
    values |= {variable.lower(): value for variable, value in os.environ.items() if variable.startswith("FSDP_")}
    for kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        # Removed, because transformers would take it to mean that only rank 0 should load weights.
        if os.environ.pop(f"ACCELERATE_USE_{kind}", "").lower() == "true":
            values["distributed_type"] = kind
    return values


def _mapped(values: dict[str, str]) -> dict[str, Any]:
    kind = values.get("distributed_type", "NO").upper()
    if kind not in ("NO", "FALSE", "MULTI_GPU", "MULTI_CPU", "FSDP"):
        raise ValueError(f"distributed_type {kind} is not supported: shardtrain shards with FSDP")
    texts: dict[str, str] = {
        name: values[name] for name in ("mixed_precision", "gradient_accumulation_steps") if name in values
    }
    if values.get("dynamo_backend", "no").lower() not in ("no", "false"):
        texts["compile"] = "true"
    if kind == "FSDP":
        texts |= _fsdp(values)
    settings = {}
    for name, text in texts.items():
        option = OPTIONS[name]
        try:
            settings[name] = tuple(part.strip() for part in text.split(",")) if option.is_list else option.parse(text)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    # The launcher states its defaults too, and those are not the user's wish.
    return {name: value for name, value in settings.items() if value != OPTIONS[name].default}


def _fsdp(values: dict[str, str]) -> dict[str, str]:
    strategy = values.get("fsdp_reshard_after_forward", "true").lower()
    if values.get("fsdp_version", "1") == "1" and strategy in ("true", "false", "none"):
        strategy = values.get("fsdp_sharding_strategy", strategy).lower()
    if strategy not in _STRATEGIES:
        raise ValueError(f'"{strategy}" is not an FSDP sharding strategy')
    if values.get("fsdp_ignored_modules"):
        raise ValueError("fsdp_ignored_modules is not supported; --shard_frozen off leaves frozen weights whole")
    texts = {
        "sharding_strategy": _STRATEGIES[strategy],
        "cpu_offload": values.get("fsdp_offload_params", "false"),
        "gradient_checkpointing": values.get("fsdp_activation_checkpointing", "false"),
    }
    policy = values.get("fsdp_auto_wrap_policy", "").upper()
    if policy == "SIZE_BASED_WRAP":
        texts |= {"wrap_policy": "size", "wrap_min_params": values.get("fsdp_min_num_params", "1e8")}
    elif policy == "NO_WRAP":
        texts |= {"wrap_policy": "size", "wrap_min_params": "1e15"}
    elif classes := values.get("fsdp_transformer_layer_cls_to_wrap"):
        texts |= {"wrap_policy": "classes", "wrap_classes": classes}
    return texts
