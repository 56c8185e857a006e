"""Replaying the denoisers' forward and backward pass as CUDA graphs, one for each phase and shape of batch.

A shape runs eagerly in the update that captures it. A later update compares its graph with eager passes on another
batch, and only then uses it. Encoders stay outside the graph, as do gradient exchange and the optimizer. Capturing and
checking involve no collective, so each rank does them whenever it meets a new shape.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from shardtrain.algorithms.algorithm import Algorithm, Phase
from shardtrain.algorithms.passes import seed_dropout
from shardtrain.data.batches import Batch
from shardtrain.data.fields import CAPTION
from shardtrain.distributed.cuda_graphs import GraphPool
from shardtrain.distributed.device import Uncapturable, beside_queue, receive, release_cached_memory, synchronize
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.methods.context import DeviceBatch, Loss
from shardtrain.sharding.replicas.replicated import Replicated
from shardtrain.utils import foreach
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import log
from shardtrain.utils.torch_internals import tree_leaves, tree_map_only

T = TypeVar("T")

MOST_GRAPHS = 16
# A replay may differ from an eager pass by this many times what two eager passes differ by.
_TOLERANCE = 4


class GraphedPasses:
    """The graphs of one rank. If any rank has to give them up, `failure` says why."""

    def __init__(
        self, algorithm: Algorithm, models: Models, roles: dict[str, Replicated], device: torch.device, *, exact: bool
    ) -> None:
        self._algorithm, self._models, self._roles, self._device = algorithm, models, roles, device
        self._tolerance = 0 if exact else _TOLERANCE
        self._pool = GraphPool()
        self._graphs: dict[Hashable, _Graph] = {}
        # What the loss is multiplied by: the fp16 loss scale, over the number of passes.
        self._scale = torch.ones((), device=device)
        self._has_replayed = self._is_full = False
        self.failure: str | None = None

    def prepare(self, phase: Phase, batches: list[Batch], scale: float) -> None:
        """Capture and check what a phase needs. Call it before the phase, since it overwrites the gradients."""
        self._scale.fill_(scale)
        with self._giving_up_on_errors():
            for key, batch in {_key(phase, batch): batch for batch in batches}.items():
                if key in self._graphs:
                    if not self._graphs[key].is_checked:
                        self._check(self._graphs[key], phase, batch, len(batches), scale)
                elif len(self._graphs) < MOST_GRAPHS:
                    self._graphs[key] = self._capture(phase, batch, len(batches))
                elif not self._is_full:
                    self._is_full = True
                    log.warning(f"CUDA graphs are kept for {MOST_GRAPHS} shapes of batch. Further shapes run eagerly.")

    def loss(self, phase: Phase, batch: Batch) -> Loss:
        """Stand in for `Algorithm.loss`. After a replay, the backward pass has only the encoders left to go through."""
        sent = self._send(batch)
        graph = self._graphs.get(_key(phase, batch))
        if graph and graph.is_checked:
            with self._giving_up_on_errors():
                graph.load(sent, batch.seeds)
            if not self.failure:
                loss = graph.replay()
                self._roles[phase.role].note_replay(graph.buckets)
                return loss._replace(value=_with_gradients(loss.value, _trained(sent), graph.input_gradients))
        return self._algorithm.device_loss(phase, self._models, sent, Draws(batch.seeds, self._device))

    def release(self) -> None:
        """Free the graphs' memory."""
        synchronize(self._device)
        self._graphs.clear()
        release_cached_memory(self._device)

    def _send(self, batch: Batch) -> DeviceBatch:
        return self._algorithm.method.to_device(self._models, batch, self._device)

    def _capture(self, phase: Phase, batch: Batch, passes: int) -> "_Graph":
        parallel = self._roles[phase.role]
        with self._trial(parallel):
            sent = self._send(batch)

            def backward(inputs: DeviceBatch, draws: Draws) -> Loss:
                loss = self._algorithm.device_loss(phase, self._models, inputs, draws)
                (loss.value / passes * self._scale).backward()
                return loss

            return _Graph(backward, sent, _StaticDraws(batch.seeds, self._device), parallel, self._pool)

    def _check(self, graph: "_Graph", phase: Phase, batch: Batch, passes: int, scale: float) -> None:
        parallel = self._roles[phase.role]
        buckets = parallel.gradient_buckets()

        def begin() -> DeviceBatch:
            note_progress()
            seed_dropout(batch, self._device)
            parallel.zero_gradients()
            return _detached(self._send(batch))

        def eager() -> list[torch.Tensor]:
            sent = begin()
            with parallel.pass_alone():
                loss = self._algorithm.device_loss(phase, self._models, sent, Draws(batch.seeds, self._device)).value
                (loss / passes * scale).backward()
            return [*buckets, loss.detach(), *_gradients(_trained(sent))]

        with self._trial(parallel):
            expected = [tensor.clone() for tensor in eager()]
            noise = _largest(list(map(_distance, eager(), expected)))
            if not math.isfinite(noise):
                return  # fp16 has overflowed, and a later update will have a lower scale.
            graph.load(begin(), batch.seeds)
            others, distances = [graph.replay().value, *graph.input_gradients], []
            # Each bucket is read when its all-reduce would read it, so that a mark that comes too early shows too.
            for bucket, reference, captured in zip(buckets, expected, graph.buckets, strict=False):
                with beside_queue(captured.mark):
                    distances.append(_distance(bucket, reference))
            synchronize(self._device)
            error = _largest([*distances, *map(_distance, others, expected[len(buckets) :])])
        if not error <= self._tolerance * noise:
            raise Uncapturable(f"a replay differs from the eager pass by {error:.2g}, and a second one by {noise:.2g}")
        graph.is_checked = True
        if not self._has_replayed:
            self._has_replayed = True
            log.info(f"Replaying CUDA graphs. The first is within {error:.2g} of eager, and eager within {noise:.2g}.")

    @contextmanager
    def _trial(self, parallel: Replicated) -> Iterator[None]:
        """Run passes that are not part of training, and so must leave running statistics as they are."""
        buffers = [each for model in self._models.values() if model.training for each in model.buffers()]
        before = [buffer.clone() for buffer in buffers]
        try:
            with parallel.computing():
                yield
        finally:
            if buffers:
                foreach.copy_(buffers, before)

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # Any error that is not the graph's own comes again in the eager pass.
            self.failure = str(error).strip().partition("\n")[0] or type(error).__name__
        if self.failure:
            self.release()


def warn_of_eager(reason: str) -> None:
    log.warning(f"CUDA graphs are off for this run: {reason}. It goes on eagerly, with the same result.")


class _Graph:
    """One captured pass, with the buffers that it reads and writes."""

    def __init__(
        self,
        backward: Callable[[DeviceBatch, Draws], Loss],
        sent: DeviceBatch,
        draws: "_StaticDraws",
        parallel: Replicated,
        pool: GraphPool,
    ) -> None:
        self._inputs, self._draws = _detached(sent), draws
        self.is_checked = False

        def work() -> Any:
            note_progress()
            draws.rewind()
            with parallel.pass_alone(marked=True) as buckets:
                loss = backward(self._inputs, draws)
            return tree_map_only(torch.Tensor, torch.Tensor.detach, loss), buckets, _gradients(_trained(self._inputs))

        self._replay, (self._loss, self.buckets, self.input_gradients) = pool.capture(work)

    def load(self, sent: DeviceBatch, seeds: list[int]) -> None:
        """Do the host's part of a pass."""
        buffers, values = _tensors(self._inputs), _tensors(sent)
        if [each.shape for each in buffers] != [each.shape for each in values]:
            raise Uncapturable("the captions vary in length")
        with torch.no_grad():
            foreach.copy_(buffers, values)
        self._draws.load(seeds)

    def replay(self) -> Loss:
        self._replay()
        return self._loss


class _StaticDraws(Draws):
    """Draws in buffers that a graph can read. The first pass shows how each is made, and `load` makes them anew."""

    def __init__(self, seeds: list[int], device: torch.device) -> None:
        super().__init__(seeds, device)
        self._made: list[tuple[Callable[[Draws], Any], Any]] = []
        self._taken = 0

    def each(self, purpose: str, draw: Callable[[torch.Generator], torch.Tensor]) -> torch.Tensor:
        raise Uncapturable(f'"{purpose}" is drawn on the host inside the loss, and not through `draws.on_host`')

    def on_host(self, make: Callable[[Draws], T]) -> T:
        if self._taken == len(self._made):
            self._made.append((make, Draws(self._seeds, self.device).on_host(make)))
        self._taken += 1
        return self._made[self._taken - 1][1]

    def rewind(self) -> None:
        self._taken = 0

    def load(self, seeds: list[int]) -> None:
        draws = Draws(seeds, self.device)
        for make, buffers in self._made:
            foreach.copy_(_tensors(buffers), _tensors(draws.on_host(make)))


def _key(phase: Phase, batch: Batch) -> Hashable:
    """Return what decides a batch's graph. Captions are left out, or every length would take a graph."""
    encoded = {name: encoding for name, encoding in batch.encoded.items() if name != CAPTION}
    return phase.name, *(tensor.shape for tensor in _tensors((batch.raw, encoded, batch.geometry)))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _trained(batch: DeviceBatch) -> list[torch.Tensor]:
    """Return the outputs of the encoders that train."""
    return [tensor for tensor in _tensors(batch) if tensor.requires_grad]


def _detached(batch: DeviceBatch) -> DeviceBatch:
    """Copy a batch into tensors at which a backward pass stops."""
    return tree_map_only(torch.Tensor, lambda each: each.detach().clone().requires_grad_(each.requires_grad), batch)


def _gradients(leaves: list[torch.Tensor]) -> list[torch.Tensor]:
    """Take the gradients off `leaves`."""
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return gradients


def _with_gradients(value: torch.Tensor, outputs: list[torch.Tensor], gradients: list[torch.Tensor]) -> torch.Tensor:
    """Return `value` as a tensor whose backward pass gives each of `outputs` its gradient, whatever comes in."""
    return _GivenGradients.apply(gradients, value.detach().requires_grad_(), *outputs)


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor], value: torch.Tensor, *outputs: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, None, *ctx.gradients


def _distance(tensor: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Return the norm of the difference, as a share of the reference's."""
    reference = reference.float()
    return (tensor - reference).norm() / reference.norm().clamp(min=torch.finfo(torch.float32).tiny)


def _largest(distances: list[torch.Tensor]) -> float:
    """Return the largest, or NaN if any is NaN."""
    return receive(torch.stack(distances).max()[None])[0]
