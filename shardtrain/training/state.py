"""Everything that changes as a run trains, and its way into and out of a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from shardtrain.checkpoint.manifest import EMA, MODEL, OPTIMIZER, Export
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import stored_weights
from shardtrain.runtime.log import log
from shardtrain.sharding.loading import overwrite
from shardtrain.sharding.shards import LocalRows
from shardtrain.training.ema import Ema
from shardtrain.training.models import ModelSet, state_of
from shardtrain.training.optimizer import Optimizer
from shardtrain.training.progress import Progress


def stored_names(exports: list[Export]) -> set[str]:
    """A checkpoint holds what is exported: all that trains, and no frozen model."""
    return {name for export in exports for name in export.keys.values()}


@dataclass
class TrainState:
    models: ModelSet
    exports: list[Export]
    optimizer: Optimizer
    progress: Progress
    ema: Ema | None = None

    def weights(self) -> dict[str, torch.Tensor]:
        return state_of({name: self.models.loaded[name] for name in self.models.trained}, stored_names(self.exports))

    def parts(self) -> dict[str, LocalRows]:
        tensors = {MODEL: self.weights(), OPTIMIZER: self.optimizer.state()}
        parts = {
            f"{group}/{name}": LocalRows.of(t) for group, members in tensors.items() for name, t in members.items()
        }
        return parts | {f"{EMA}/{name}": part for name, part in (self.ema.state() if self.ema else {}).items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        weights = stored_weights(checkpoint.group(MODEL))
        for name, tensor in self.weights().items():
            overwrite(tensor, weights[name])
        self.optimizer.restore(stored_weights(checkpoint.group(OPTIMIZER)))
        settings = checkpoint.manifest.ema
        if self.ema and settings:
            self.ema.restore(stored_weights(checkpoint.group(EMA)), settings["optimization_step"])
        elif self.ema:
            log.warning(f"{checkpoint.path} has no EMA, so the average starts from its weights")
            self.ema.restore(weights, 0)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The weights that users get: the EMA's if there is one."""
        with self.ema.applied() if self.ema else nullcontext():
            yield

    def release(self) -> None:
        """Free the device, at the end of the run."""
        self.ema = None
        self.optimizer.release()
        self.models.unload(self.models.names)
