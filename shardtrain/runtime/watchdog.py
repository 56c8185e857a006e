"""A thread on each rank that ends the job when a rank has failed, vanished or stalled.

Without it, NCCL ranks wait out their whole timeout for a dead peer, and then do not say which one it was.
"""

import faulthandler
import os
import socket
import sys
import threading
import time
from datetime import timedelta
from types import FrameType
from typing import NoReturn

import torch.distributed as dist

_BEAT_SECONDS = 0.5
# Beats come from a thread of their own, so even a very busy rank is never silent for this long.
_LONGEST_SILENCE_SECONDS = 300
# torchrun kills all ranks when the first one exits, so the others give the one that speaks time to speak.
GRACE_SECONDS = 2.0
_FAILURES = "failures"


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size = rank, size
        self._timeout = timeout.total_seconds()
        self._silence = min(self._timeout, _LONGEST_SILENCE_SECONDS)
        # Its own connection, since the main thread blocks on the other while it makes process groups.
        self._store = store.clone() if size > 1 else store  # type: ignore[attr-defined]
        self._store.set_timeout(timedelta(seconds=self._silence))
        self._store.set(f"host/{rank}", socket.gethostname())
        self._main = threading.current_thread()
        self._done = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def claim_failure(self) -> bool:
        """Whether this is the job's first failure. One rank's death breaks the others, and only it is the cause."""
        self._failing = True
        try:
            return self._store.add(_FAILURES, 1) == 1
        except RuntimeError:
            return True

    def missing_ranks(self) -> str:
        """After a collective has broken: who no longer beats. Takes a few seconds."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        try:
            before = [self._beats_of(rank) for rank in others]
            time.sleep(6 * _BEAT_SECONDS)
            silent = [rank for rank, beats in zip(others, before, strict=True) if self._beats_of(rank) == beats]
            return ", ".join(map(self._name, silent[:8]))
        except RuntimeError:
            return self._store_host()

    def _watch(self) -> None:
        neighbour = (self._rank + 1) % self._size
        heard, heard_at = -1, time.monotonic()
        place: tuple[FrameType | None, int] = (None, 0)
        moved_at = time.monotonic()
        try:
            while not self._done.wait(_BEAT_SECONDS):
                # If the main thread hangs while it holds the interpreter lock, only this can still act.
                faulthandler.dump_traceback_later(self._timeout + 30, exit=True, file=sys.__stderr__ or 2)
                self._store.add(f"beats/{self._rank}", 1)
                now = time.monotonic()
                if self._store.add(_FAILURES, 0) and not self._failing:
                    time.sleep(GRACE_SECONDS)
                    os._exit(1)
                if (beats := self._beats_of(neighbour)) != heard:
                    heard, heard_at = beats, now
                elif now - heard_at > self._silence:
                    self._end(
                        f"{self._name(neighbour)} has been silent for {self._silence:.0f} s: "
                        "it was killed or frozen, or its node is lost"
                    )
                # Holding the frame keeps a new call from being mistaken for it.
                frame = sys._current_frames().get(self._main.ident or 0)
                if frame is None or (frame, frame.f_lasti) != place or _waits_for_other_ranks(frame):
                    place, moved_at = (frame, frame.f_lasti if frame else 0), now
                elif now - moved_at > self._timeout:
                    self._end_stalled(frame)
        except RuntimeError:
            if not self._done.wait(GRACE_SECONDS) and not self._failing:
                self._end(f"rank {self._rank} has lost contact with {self._store_host()}")

    def _end_stalled(self, frame: FrameType) -> NoReturn:
        if frame.f_globals.get("__name__", "").startswith(("torch.distributed", "torch.autograd")):
            # It may only be waiting for the rank that is really stuck, so let that one speak first.
            for _ in range(4):
                self._store.add(f"beats/{self._rank}", 1)
                time.sleep(_BEAT_SECONDS)
        print(f"Stack of {self._name(self._rank)}:", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(file=sys.__stderr__ or 2)
        self._end(
            f"{self._name(self._rank)} has made no progress for {self._timeout:.0f} s (--timeout_seconds); "
            "its stack is above"
        )

    def _end(self, cause: str) -> NoReturn:
        if self.claim_failure():
            print(f"error: {cause}", file=sys.stderr, flush=True)
        else:
            time.sleep(GRACE_SECONDS)
        os._exit(1)

    def _beats_of(self, rank: int) -> int:
        return self._store.add(f"beats/{rank}", 0)

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._store.get(f'host/{rank}').decode()}"

    def _store_host(self) -> str:
        return f"the rendezvous host, {os.environ.get('MASTER_ADDR')}"


def _waits_for_other_ranks(frame: FrameType | None) -> bool:
    """A rank may wait on a channel for hours. The rank that it waits for has a watchdog of its own."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_qualname.startswith("Channel.")
