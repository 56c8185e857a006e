"""An update drives its models through this, whether FSDP has sharded them or every rank holds them whole."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardtrain.sharding.fsdp.prefetch import learning_prefetch_order
from shardtrain.sharding.shards import local, trains
from shardtrain.utils import foreach
from shardtrain.utils.heartbeat import note_progress

ForwardPass = Callable[[], torch.Tensor]
Parameters = dict[str, nn.Parameter]


def trained_parameters(models: Mapping[str, nn.Module]) -> Parameters:
    """Return what trains, under names of the form "<component>.<name in the model>"."""
    return {
        f"{component}.{name}": parameter
        for component, model in models.items()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


class DataParallel(ABC):
    """The averaging of gradients over the ranks: those of `parameters`, or else of all that train.

    Every rank must call each method.
    """

    def __init__(self, models: Mapping[str, nn.Module], parameters: Parameters | None = None) -> None:
        self.parameters = parameters or trained_parameters(models)
        # This rank's rows of each, as plain tensors. Working on these spares DTensor's dispatch.
        self.shards = {name: local(parameter) for name, parameter in self.parameters.items()}

    def computing(self) -> AbstractContextManager[None]:
        """Let the models run in the compute dtype for a block. The weights must not change within it."""
        return nullcontext()

    def accumulate_gradients(self, passes: Sequence[ForwardPass]) -> None:
        """Run an update's forward and backward passes. Each of `passes` returns the loss to differentiate."""
        with self.computing():
            for number, forward in enumerate(passes, start=1):
                note_progress()
                self._run_pass(forward, is_last=number == len(passes))

    @abstractmethod
    def _run_pass(self, forward: ForwardPass, *, is_last: bool) -> None: ...

    @abstractmethod
    def take_gradients(self) -> dict[str, torch.Tensor]:
        """Hand over this rank's rows of the averaged gradients, in fp32.

        A parameter that the loss does not reach gets zeros. FSDP gives it zeros or nothing, depending on where the
        units end, and weight decay would otherwise follow that.
        """

    def scale(self, gradients: dict[str, torch.Tensor], factor: float) -> None:
        """Multiply in place what `take_gradients` has returned."""
        foreach.mul_(list(gradients.values()), factor)

    def to_measure(self, gradients: dict[str, torch.Tensor], own: list[str]) -> list[torch.Tensor]:
        """Return this rank's share of the gradients' values, such that each value is in one rank's share.

        Replicas hold the same gradients. `own` names the tensors that this rank looks after for them.
        """
        return [gradients[name] for name in own]


class Sharded(DataParallel):
    """Data parallelism for models that FSDP has wrapped.

    If `defer_sync`, whole gradients accumulate on each rank and gathered weights stay until an update's last pass.
    `offloaded` says that the gradients go from a device to the host.
    """

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        parameters: Parameters | None = None,
        *,
        defer_sync: bool,
        offloaded: bool = False,
    ) -> None:
        super().__init__(models, parameters)
        self._models = list(models.values())
        self._defer_sync, self._is_offloaded = defer_sync, offloaded
        # The gradients that have been taken off the parameters in this update.
        self._sums: dict[str, torch.Tensor] = {}
        self._has_run = False
        self._is_syncing = True

    def _run_pass(self, forward: ForwardPass, *, is_last: bool) -> None:
        self._set_syncing(is_last)
        with nullcontext() if self._has_run else learning_prefetch_order(self._models):
            loss = forward()
        if not self._has_run:
            self._has_run = True
            for name, parameter in self.parameters.items():
                self.shards[name].data = local(parameter)  # FSDP may move a shard when it first runs, to pad or pin it.
        loss.backward()
        # FSDP would wait for each parameter's copy to the host, if it found a gradient there to add it to.
        if is_last or self._is_offloaded:
            self._collect()

    def take_gradients(self) -> dict[str, torch.Tensor]:
        sums, self._sums = self._sums, {}
        return {name: sums[name] if name in sums else torch.zeros_like(shard) for name, shard in self.shards.items()}

    def _collect(self) -> None:
        for name, parameter in self.parameters.items():
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                self._sums[name] = self._sums[name].add_(local(gradient)) if name in self._sums else local(gradient)

    def _set_syncing(self, syncing: bool) -> None:
        """Turn the exchange between replicas on or off. Only an update's last pass needs it."""
        if syncing == self._is_syncing:
            return  # Each of the calls below walks all of a model's modules.
        self._is_syncing = syncing
        for model in self._models:
            if isinstance(model, FSDPModule) and trains(model):
                if self._defer_sync:
                    model.set_requires_gradient_sync(syncing)
                    model.set_reshard_after_backward(syncing)
                else:
                    model.set_requires_all_reduce(syncing)
