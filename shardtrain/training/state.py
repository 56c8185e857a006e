"""Everything that changes as a run trains, with its way into and out of a checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardtrain.algorithms.graphs import GraphedPasses
from shardtrain.checkpoint import manifest
from shardtrain.checkpoint.restore import CheckpointTensors
from shardtrain.families.base.encoders import Models
from shardtrain.methods.roles import MODEL, AveragedRole, Role, by_role, original, role_of
from shardtrain.optim.ema import Ema
from shardtrain.optim.optimizer import Optimizer
from shardtrain.sharding.data_parallel import DataParallel, trained_parameters
from shardtrain.sharding.replicas.share import ReplicaShare
from shardtrain.sharding.shards import LocalRows, local
from shardtrain.sharding.weights.loading import overwrite
from shardtrain.training.models import ModelSet
from shardtrain.training.progress import Progress
from shardtrain.utils import foreach
from shardtrain.utils.log import log


def stored_weights(models: Models, exports: list[manifest.Export]) -> dict[str, torch.Tensor]:
    """Return what a checkpoint holds: all that is exported, each role's copy of that, and no frozen model."""
    exported = {name for export in exports for name in export.keys.values()}
    roles = by_role(trained_parameters(models))
    tensors = {
        f"{component}.{name}": tensor
        for component, model in models.items()
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
    return {name: tensor for name, tensor in tensors.items() if original(name) in exported and role_of(name) in roles}


class RoleState(NamedTuple):
    """A role that has fp32 weights of its own."""

    role: Role
    parallel: DataParallel
    share: ReplicaShare
    # None unless the role trains.
    optimizer: Optimizer | None


@dataclass
class TrainState:
    models: ModelSet
    exports: list[manifest.Export]
    roles: dict[str, RoleState]
    progress: Progress
    ema: Ema | None = None
    graphs: GraphedPasses | None = None
    # While this is set, the tensors may belong to no one step, and must not be saved.
    is_changing: bool = False

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: role.optimizer for name, role in self.roles.items() if role.optimizer}

    def weights(self) -> dict[str, torch.Tensor]:
        return stored_weights({name: self.models.loaded[name] for name in self.models.trained}, self.exports)

    def parts(self) -> dict[str, LocalRows]:
        groups = {
            manifest.MODEL: {name: LocalRows.of(tensor) for name, tensor in self.weights().items()},
            manifest.OPTIMIZER: {k: part for each in self.optimizers.values() for k, part in each.state().items()},
            manifest.EMA: self.ema.state() if self.ema else {},
        }
        return {f"{group}/{name}": part for group, members in groups.items() for name, part in members.items()}

    def restore(self, stored: CheckpointTensors | None) -> None:
        if stored is None:
            return
        for name, tensor in self.weights().items():
            overwrite(tensor, stored.weights[name])
        for optimizer in self.optimizers.values():
            optimizer.restore(stored.optimizer)
        if self.ema:
            if not stored.averages:
                log.warning("the checkpoint has no EMA, so the average starts from its weights")
            self.ema.restore(stored.averages or stored.weights, stored.ema_steps)

    def update_averaged_roles(self) -> None:
        model = self.roles[MODEL].parallel.parameters
        for role, parallel, *_ in self.roles.values():
            if isinstance(role, AveragedRole):
                own, current = parallel.parameters.values(), [model[original(name)] for name in parallel.parameters]
                foreach.lerp_([*map(local, own)], [*map(local, current)], 1 - role.decay(self.progress.step))

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Mark a block that leaves the state unfit to save if it fails."""
        self.is_changing = True
        yield
        self.is_changing = False

    @contextmanager
    def computing(self, but: str | None = None) -> Iterator[None]:
        """Let the roles run in the compute dtype for a block, in which their weights must not change."""
        with ExitStack() as stack:
            for name, role in self.roles.items():
                if name != but:
                    stack.enter_context(role.parallel.computing())
            yield

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Have the models compute with the weights that users get: the EMA's if there is one."""
        with self.ema.applied() if self.ema else nullcontext(), self.computing():
            yield

    def recover(self) -> None:
        """Give all replicas their weights back, after an exception has left `averaged`. Every rank must call this."""
        if self.ema:
            self.roles[MODEL].share.broadcast(self.roles[MODEL].parallel.shards)

    def release(self) -> None:
        """Free the device, at the end of the run."""
        del self.ema, self.roles, self.graphs
        self.models.unload(self.models.names)
