"""Resuming from a `checkpoint-N` that one of diffusers' example scripts wrote."""

import re
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.manifest import MANIFEST, SHARDS, Export
from shardtrain.checkpoint.restore import CheckpointTensors
from shardtrain.methods.method import Blueprints
from shardtrain.sharding.weights.lazy import LazyTensor, Weights, load_pickled, pretrained_weights
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation

_MOMENTS = ("exp_avg", "exp_avg_sq")


def is_stock_checkpoint(path: Path) -> bool:
    ours = (path / MANIFEST).exists() or (path / SHARDS).exists()
    return not ours and any(any(path.glob(pattern)) for pattern in ("optimizer*", "scheduler.bin", "random_states_*"))


def stock_step(path: Path) -> int:
    match = re.fullmatch(r"checkpoint-([0-9]+)", path.resolve().name)
    if not match:
        raise ShardtrainError(
            f"{path}: diffusers' scripts record the step only in the name, which must be checkpoint-N"
        )
    return int(match[1])


def read_stock_checkpoint(
    path: Path, blueprints: Blueprints, exports: list[Export]
) -> tuple[CheckpointTensors, float | None]:
    """Return the checkpoint's tensors, and its loss scale if it has one. Each rank reads only its own rows."""
    _check_layout(path, exports)
    weights: Weights = {}
    averages: Weights = {}
    ema_steps, trained = 0, []
    for component in (export.folder for export in exports):
        model = blueprints[component].model
        weights |= _component(model, component, path / component)
        trained += [f"{component}.{name}" for name, _ in model.named_parameters()]
        if (ema := path / f"{component}_ema").is_dir():
            averages |= _component(model, component, ema)
            ema_steps = ModelLocation(str(ema)).config().get("optimization_step", 0)
    optimizer = _adam_state(path / "optimizer.bin", trained, weights)
    scale = load_pickled(path / "scaler.pt").get("scale") if (path / "scaler.pt").exists() else None
    return CheckpointTensors(weights, optimizer, weights | averages if averages else {}, ema_steps), scale


def _check_layout(path: Path, exports: list[Export]) -> None:
    if any(path.glob("pytorch_model_fsdp*")) or any(path.glob("optimizer_0")):
        raise ShardtrainError(
            f"{path} was written by accelerate's FSDP plugin, whose optimizer state cannot be resumed here. "
            f"`shardtrain gather {path} --model_config CONFIG --output_dir DIR` recovers the weights to start from."
        )
    if not all(export.folder for export in exports):
        raise ShardtrainError(
            f"{path}: of diffusers' own checkpoints, only those of ControlNet and full training can be resumed. "
            "To start from a LoRA's weights, pass its file as --lora_model_name_or_path."
        )
    for name in [*(export.folder for export in exports), "optimizer.bin"]:
        if not (path / name).exists():
            raise ShardtrainError(f"{path} has no {name}, so it cannot be resumed. Start from its weights instead.")


def _component(model: Any, component: str, folder: Path) -> Weights:
    return {f"{component}.{name}": lazy for name, lazy in pretrained_weights(model, ModelLocation(str(folder))).items()}


def _adam_state(path: Path, names: list[str], weights: Weights) -> Weights:
    """Read Adam's state, in which torch numbers the parameters in the model's own order."""
    saved = load_pickled(path)
    count = sum(len(group["params"]) for group in saved.get("param_groups", ()))
    if count != len(names):
        raise ShardtrainError(f"{path} has state for {count} parameters, and this run trains {len(names)}")
    moments: Weights = {}
    for index, state in saved["state"].items():
        name = names[index]
        # Prodigy has both moments too, on another scale.
        if "p0" in state or not all(key in state and state[key].shape == weights[name].shape for key in _MOMENTS):
            raise ShardtrainError(
                f"{path}: the state of {name} is not that of torch's AdamW for this model. 8-bit Adam, Prodigy "
                "and Adafactor cannot be resumed: start from the checkpoint's weights instead."
            )
        moments |= {f"{name}.{key}": LazyTensor.of(state[key]) for key in (*_MOMENTS, "step")}
    return moments
