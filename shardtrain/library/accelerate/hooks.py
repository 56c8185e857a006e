"""The hooks that make accelerate's `save_state` and `load_state` right for a sharded model."""

import uuid
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain.checkpoint.restore import open_verified
from shardtrain.checkpoint.saver import Saver
from shardtrain.distributed.world import join
from shardtrain.export.writer import write_all_components
from shardtrain.library.accelerate.checks import require_unprepared, watch_precision, watch_steps
from shardtrain.library.accelerate.ema_state import match_averages
from shardtrain.library.accelerate.model_state import ModelState
from shardtrain.library.accelerate.optimizer_state import require_storable
from shardtrain.library.guards import parameters_of, require_current_parameters, require_synchronised
from shardtrain.sharding.fsdp.wrap import reshard
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.files import atomic_replace_entries, remove

# A model has these folders in a saved state.
_SUFFIXES = ("", "_ema", "_state")


def register_state_hooks(
    accelerator: Any,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    ema: Any = None,
    *,
    name: str = "unet",
    scaler: torch.amp.GradScaler | None = None,
) -> None:
    """Have `accelerator.save_state` write `name/` and `name_ema/` in diffusers format, and `load_state` restore
    the weights, the EMA and each rank's own optimizer state, at any number of ranks.

    Every rank calls this, and both of those. Pass neither the model nor the optimizer to `accelerator.prepare`.
    Call it once for each model, before the first update. Models may share an optimizer, an EMA or both.

    Args:
        ema: a diffusers `EMAModel` made from the sharded model's parameters, or from those that train.
        name: the model's folder in the saved state.
        scaler: the loop's own loss scaler, to be saved and restored too.
    """
    # Kept on the accelerator, so that a registry and its models live no longer than it does.
    if not hasattr(accelerator, "_shardtrain_registry"):
        accelerator._shardtrain_registry = _Registry(accelerator)
    accelerator._shardtrain_registry.add(model, optimizer, ema, name, scaler)


class _Registry:
    """One accelerator's models, which are saved and loaded together since they may share an optimizer."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._world = join()
        self._saver = Saver(self._world, background=False)
        self._states: list[ModelState] = []
        accelerator.register_save_state_pre_hook(lambda models, weights, folder: self._save(Path(folder)))
        accelerator.register_load_state_pre_hook(lambda models, folder: self._load(Path(folder)))

    def add(self, model: nn.Module, optimizer: Any, ema: Any, name: str, scaler: Any) -> None:
        reshard(model)
        with self._world.channel.together():
            self._require_free(name)
            require_unprepared(self._accelerator, name, model, optimizer)
            require_synchronised(model)
            require_current_parameters(optimizer)
            require_storable(optimizer, name)
        claimed = {index for state in self._states if state.ema is ema for index in state.averaged.values()}
        averaged = match_averages(ema, model, optimizer, claimed, self._world) if ema else {}
        if not any(state.optimizer is optimizer for state in self._states):
            watch_steps(self._accelerator, optimizer)
            self._check_after_first_step(optimizer)
        watch_precision(self._accelerator, name, model)
        self._states.append(ModelState(name, model, optimizer, ema, averaged, scaler, self._world))

    def _require_free(self, name: str) -> None:
        if not name or name.startswith(".") or "/" in name:
            raise ShardtrainError(f'register_state_hooks: "{name}" cannot name a folder: pass a plain `name`')
        for state in self._states:
            if shared := sorted({name + end for end in _SUFFIXES} & {state.name + end for end in _SUFFIXES}):
                raise ShardtrainError(
                    f'register_state_hooks: two models would be saved in "{shared[0]}": give each its own `name`'
                )

    def _check_after_first_step(self, optimizer: Any) -> None:
        """Check early: by then the state exists and all models are registered, and a save may be hours away."""
        check_once = cache(lambda: self._check([state for state in self._states if state.optimizer is optimizer]))
        getattr(optimizer, "optimizer", optimizer).register_step_post_hook(lambda *arguments: check_once())

    def _check(self, states: list[ModelState]) -> None:
        for state in states:
            reshard(state.model)
        for state in states:
            require_unprepared(self._accelerator, state.name, state.model, state.optimizer)
            require_synchronised(state.model)
            require_storable(state.optimizer, state.name)
            sharing = [other for other in self._states if other.optimizer is state.optimizer]
            covered = {id(parameter) for other in sharing for parameter in other.model.parameters()}
            if lost := [p for p in parameters_of(state.optimizer) if p.requires_grad and id(p) not in covered]:
                raise ShardtrainError(
                    f'the optimizer of "{state.name}" also trains parameters of no model that is registered with it, '
                    f"which would not be saved (shapes {first_few([str(list(p.shape)) for p in lost], 3)}): "
                    "call `register_state_hooks` for their module too"
                )
            matched = {index for other in self._states if other.ema is state.ema for index in other.averaged.values()}
            if state.ema and len(matched) < len(state.ema.shadow_params):
                raise ShardtrainError(
                    f'the EMA of "{state.name}" also averages parameters of no model that is registered with it, '
                    "which would not be saved: pass it to `register_state_hooks` for their module too"
                )

    def _save(self, folder: Path) -> None:
        channel = self._world.channel
        with channel.together():
            self._check(self._states)
        save_id = channel.broadcast(uuid.uuid4().hex)
        # Written beside an earlier save in this folder, which goes only once this one is whole.
        fresh = {state.name: folder / f"{state.name}_state.new" for state in self._states}
        for state in self._states:
            channel.on_main(partial(remove, fresh[state.name]))
            self._saver.save(fresh[state.name], *state.capture(save_id))
        channel.on_main(lambda: _publish(fresh, folder))

    def _load(self, folder: Path) -> None:
        channel = self._world.channel
        checkpoints = [open_verified(folder / f"{state.name}_state", self._world) for state in self._states]
        with channel.together():
            self._check(self._states)
            if len({checkpoint.manifest.progress.get("save_id") for checkpoint in checkpoints}) > 1:
                raise ShardtrainError(
                    f"{folder}: its models are of different saves, as a kill during `save_state` can leave them: "
                    "load an earlier state"
                )
            # Nothing changes until everything is known to fit.
            restores = [state.restorer(checkpoint) for state, checkpoint in zip(self._states, checkpoints, strict=True)]
        with channel.together():
            for restore in restores:
                restore()


def _publish(fresh: dict[str, Path], folder: Path) -> None:
    with atomic_replace_entries(folder) as scratch:
        for path in fresh.values():
            write_all_components(path, scratch)
        for name, path in fresh.items():
            path.rename(scratch / f"{name}_state")
