"""The ranks of a large job run one after another here, and leave their messages to each other in a folder.

Only the transport is replaced. The messages are those of the real channel, pickled as it pickles them.
"""

import pickle
from pathlib import Path
from typing import Any

import torch

from shardtrain.distributed.channel import Channel
from shardtrain.distributed.world import World


class Waiting(BaseException):
    """The rank needs a message from one that has not run yet. It has sent its own, and can be run again later."""


class _FolderChannel(Channel):
    def __init__(self, rank: int, size: int, folder: Path) -> None:
        self.rank, self.size, self._folder = rank, size, folder
        self.is_waiting, self._shared = False, None
        self._calls = 0

    def _count(self, flag: bool, *, has_failed: bool, seconds: float | None = None) -> list[int]:
        return [int(flag), int(has_failed)]

    def _gather(self, value: Any) -> list[Any]:
        self._post(f"gather-{self.rank}", value)
        return [self._collect(f"gather-{rank}") for rank in range(self.size)]

    def _broadcast(self, value: object) -> Any:
        self._calls += 1
        if self.rank == 0:
            self._post(f"broadcast-{self._calls}", value)
        return self._collect(f"broadcast-{self._calls}")

    def _send(self, value: object, rank: int) -> None:
        self._post(f"from-{self.rank}-to-{rank}", value)

    def _receive(self, rank: int) -> Any:
        return self._collect(f"from-{rank}-to-{self.rank}")

    def _post(self, name: str, value: object) -> None:
        (self._folder / name).write_bytes(pickle.dumps(value))

    def _collect(self, name: str) -> Any:
        try:
            return pickle.loads((self._folder / name).read_bytes())
        except FileNotFoundError:
            raise Waiting from None


def simulated_world(rank: int, size: int, messages: Path) -> World:
    """Return one rank's view of a job that gathers at most once. Run the ranks from the last to the first."""
    messages.mkdir(parents=True, exist_ok=True)
    world = World(rank, size, rank % 8, 8, torch.device("cpu"), None, None, None)
    world.channel = _FolderChannel(rank, size, messages)
    return world
