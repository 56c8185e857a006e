"""Prefetching offloaded weights for a rank that shares them with no other.

With several ranks, FSDP copies a unit from the host as part of its prefetched all-gather. With one it has nothing to
gather, and leaves the copy until the unit is due, on the stream that computes. The device would then wait for each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardtrain.utils.torch_internals import stage_shards


class CopyStream:
    """A stream that brings units to the device. A model's units share one, and so arrive in order."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device.type)
        self._stream = self._api.Stream()

    def serve(self, unit: nn.Module) -> None:
        stage_shards(unit, self._start, self._arrived)

    def _start(self, shards: list[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        with self._api.stream(self._stream):
            return [shard.to(self._device, non_blocking=True) for shard in shards], self._stream.record_event()

    @contextmanager
    def _arrived(self, started: tuple[list[torch.Tensor], Any]) -> Iterator[list[torch.Tensor]]:
        copies, event = started
        self._api.current_stream().wait_event(event)
        yield copies
        # The next copy may reuse this memory, so it must wait until this one has been read. That also keeps the
        # copies from running further ahead than FSDP's prefetching, however far ahead the host is.
        self._stream.wait_stream(self._api.current_stream())
