"""These hooks make accelerate's `save_state` and `load_state` right for a sharded model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain.checkpoint.manifest import EMA, MODEL, OPTIMIZER, Manifest
from shardtrain.checkpoint.restore import CheckpointTensors, open_verified
from shardtrain.checkpoint.saver import Saver
from shardtrain.distributed.world import join
from shardtrain.export.model_files import model_export
from shardtrain.export.writer import write_all_components
from shardtrain.sharding.loading import overwrite
from shardtrain.sharding.shards import LocalRows
from shardtrain.sharding.wrap import reshard
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_replace_entries, remove


def register_state_hooks(
    accelerator: Any, model: nn.Module, optimizer: torch.optim.Optimizer, ema: Any = None, *, name: str = "unet"
) -> None:
    """Have `accelerator.save_state` write `name/` and `name_ema/` in diffusers format, and `load_state` restore
    the weights, the EMA and each rank's own optimizer state, at any number of ranks.

    Every rank calls this, and both of those. Pass neither the model nor the optimizer to `accelerator.prepare`.
    `ema` is a diffusers `EMAModel` made from the sharded model's parameters.
    """
    state = _State(model, optimizer, ema, name)
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: state.save(Path(folder)))
    accelerator.register_load_state_pre_hook(lambda models, folder: state.load(Path(folder)))


class _State:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, ema: Any, name: str) -> None:
        self._model, self._optimizer, self._ema, self._name = model, optimizer, ema, name
        self._world = join()
        self._saver = Saver(self._world, background=False)

    def save(self, folder: Path) -> None:
        reshard(self._model)
        state = self._model.state_dict(keep_vars=True)
        tensors = {f"{MODEL}/{self._name}.{key}": tensor for key, tensor in state.items()}
        tensors |= {f"{EMA}/{key}": average for key, average in self._averages().items()}
        for key, parameter in self._parameters().items():
            for field, value in self._optimizer.state.get(parameter, {}).items():
                tensors[f"{OPTIMIZER}/{key}.{field}"] = torch.as_tensor(value)
        groups = [
            {key: value for key, value in group.items() if key != "params" and not torch.is_tensor(value)}
            for group in self._optimizer.param_groups
        ]
        manifest = Manifest(
            step=0,
            exports=[model_export(self._model, self._name, state, f"{self._name}.")],
            layout={"ranks": self._world.size},
            progress={"param_groups": groups},
        )
        if self._ema:
            manifest = replace(manifest, ema={k: v for k, v in self._ema.state_dict().items() if k != "shadow_params"})
        # Written beside an earlier save in this folder, which goes only once this one is whole.
        fresh = folder / f"{self._name}_state.new"
        self._world.channel.on_main(lambda: remove(fresh))
        self._saver.save(fresh, {key: LocalRows.of(tensor) for key, tensor in tensors.items()}, manifest)
        self._world.channel.on_main(lambda: self._publish(fresh, folder))

    def _publish(self, fresh: Path, folder: Path) -> None:
        with atomic_replace_entries(folder) as scratch:
            write_all_components(fresh, scratch)
            fresh.rename(scratch / f"{self._name}_state")

    def load(self, folder: Path) -> None:
        checkpoint = open_verified(folder / f"{self._name}_state", self._world)
        stored = CheckpointTensors.of(checkpoint)
        weights = stored.weights
        reshard(self._model)
        state = {f"{self._name}.{key}": t for key, t in self._model.state_dict(keep_vars=True).items()}
        if {key: tuple(t.shape) for key, t in state.items()} != {key: lazy.shape for key, lazy in weights.items()}:
            raise ShardtrainError(f"{checkpoint.path} is of another model")
        for key, tensor in state.items():
            overwrite(tensor, weights[key])
        if self._ema:
            self._ema.load_state_dict(checkpoint.manifest.ema or {})
            for key, average in self._averages().items():
                overwrite(average, (stored.averages or weights)[key])

        parameters = self._parameters()
        self._optimizer.state.clear()
        for stored_name, lazy in stored.optimizer.items():
            key, _, field = stored_name.rpartition(".")
            value = torch.zeros_like(parameters[key], requires_grad=False) if lazy.shape else lazy.whole()
            overwrite(value, lazy)
            self._optimizer.state[parameters[key]][field] = value
        for group, saved in zip(
            self._optimizer.param_groups, checkpoint.manifest.progress["param_groups"], strict=True
        ):
            group.update({key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()})
        # Each optimizer has its own rule for which device its step counts are on.
        self._optimizer.load_state_dict(self._optimizer.state_dict())

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {f"{self._name}.{key}": parameter for key, parameter in self._model.named_parameters()}

    def _averages(self) -> dict[str, torch.Tensor]:
        return dict(zip(self._parameters(), self._ema.shadow_params, strict=True)) if self._ema else {}
