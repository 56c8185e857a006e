"""The heartbeat by which the watchdog tells long work from a stall."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A rank inside a device collective may only be waiting for the one that is really stuck, which should speak first.
HEAD_START_SECONDS = 3.0


class _Heartbeat:
    count = 0
    # How much longer than the timeout the main thread may go without progress.
    grace_seconds = 0.0


heartbeat = _Heartbeat()


def note_progress() -> None:
    """Call this from any loop that can take minutes. Progress bars and the channel's collectives already do."""
    heartbeat.count += 1


@contextmanager
def grace_period(seconds: float = math.inf) -> Iterator[None]:
    """Extend the timeout for a block: by default without limit, for work that has a watchdog or timeouts of its own."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    outer, heartbeat.grace_seconds = heartbeat.grace_seconds, max(heartbeat.grace_seconds, seconds)
    note_progress()
    try:
        yield
    finally:
        note_progress()
        heartbeat.grace_seconds = outer
