"""Capturing CUDA graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class GraphPool:
    """Memory that several graphs share. Use a replay's results before the next replay, which may overwrite them."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._handle = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Return a function that replays `work`, and the result that each replay fills in."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        try:
            # Entered here too, since `torch.cuda.graph` stays on its stream if ending the capture raises.
            with torch.cuda.stream(self._stream):
                work()  # Compiles kernels and fills caches, which a capture must not do.
                # The data loader's thread pins memory meanwhile, which the default mode forbids.
                capturing = torch.cuda.graph(graph, self._handle, self._stream, capture_error_mode="thread_local")
                with capturing, _refusing_waits():
                    result = work()
        finally:
            torch.cuda.synchronize()
        return graph.replay, result


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Have torch raise before it waits for the device. CUDA's own refusal would leave the capture half open."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def mark_in_graph() -> Any:
    """Return an event that every replay of the graph being captured records at this point. See `beside_queue`."""
    event = torch.cuda.Event(external=True)
    event.record()
    return event
