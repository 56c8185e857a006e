"""What one rank has to tell the others between updates: a stop, a failure, or something about saving.

An ordinary update makes no call of the channel, which would cost a trip around all ranks' hosts. Instead one number in
the loss's all-reduce says whether any rank has a signal. Only then do the ranks turn to the channel to learn more.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.runtime import Runtime


class Signals:
    def __init__(self, runtime: Runtime, checkpoints: Checkpoints) -> None:
        self._stop, self._channel, self._checkpoints = runtime.stop, runtime.world.channel, checkpoints
        self._failure: Exception | None = None
        # The same on all ranks. Work between updates may fail on one of them, or last long enough for a stop to come.
        self.sync_is_due = True

    def pending(self) -> bool:
        """Say whether this rank has a signal."""
        return self._failure is not None or self._stop.noticed() or self._checkpoints.needs_sync

    @contextmanager
    def holding_failure(self) -> Iterator[None]:
        """Keep a failure of the block for `sync`. The block must have no collective, and not change the state.

        Raised at once, it would leave the other ranks in a device collective, from where they cannot save.
        """
        try:
            yield
        except Exception as error:  # noqa: BLE001 - `sync` raises it
            self._failure = self._failure or error

    def sync(self) -> None:
        """Raise on all ranks if any has failed or been asked to stop. Every rank must call this."""
        # A rank that has failed waits here as long as it takes, since rank 0 may still be busy with its records.
        with self._channel.sharing_failure():
            if self._failure is not None:
                raise self._failure
        self._stop.raise_if_agreed()
