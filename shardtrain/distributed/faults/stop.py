"""Requests to stop, by a signal or a file. Any rank may notice one, and all obey at the same point."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from shardtrain.distributed.channel import Channel
from shardtrain.utils.log import log

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
# Shared file systems dislike being asked thousands of times a second.
_FILE_POLL_SECONDS = 0.5
# One Ctrl-C can arrive twice, from the terminal and from a launcher.
_ECHO_SECONDS = 1.0


class Stopped(Exception):
    """A request to stop, which unwinds work that can be abandoned. It is not a failure."""


class StopRequest:
    def __init__(self, channel: Channel, file: Path) -> None:
        self._channel = channel
        self._file = file
        self._requested = False
        self._polled = 0.0
        self._interrupted: float | None = None

    def __enter__(self) -> "StopRequest":
        # `nohup` asks for a run that outlives its terminal.
        ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        self._previous = {number: signal.signal(number, self._on_signal) for number in set(STOP_SIGNALS) - ignored}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            # Schedulers repeat their signal, and a late one should not turn a clean exit into a kill.
            signal.signal(number, signal.SIG_IGN if self._requested else handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            self._interrupted = self._interrupted or time.monotonic()
            if time.monotonic() - self._interrupted > _ECHO_SECONDS:
                os._exit(128 + number)
        if not self._requested and log.isEnabledFor(logging.INFO):
            advice = " Ctrl-C again quits without saving." if number == signal.SIGINT else ""
            # Not through `log`: the signal may have landed in the middle of another message.
            with suppress(OSError):
                os.write(2, f"\nGot {signal.Signals(number).name}: saving and stopping.{advice}\n".encode())
        self._requested = True

    def noticed(self) -> bool:
        """Say whether this rank knows of a request, so that it can leave a loop that has no collective in it."""
        if not self._requested and time.monotonic() - self._polled > _FILE_POLL_SECONDS:
            self._polled = time.monotonic()
            # Not `|=`, which would undo a signal that lands during the call.
            if self._file.exists():
                self._requested = True
        return self._requested

    def agreed(self) -> bool:
        """Say whether any rank knows of a request. Every rank must call this."""
        if stopping := self._channel.any(self.noticed()):
            self._requested = True
        return stopping

    def raise_if_agreed(self) -> None:
        if self.agreed():
            raise Stopped


def ignore_stop_signals(worker_id: int) -> None:
    """Shield a data-loader worker from the signals. Its death would crash the trainer before it had saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # No launcher can end the worker politely now, and its copies of the trainer's sockets would hide that one's death.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
