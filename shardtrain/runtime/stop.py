"""Stopping on request: a signal or a file, noticed by any rank and obeyed by all at the same point."""

import signal
import time
from pathlib import Path
from types import FrameType

from shardtrain.runtime.world import Channel

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# Shared file systems dislike being asked thousands of times a second.
_FILE_POLL_SECONDS = 0.5


class Stopped(Exception):
    """Unwinds work that can be abandoned. Not a failure."""


class StopRequest:
    def __init__(self, channel: Channel, file: Path) -> None:
        self._channel = channel
        self._file = file
        self._requested = False
        self._polled = 0.0

    def __enter__(self) -> "StopRequest":
        self._previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            # Schedulers repeat their signal, and a late one should not turn a clean exit into a kill.
            signal.signal(number, signal.SIG_IGN if self._requested else handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._requested = True

    def noticed(self) -> bool:
        """Whether this rank knows of a request. For leaving a loop that has no collective in it."""
        if not self._requested and time.monotonic() - self._polled > _FILE_POLL_SECONDS:
            self._polled = time.monotonic()
            self._requested |= self._file.exists()
        return self._requested

    def agreed(self) -> bool:
        """Whether any rank knows of a request. A collective."""
        if stopping := self._channel.any(self.noticed()):
            self._requested = True
        return stopping

    def raise_if_agreed(self) -> None:
        if self.agreed():
            raise Stopped


def ignore_stop_signals(worker_id: int) -> None:
    """For data-loader workers, whose death would crash the trainer before it had saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
