"""An update's time, divided into data, compute and waiting without making the host wait.

All times are the device's, since on CUDA the host runs ahead of it. They are read after the update's one wait.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn

from shardtrain.distributed.device import is_host, mark_time, seconds_between
from shardtrain.distributed.world import World
from shardtrain.sharding.fsdp.wrap import fsdp_units
from shardtrain.utils.torch_internals import around_communication


class Times(NamedTuple):
    """The seconds of one rank's update, from its start to the all-reduce of the loss."""

    data: float = 0.0
    compute: float = 0.0
    wait: float = 0.0


class Stopwatch:
    """An update's timer. Whatever is marked neither as `loading` nor as `waiting` counts as compute."""

    def __init__(self, world: World) -> None:
        self._device, self._is_alone = world.device, world.size == 1
        self.last = Times()
        # What is being timed. Between updates it is None, so that validation's collectives are not counted.
        self._kind: str | None = None
        # Each mark ends a stretch of the given kind.
        self._marks: list[tuple[str, Any]] = []
        # Those of earlier updates. Making a CUDA event costs more than recording one.
        self._spares: list[Any] = []

    def watching(self, models: Iterable[nn.Module]) -> AbstractContextManager[None]:
        """Count FSDP's collectives as waiting. Otherwise every rank's passes would take as long as the slowest's."""
        units = [] if self._is_alone else [unit for model in models for unit in fsdp_units(model)]
        # On CUDA an all-gather starts on a stream of its own, and holds nothing up until it is waited for.
        return around_communication(units, self._timing("wait"), with_starts=is_host(self._device))

    def start(self) -> None:
        self._spares += [mark for _, mark in self._marks]
        self._kind, self._marks = "compute", []
        self._mark("compute")

    def loading(self) -> AbstractContextManager[None]:
        return self._timing("data")

    def waiting(self) -> AbstractContextManager[None]:
        return nullcontext() if self._is_alone else self._timing("wait")

    def stop(self) -> None:
        self._kind = None

    def read(self) -> None:
        """Add the stretches up into `last`. The host must have waited for the device since `stop`."""
        totals = dict.fromkeys(Times._fields, 0.0)
        for (_, begin), (kind, end) in pairwise(self._marks):
            totals[kind] += seconds_between(begin, end)
        self.last = Times(**totals)

    @contextmanager
    def _timing(self, kind: str) -> Iterator[None]:
        if self._kind != "compute":
            yield
            return
        self._mark("compute")
        self._kind = kind
        try:
            yield
        finally:
            self._kind = "compute"
        self._mark(kind)

    def _mark(self, kind: str) -> None:
        self._marks.append((kind, mark_time(self._device, self._spares.pop() if self._spares else None)))
