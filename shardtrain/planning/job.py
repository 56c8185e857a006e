"""What the planner is told of a run, and of the devices that it will have."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.algorithms.on_policy import OnPolicy
from shardtrain.config.batch_size import BatchSplit
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.distributed.dims import ParallelDims
from shardtrain.families.base.codecs import VAE
from shardtrain.families.base.family import CAPTIONS
from shardtrain.methods.method import Blueprints, Method
from shardtrain.methods.roles import by_role
from shardtrain.optim.optimizer import Optimizer
from shardtrain.planning.layout import Layout
from shardtrain.sharding.data_parallel import trained_parameters
from shardtrain.sharding.shards import trains

# The rest is for the CUDA context, NCCL's buffers, kernels' workspaces and fragmentation.
USABLE_SHARE = 0.85


@dataclass(frozen=True)
class Cluster:
    ranks: int
    ranks_on_node: int
    device_bytes: int
    # On the CPU, what is said to be on the host is in the same memory as the rest.
    shares_host_memory: bool = False

    @property
    def budget(self) -> float:
        return USABLE_SHARE * self.device_bytes

    def dims(self, layout: Layout) -> ParallelDims:
        return ParallelDims.of(layout.strategy, layout.shard_group_size, self.ranks, self.ranks_on_node, layout.context)


class Inventory(NamedTuple):
    buffer_bytes: int
    # One parameter of each shape and kind, and how many there are like it.
    parameters: list[tuple[nn.Parameter, int]]

    @staticmethod
    def of(model: nn.Module) -> "Inventory":
        alike: dict[object, list[nn.Parameter]] = {}
        for parameter in model.parameters():
            alike.setdefault((parameter.shape, parameter.dtype, parameter.requires_grad), []).append(parameter)
        counted = [(parameters[0], len(parameters)) for parameters in alike.values()]
        return Inventory(sum(buffer.nbytes for buffer in model.buffers()), counted)


@dataclass(frozen=True)
class Job:
    algorithm: Algorithm
    # On the meta device, and not yet sharded.
    blueprints: Blueprints
    optimizer: type[Optimizer]
    # The ways in which an update may be divided: smallest context group first, then largest micro-batch.
    splits: list[BatchSplit]
    # The one that takes the most memory.
    bucket: Bucket
    # The names of the encoders whose results are stored, and whose models therefore leave the device.
    precomputed_encoders: frozenset[str] = frozenset()
    # Those among them whose stores are already full, so that they need not run at all.
    filled_encoders: frozenset[str] = frozenset()
    # The shape of the largest sample that the stock pipeline is to make, if it makes any.
    sampled: Bucket | None = None
    # What the models of --validation_metrics take. They stay on each device.
    metric_bytes: int = 0

    @property
    def method(self) -> Method:
        return self.algorithm.method

    @property
    def on_policy(self) -> OnPolicy | None:
        """The algorithm, if its updates make samples, decode them and score them."""
        return self.algorithm if isinstance(self.algorithm, OnPolicy) else None

    @cached_property
    def trained(self) -> dict[str, Any]:
        return trained_parameters(self.models)

    @cached_property
    def inventory(self) -> dict[str, Inventory]:
        """What each model holds. A plan sums this for many layouts, and walking a large model is slow."""
        return {name: Inventory.of(model) for name, model in self.models.items()}

    @cached_property
    def optimized(self) -> dict[str, dict[str, Any]]:
        """The parameters of each role that has an optimizer."""
        parameters = by_role(self.trained)
        return {phase.role: parameters[phase.role] for phase in self.algorithm.phases(0)}

    @property
    def models(self) -> dict[str, Any]:
        return {name: blueprint.model for name, blueprint in self.blueprints.items()}

    @cached_property
    def unloaded_models(self) -> set[str]:
        """The models that are not on the device during an update."""
        family = self.method.family
        running = [encoder for name, encoder in family.encoders.items() if name not in self.precomputed_encoders]
        needed = {name for each in running for name in each.models} | ({VAE} if self.on_policy else set())
        return {*family.encoder_models, *family.sampling_models} - needed

    @cached_property
    def prompt_encoders(self) -> tuple[str, ...]:
        """The models that sampling does without, since they encode its prompts beforehand."""
        family = self.method.family
        names = family.encoders[CAPTIONS].models if family.takes_embeddings else ()
        return () if any(trains(self.models[name]) for name in names) else names
