"""Saving and restoring one registered model, with its optimizer state and its EMA."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardtrain.checkpoint.manifest import EMA, MODEL, Export, Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import CheckpointTensors
from shardtrain.distributed.world import World
from shardtrain.export.lora.adapters import adapter_names, complete_lora_export, component_name
from shardtrain.export.model_files import model_export
from shardtrain.library.accelerate.frozen_base import FrozenBase, require_like, sketch
from shardtrain.library.accelerate.optimizer_state import capture_optimizer, describe_legacy_state, optimizer_restorer
from shardtrain.library.agreement import differs_between_ranks, fingerprint
from shardtrain.sharding.shards import LocalRows, local
from shardtrain.sharding.unwrapping import stock_parameters, stock_tensors
from shardtrain.sharding.weights.loading import overwrite
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log

T = TypeVar("T")


class ModelState:
    """A model's state, stored as "<name>.<stock key>". The model must hold its shards, and not gathered weights."""

    def __init__(
        self, name: str, model: nn.Module, optimizer: Any, ema: Any, averaged: dict[str, int], scaler: Any, world: World
    ) -> None:
        self.name, self.model, self.optimizer, self.ema = name, model, optimizer, ema
        # The place in the EMA's list of each stock key that has an average.
        self.averaged = averaged
        self._scaler, self._world = scaler, world
        self._base = FrozenBase(model)

    def capture(self, save_id: str) -> tuple[dict[str, LocalRows], Manifest]:
        """Return this rank's part of the checkpoint, and its manifest. Every rank must call this."""
        state = stock_tensors(self.model)
        self._require_restorable(state)
        omitted = self._base.unchanged(state, self._world)
        saved = {key: tensor for key, tensor in state.items() if key not in omitted}
        averages = {key: self.ema.shadow_params[place] for key, place in self.averaged.items() if key in saved}
        parts, described = capture_optimizer(self.optimizer, self._parameters(), self.name, self._world)
        for group, tensors in ((MODEL, saved), (EMA, averages)):
            for key, tensor in self._named(tensors).items():
                if isinstance(tensor, DTensor):
                    parts[f"{group}/{key}"] = LocalRows.of(tensor)
                elif self._world.is_main:
                    # Buffers such as running statistics differ between the ranks. DDP keeps rank 0's too.
                    parts[f"{group}/{key}"] = LocalRows(local(tensor), 0, tensor.shape)
        return parts, Manifest(
            step=0,
            exports=self._exports(state, with_base=not omitted),
            ema={k: v for k, v in self.ema.state_dict().items() if k != "shadow_params"} if self.ema else None,
            layout={"ranks": self._world.size},
            progress={
                "save_id": save_id,
                "optimizer": described,
                "scaler": self._scaler and self._scaler.state_dict(),
                "omitted": self._named(sketch({key: state[key] for key in omitted})),
            },
        )

    def restorer(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Check that the checkpoint fits, and return what loads it."""
        try:
            return self._restorer(checkpoint)
        except ShardtrainError as error:
            raise ShardtrainError(f"{checkpoint.path}: {error}") from error

    def _restorer(self, checkpoint: Checkpoint) -> Callable[[], None]:
        progress, stored = checkpoint.manifest.progress, CheckpointTensors.of(checkpoint)
        state, parameters = self._named(stock_tensors(self.model)), self._parameters()
        if "optimizer" not in progress:
            stored = self._under_stock_keys(stored)
        omitted = progress.get("omitted", {})
        shapes = {key: lazy.shape for key, lazy in stored.weights.items()}
        shapes |= {key: tuple(each["shape"]) for key, each in omitted.items()}
        if differing := sorted({key for key, _ in shapes.items() ^ {(k, tuple(t.shape)) for k, t in state.items()}}):
            raise ShardtrainError(
                f"is of another model, which differs in {first_few(differing, 3)}: build the model as it was built then"
            )
        require_like(omitted, state)
        changed = self._base.changed(stock_tensors(self.model)) if omitted else []
        if changed := [key for key in changed if f"{self.name}.{key}" in omitted]:
            raise ShardtrainError(
                f"holds only the adapters, and so cannot undo the changes to {first_few(changed, 3)}: "
                "load the base model again first"
            )
        described = progress.get("optimizer") or [
            describe_legacy_state(progress["param_groups"], stored.optimizer, parameters)
        ]
        restore_optimizer = optimizer_restorer(self.optimizer, parameters, described, stored.optimizer, self._world)

        def restore() -> None:
            for key, lazy in stored.weights.items():
                overwrite(state[key], lazy)
            if self.ema:
                self.ema.load_state_dict(checkpoint.manifest.ema or {})
            for key, place in self._named(self.averaged).items():
                if source := stored.averages.get(key) or stored.weights.get(key):
                    overwrite(self.ema.shadow_params[place], source)
            restore_optimizer()
            if self._scaler and progress.get("scaler"):
                self._scaler.load_state_dict(progress["scaler"])

        return restore

    def _require_restorable(self, state: Mapping[str, torch.Tensor]) -> None:
        if merged := [name for name, module in self.model.named_modules() if vars(module).get("merged_adapters")]:
            raise ShardtrainError(f'"{self.name}": {merged[0]} has a merged adapter: unmerge it before `save_state`')
        whole = [tensor for tensor in state.values() if tensor.requires_grad and not isinstance(tensor, DTensor)]
        if differs_between_ranks(fingerprint(whole), self._world):
            raise ShardtrainError(
                f'"{self.name}" trains weights that differ between the ranks, so nothing synchronises them: '
                "pass it to `shard` before building the optimizer"
            )

    def _exports(self, state: Mapping[str, torch.Tensor], *, with_base: bool) -> list[Export]:
        added = adapter_names(self.model, state)
        base = {key: tensor for key, tensor in state.items() if key not in added}
        exports = [model_export(self.model, self.name, base, f"{self.name}.")] if with_base else []
        if not added:
            return exports
        component = component_name(self.model)
        if self.name in (f"{component}_2", f"{component}_3") and component == "text_encoder":
            component = self.name
        try:
            lora = complete_lora_export(self.model, component, added)
        except ShardtrainError as error:
            if self._world.is_main:
                log.warning(f'"{self.name}" can be resumed, but gets no LoRA file: {error}')
            return exports
        keys = {key: self.name + stored.removeprefix(component) for key, stored in lora.keys.items()}
        return [*exports, replace(lora, folder=self.name, keys=keys)]

    def _under_stock_keys(self, stored: CheckpointTensors) -> CheckpointTensors:
        """Allow for keys that have the prefixes of wrappers, such as peft's and `torch.compile`'s."""
        state = stock_tensors(self.model)
        stock = {id(tensor): key for key, tensor in reversed(state.items())}
        old_keys = [*self.model.state_dict(keep_vars=True).items(), *self.model.named_parameters()]
        renamed = {
            # A tied weight has several stock keys, and keeps the one that its old key ends with.
            f"{self.name}.{old}": f"{self.name}.{next((k for k in _endings(old) if state.get(k) is t), stock[id(t)])}"
            for old, t in old_keys
        }

        def rename(key: str) -> str:
            owner, _, field = key.rpartition(".")
            return renamed.get(key) or f"{renamed.get(owner, owner)}.{field}"

        weights, optimizer, averages = (
            {rename(key): lazy for key, lazy in group.items()}
            for group in (stored.weights, stored.optimizer, stored.averages)
        )
        return replace(stored, weights=weights, optimizer=optimizer, averages=averages)

    def _parameters(self) -> dict[str, nn.Parameter]:
        return self._named(stock_parameters(self.model))

    def _named(self, by_stock_key: Mapping[str, T]) -> dict[str, T]:
        return {f"{self.name}.{key}": value for key, value in by_stock_key.items()}


def _endings(key: str) -> list[str]:
    return [key.split(".", count)[-1] for count in range(key.count(".") + 1)]
