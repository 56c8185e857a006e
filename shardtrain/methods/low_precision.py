"""--quantize_frozen and --fp8_training, applied to a run's skeletons so that its plan sees them too."""

from collections.abc import Collection, Mapping
from importlib import import_module

import torch
from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.families.base.family import Family
from shardtrain.methods.roles import MODEL, original, role_of
from shardtrain.sharding.quantization.convert import quantize, quantized_layers
from shardtrain.sharding.quantization.float8 import float8_layers, use_float8
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.utils.errors import ShardtrainError


def frozen_blueprint(family: Family, name: str, config: TrainConfig, *, token_tables: bool = True) -> Blueprint:
    """Return a component of the base model as the run holds it, if nothing in it trains."""
    blueprint = family.blueprint(name)
    if _is_quantized(name, family, config):
        quantize(blueprint.model, config.quantize_frozen, token_tables=token_tables)
    return blueprint


def quantize_frozen(
    models: Mapping[str, nn.Module], family: Family, config: TrainConfig, stored: Collection[str], *, token_tables: bool
) -> None:
    """Quantise what is frozen, except the `stored` tensors, which checkpoints and exports hold."""
    if config.shard_frozen == "on" and not can_shard_frozen(config):
        raise ShardtrainError(
            f"--quantize_frozen with --shard_frozen on needs torch 2.12: the FSDP of {torch.__version__} cannot shard "
            "bytes. Leave the frozen weights whole."
        )
    for name, model in models.items():
        if _is_quantized(name, family, config):
            state = model.state_dict(keep_vars=True)
            kept = {id(tensor) for key, tensor in state.items() if original(f"{name}.{key}") in stored}
            quantize(model, config.quantize_frozen, kept=kept, token_tables=token_tables)
    if not any(map(quantized_layers, models.values())):
        raise ShardtrainError(
            f"--quantize_frozen {config.quantize_frozen} has nothing to quantise: with --method {config.method}, "
            "this run has no frozen denoiser or text encoder. Leave the flag out."
        )


def can_shard_frozen(config: TrainConfig) -> bool:
    return config.quantize_frozen == "no" or torch.__version__ >= "2.12"


def _is_quantized(name: str, family: Family, config: TrainConfig) -> bool:
    """Leave out the VAE, whose errors would be in every latent, and roles' copies, which must equal the model."""
    return config.quantize_frozen != "no" and name not in family.unsharded_models and role_of(name) == MODEL


def train_in_float8(denoisers: Collection[nn.Module]) -> None:
    try:
        import_module("torchao.float8")  # Its first use would otherwise be among the planner's fake tensors.
    except ImportError as error:
        raise ShardtrainError(f"--fp8_training needs torchao: pip install torchao ({error})") from error
    if not sum(map(use_float8, denoisers)):
        raise ShardtrainError(
            "--fp8_training has nothing to convert: the denoiser's blocks have no linear layer whose sides are "
            "multiples of 16. Leave the flag out."
        )


def describe_precision(model: nn.Module, config: TrainConfig) -> str:
    """Return the end of a model's line in the log."""
    counts = {
        f"stored in {config.quantize_frozen}": len(set(quantized_layers(model).values())),
        "computing in float8": len(float8_layers(model)),
    }
    return "".join(f"; {count} layer{'s' * (count > 1)} {how}" for how, count in counts.items() if count)
