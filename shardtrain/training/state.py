"""Everything that changes as a run trains, with its way into and out of a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from shardtrain.checkpoint.manifest import EMA, MODEL, OPTIMIZER, Export
from shardtrain.checkpoint.restore import CheckpointTensors
from shardtrain.methods.graphs import GraphedPasses
from shardtrain.optim.ema import Ema
from shardtrain.optim.optimizer import Optimizer
from shardtrain.sharding.data_parallel import DataParallel
from shardtrain.sharding.replicas.share import ReplicaShare
from shardtrain.sharding.shards import LocalRows
from shardtrain.sharding.weights.loading import overwrite
from shardtrain.training.models import ModelSet, state_of
from shardtrain.training.progress import Progress
from shardtrain.utils.log import log


def stored_names(exports: list[Export]) -> set[str]:
    """A checkpoint holds what is exported: all that trains, and no frozen model."""
    return {name for export in exports for name in export.keys.values()}


@dataclass
class TrainState:
    models: ModelSet
    exports: list[Export]
    parallel: DataParallel
    share: ReplicaShare
    optimizer: Optimizer
    progress: Progress
    ema: Ema | None = None
    graphs: GraphedPasses | None = None
    # While this is set, the tensors may belong to no one step, and must not be saved.
    is_changing: bool = False

    def weights(self) -> dict[str, torch.Tensor]:
        return state_of({name: self.models.loaded[name] for name in self.models.trained}, stored_names(self.exports))

    def parts(self) -> dict[str, LocalRows]:
        groups = {
            MODEL: {name: LocalRows.of(tensor) for name, tensor in self.weights().items()},
            OPTIMIZER: self.optimizer.state(),
            EMA: self.ema.state() if self.ema else {},
        }
        return {f"{group}/{name}": part for group, members in groups.items() for name, part in members.items()}

    def restore(self, stored: CheckpointTensors | None) -> None:
        if stored is None:
            return
        for name, tensor in self.weights().items():
            overwrite(tensor, stored.weights[name])
        self.optimizer.restore(stored.optimizer)
        if self.ema:
            if not stored.averages:
                log.warning("the checkpoint has no EMA, so the average starts from its weights")
            self.ema.restore(stored.averages or stored.weights, stored.ema_steps)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Mark a block that leaves the state unfit to save if it fails."""
        self.is_changing = True
        yield
        self.is_changing = False

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Have the models compute with the weights that users get: the EMA's if there is one."""
        with self.ema.applied() if self.ema else nullcontext(), self.parallel.computing():
            yield

    def recover(self) -> None:
        """Give all replicas their weights back, after an exception has left `averaged`. Every rank must call this."""
        if self.ema:
            self.share.broadcast(self.parallel.shards)

    def release(self) -> None:
        """Free the device, at the end of the run."""
        del self.ema, self.optimizer, self.parallel, self.graphs
        self.models.unload(self.models.names)
