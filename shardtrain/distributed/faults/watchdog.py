"""The thread on each rank that ends the job when a rank has failed, vanished or stalled.

Without it, NCCL ranks wait out their whole timeout for a dead peer, and then do not say which one it was.
"""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import NoReturn, TypeVar

import torch.distributed as dist

from shardtrain.utils.errors import first_few
from shardtrain.utils.heartbeat import heartbeat
from shardtrain.utils.threads import in_background
from shardtrain.utils.torch_internals import clone_store

T = TypeVar("T")

# Time is counted in beats, not read off a clock, so that a job which was suspended does not wake up late.
_BEAT_SECONDS = 0.5
# Beats come from a thread of their own, so even a very busy rank is never silent for this long.
_LONGEST_SILENCE_SECONDS = 300
# How long a failing job waits for ranks, or a store, that may be dead.
_PARTING_SECONDS = 5.0
_FAILED, _LEAVING = "failed", "leaving"


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout_seconds: float) -> None:
        self.rank, self.size = rank, size
        self._timeout = timeout_seconds
        self._silence = min(timeout_seconds, _LONGEST_SILENCE_SECONDS)
        # Its own connection, since the main thread blocks on the other while it makes process groups.
        self._store = clone_store(store) if size > 1 else store
        self.name = f"rank {rank} on {socket.gethostname()}"
        self._store.set(f"name/{rank}", self.name)
        # The store lives in rank 0 or in its torchrun, and cannot be asked for the name once it is gone.
        self._store_host = self._name(0)
        self._ending = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def end_job(self, report: str) -> NoReturn:
        """Exit, printing `report` only if this is the job's first failure: the later ones are its effects."""
        self._ending.acquire()
        is_first = True
        with suppress(ConnectionError):
            is_first = _with_timeout(lambda: self._store.add(_FAILED, 1), _PARTING_SECONDS) == 1
        if is_first:
            _write_stderr(report)
        with suppress(ConnectionError):
            _with_timeout(self._leave_together, _PARTING_SECONDS)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        # An orderly shutdown of the process group would wait for ranks that are stuck in a collective.
        os._exit(1)

    def end_job_if_ranks_are_lost(self) -> None:
        """End the job if a broken collective was due to silent ranks, and name them. This takes a few seconds."""

        def silent_ranks() -> list[str]:
            before = {rank: self._beats_of(rank) for rank in range(self.size) if rank != self.rank}
            time.sleep(6 * _BEAT_SECONDS)
            return [self._name(rank) for rank, beats in before.items() if self._beats_of(rank) == beats]

        try:
            if silent := _with_timeout(silent_ranks, self._silence + _PARTING_SECONDS):
                self.end_job(_lost_message(first_few(silent, 8)))
        except ConnectionError:
            self._end_without_store()

    def _leave_together(self) -> None:
        # Launchers kill all ranks when one exits, which must not cut short the one that speaks.
        leaving = self._store.add(_LEAVING, 1)
        while leaving < self.size:
            time.sleep(0.05)
            leaving = self._store.add(_LEAVING, 0)

    def _end_without_store(self) -> NoReturn:
        # The ranks can no longer agree on a speaker. The last is the least likely to have gone down with rank 0.
        if self.rank == self.size - 1:
            self.end_job(_lost_message(self._store_host))
        time.sleep(_PARTING_SECONDS + self._silence / 10)
        self.end_job("")

    def _watch(self) -> None:
        neighbour = (self.rank + 1) % self.size
        heard, silent_for = -1, 0.0
        progress, idle_for = -1, 0.0

        def beat() -> tuple[int, int]:
            self._store.add(f"beats/{self.rank}", 1)
            return self._store.add(_FAILED, 0), self._beats_of(neighbour)

        try:
            while not self._done.wait(_BEAT_SECONDS):
                # If the main thread hangs while it holds the interpreter lock, only this can still act.
                faulthandler.dump_traceback_later(self._timeout + 60, exit=True, file=2)
                failed, beats = _with_timeout(beat, self._silence)
                heard, silent_for = beats, silent_for + _BEAT_SECONDS if beats == heard else 0.0
                progress, idle_for = heartbeat.count, idle_for + _BEAT_SECONDS if heartbeat.count == progress else 0.0
                stalled_for = idle_for - heartbeat.grace_seconds
                if failed:
                    if stalled_for > self._timeout / 2:
                        # The rank that spoke may only have been waiting for this one.
                        _write_stderr(self._stacks())
                    self.end_job("")
                if silent_for >= self._silence:
                    self.end_job(_lost_message(_with_timeout(lambda: self._name(neighbour), self._silence)))
                if stalled_for >= self._timeout:
                    self.end_job(
                        f"{self._stacks()}error: {self.name} has made no progress for {self._timeout:.0f} s "
                        "(--timeout_seconds); its stack is above\n"
                    )
        except ConnectionError:
            self._end_without_store()

    def _stacks(self) -> str:
        frames = sys._current_frames()
        return "".join(
            f"\nStack of {self.name}, thread {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident]))
            for thread in reversed(threading.enumerate())
            if thread.ident in frames and thread.name in ("MainThread", "checkpoint")
        )

    def _beats_of(self, rank: int) -> int:
        return self._store.add(f"beats/{rank}", 0)

    def _name(self, rank: int) -> str:
        return self._store.get(f"name/{rank}").decode()


def _with_timeout(request: Callable[[], T], seconds: float) -> T:
    """Use the store with a time limit. Its own does not cover a host that is frozen or unplugged."""
    answer = in_background("store", request)
    for _ in range(round(seconds / _BEAT_SECONDS)):
        if wait([answer], _BEAT_SECONDS).done:
            break
    if not answer.done() or answer.exception():
        raise ConnectionError
    return answer.result()


def _lost_message(names: str) -> str:
    # On a line of its own, after the progress bar.
    return f"\nerror: lost {names}: killed (perhaps for lack of memory), frozen, or its node is down\n"


def _write_stderr(text: str) -> None:
    # In one piece, so that ranks do not interleave, and past the buffer, whose lock a stuck thread may hold.
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))
