"""Data parallelism without FSDP, for models that every rank holds whole.

FSDP's hooks and copies cost the host more than such a model's kernels cost a GPU. DDP would need autocast for mixed
precision, whose rounding differs from that of the sharded layouts.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardtrain.distributed.cuda_graphs import mark_in_graph
from shardtrain.distributed.device import beside_queue
from shardtrain.distributed.world import World
from shardtrain.sharding.data_parallel import DataParallel, ForwardPass, Parameters
from shardtrain.utils import foreach
from shardtrain.utils.torch_internals import parameter_table

# DDP's default: large enough for an all-reduce to reach its bandwidth, and small enough to start early.
BUCKET_BYTES = 25 << 20
_BUCKETS_AT_LEAST = 4


@dataclass
class CapturedBucket:
    """What a CUDA graph does to one bucket."""

    # The event after which the bucket holds the graph's gradients.
    mark: Any = None
    # How many of its gradients the graph does not compute.
    missing: int = 0


class Replicated(DataParallel):
    """Models with fp32 master weights, for which copies of the compute dtype are swapped in while they run.

    Gradients are gathered into flat fp32 buckets, each of which is all-reduced while the backward pass goes on.
    """

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        compute_dtype: torch.dtype,
        world: World,
        parameters: Parameters | None = None,
    ) -> None:
        super().__init__(models, parameters)
        self._world = world
        working = self.parameters
        self._casts: list[torch.Tensor] = []
        self._swaps: list[tuple[dict[str, Any], str, nn.Parameter, nn.Parameter]] = []
        if compute_dtype != torch.float32:
            working = {name: nn.Parameter(torch.empty_like(p, dtype=compute_dtype)) for name, p in working.items()}
            self._casts = [parameter.detach() for parameter in working.values()]
            cast_of = {self.parameters[name]: cast for name, cast in working.items()}
            tables = [parameter_table(module) for model in models.values() for module in model.modules()]
            self._swaps = [(t, key, p, cast_of[p]) for t in tables for key, p in t.items() if p in cast_of]
        self._buckets = [_Bucket(members) for members in _bucketed(working)]
        # The order in which all ranks reduce the buckets. It is learned from the first backward pass.
        self._order: list[_Bucket] = []
        self._completed: list[_Bucket] = []
        self._reductions: list[Any] = []
        self._is_reducing = self._is_marking = False
        # Whether the buckets are kept for CUDA graphs, and an update has several passes.
        self._accumulates = False
        # Held weakly, since a parameter that kept this object alive through its hook would never be freed.
        proxy = weakref.proxy(self)
        for index, bucket in enumerate(self._buckets):
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(Replicated._on_gradient, proxy, index))

    @contextmanager
    def computing(self) -> Iterator[None]:
        if self._casts:
            foreach.copy_(self._casts, list(self.shards.values()))
        for table, key, _, cast in self._swaps:
            table[key] = cast
        try:
            yield
        finally:
            for table, key, master, _ in self._swaps:
                table[key] = master

    def keep_buckets(self, *, accumulates: bool) -> None:
        """Keep the gradients in the same memory from now on, as CUDA graphs need."""
        self._accumulates = accumulates
        for bucket in self._buckets:
            bucket.keep()

    def gradient_buckets(self) -> list[torch.Tensor]:
        return [bucket.sum for bucket in self._buckets]

    def zero_gradients(self) -> None:
        """Clear the kept buckets."""
        foreach.zero_(self.gradient_buckets())

    def accumulate_gradients(self, passes: Sequence[ForwardPass]) -> None:
        if self._accumulates:
            self.zero_gradients()  # One graph serves every pass, so the first adds to the buckets too.
        self._empty_buckets()
        super().accumulate_gradients(passes)

    @contextmanager
    def pass_alone(self, *, marked: bool = False) -> Iterator[list[CapturedBucket]]:
        """Collect the gradients of a block's pass in the kept buckets, with no collective.

        If it is `marked`, for a capture, the list is filled with what `note_replay` needs.
        """
        captured: list[CapturedBucket] = []
        self._empty_buckets()
        self._begin_pass(is_reducing=False)
        self._is_marking = marked
        try:
            yield captured
            missing = [bucket.awaited for bucket in self._buckets]
            self._end_pass()
            captured += map(CapturedBucket, (bucket.mark for bucket in self._buckets), missing)
        finally:
            self._is_marking = False
            for bucket in self._buckets:
                bucket.drop_gradients()  # A failed pass leaves some.

    def note_replay(self, captured: list[CapturedBucket]) -> None:
        """Start reducing what a replay in this pass is filling, each bucket as soon as the device has filled it."""
        for bucket, done in zip(self._buckets, captured, strict=True):
            bucket.is_empty, bucket.mark, bucket.awaited = False, done.mark, done.missing
        self._start_reductions()

    def _run_pass(self, forward: ForwardPass, *, is_last: bool) -> None:
        self._begin_pass(is_reducing=is_last and self._world.size > 1)
        forward().backward()
        self._end_pass()
        if not self._order:
            indices = self._world.channel.broadcast([self._buckets.index(bucket) for bucket in self._completed])
            self._order = [self._buckets[index] for index in indices]
            self._start_reductions()

    def _empty_buckets(self) -> None:
        for bucket in self._buckets:
            bucket.is_empty = not self._accumulates

    def _begin_pass(self, *, is_reducing: bool) -> None:
        self._is_reducing, self._completed = is_reducing, []
        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)

    def _end_pass(self) -> None:
        for bucket in self._buckets:
            if bucket.awaited:
                self._complete(bucket)  # It has a parameter that the loss does not reach.

    def take_gradients(self) -> dict[str, torch.Tensor]:
        for reduction in self._reductions:
            reduction.wait()
        self._reductions.clear()
        return {name: gradient for bucket in self._buckets for name, gradient in bucket.take()}

    def scale(self, gradients: dict[str, torch.Tensor], factor: float) -> None:
        """Scale whole buckets, which costs the host far less than a list of all the tensors."""
        whole = [gradients[bucket.names[0]].as_strided((bucket.size,), (1,), 0) for bucket in self._buckets]
        foreach.mul_(whole, factor)

    def to_measure(self, gradients: dict[str, torch.Tensor], own: list[str]) -> list[torch.Tensor]:
        """Return a slice of each bucket, which costs the host far less than a list of all the tensors."""
        rank, ranks = self._world.rank, self._world.size
        spans = ((bucket, bucket.size * rank // ranks, bucket.size * (rank + 1) // ranks) for bucket in self._buckets)
        return [gradients[bucket.names[0]].as_strided((end - start,), (1,), start) for bucket, start, end in spans]

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        bucket = self._buckets[index]
        bucket.awaited -= 1
        if not bucket.awaited:
            self._complete(bucket)

    def _complete(self, bucket: "_Bucket") -> None:
        bucket.collect()
        bucket.mark = mark_in_graph() if self._is_marking else None
        self._completed.append(bucket)
        self._start_reductions()

    def _start_reductions(self) -> None:
        if self._is_reducing:
            for bucket in self._order[len(self._reductions) :]:
                if bucket.awaited:
                    break
                with beside_queue(bucket.mark) if bucket.mark else nullcontext():
                    self._reductions.append(dist.all_reduce(bucket.sum, dist.ReduceOp.AVG, async_op=True))


class _Bucket:
    def __init__(self, members: dict[str, nn.Parameter]) -> None:
        self.parameters: list[torch.Tensor] = list(members.values())
        self.names = list(members)
        self.size = sum(parameter.numel() for parameter in self.parameters)
        # How many of this pass's gradients have not arrived.
        self.awaited = 0
        # The update's gradients so far. Unless it is kept, it exists only from the backward pass to the step.
        self.sum: Any = None
        self._views: list[torch.Tensor] = []
        self._is_kept = False
        # Whether the next gradients replace the sum, and are not added to it.
        self.is_empty = True
        # If a graph fills the sum, the event at which it has.
        self.mark: Any = None

    def keep(self) -> None:
        self.sum, self._views = self._allocate()
        self._is_kept = True

    def collect(self) -> None:
        """Move the parameters' gradients into the sum."""
        flat, views = (self.sum, self._views) if self.is_empty and self._is_kept else self._allocate()
        foreach.copy_(views, [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        self.drop_gradients()
        if self.is_empty:
            self.sum, self._views = flat, views
        else:
            self.sum.add_(flat)
        self.is_empty, self.awaited = False, 0

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def take(self) -> Iterator[tuple[str, torch.Tensor]]:
        views = self._views
        if not self._is_kept:
            self.sum, self._views = None, []
        return zip(self.names, views, strict=True)

    def _allocate(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        flat = torch.empty(self.size, dtype=torch.float32, device=self.parameters[0].device)
        return flat, foreach.views_like(flat, self.parameters)


def _bucketed(parameters: dict[str, nn.Parameter]) -> list[dict[str, nn.Parameter]]:
    """Group neighbouring parameters.

    The groups must not depend on anything that a run learns: where a value lies in its bucket decides the order in
    which the ranks' terms are added, and a resumed run has to give the same bits.
    """
    limit = min(BUCKET_BYTES, sum(4 * parameter.numel() for parameter in parameters.values()) // _BUCKETS_AT_LEAST)
    buckets: list[dict[str, nn.Parameter]] = []
    filled = limit
    for name, parameter in parameters.items():
        if filled >= limit:
            buckets.append({})
            filled = 0
        buckets[-1][name] = parameter
        filled += 4 * parameter.numel()
    return buckets
