"""An ordinary update makes no call of the channel, which would cost a trip around all ranks' hosts.

Instead one number in the loss's all-reduce says whether any rank has news: a request to stop, a failure, a background
save that has ended, or a clock that says to save. Only then do the ranks turn to the channel to learn what it is.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from shardtrain.data.batches import Batch
from shardtrain.distributed.channel import Channel
from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.reporting.stopwatch import Stopwatch


class News:
    """This is what one rank has to tell the others."""

    def __init__(self, stop: StopRequest, checkpoints: Checkpoints, channel: Channel) -> None:
        self._stop, self._checkpoints, self._channel = stop, checkpoints, channel
        self._failure: Exception | None = None

    def is_waiting(self) -> bool:
        return self._failure is not None or self._stop.noticed() or self._checkpoints.has_news

    @contextmanager
    def holding_failure(self) -> Iterator[None]:
        """Keep a failure of the block for `exchange`. The block must have no collective, and not change the state.

        Raised at once, it would leave the other ranks in a device collective, from where they cannot save.
        """
        try:
            yield
        except Exception as error:  # noqa: BLE001 - `exchange` raises it
            self._failure = self._failure or error

    def exchange(self) -> None:
        """Raise on all ranks if any has failed or been asked to stop. Every rank must call this."""
        # A rank that has failed waits here as long as it takes, since rank 0 may still be busy with its records.
        with self._channel.sharing_failure():
            if self._failure is not None:
                raise self._failure
        self._stop.raise_if_agreed()


class NextUpdate:
    """An update's batches are taken during the update before it, whose all-reduce can then report a failure."""

    def __init__(self, updates: Iterator[list[Batch]], news: News, stopwatch: Stopwatch) -> None:
        self._updates, self._news, self._stopwatch = updates, news, stopwatch
        self.batches: list[Batch] = []
        self._waited = 0.0

    def load(self) -> None:
        started = time.perf_counter()
        with self._stopwatch.loading(), self._news.holding_failure():
            self.batches = next(self._updates)
        self._waited += time.perf_counter() - started

    def take_seconds_waited(self) -> float:
        waited, self._waited = self._waited, 0.0
        return waited
