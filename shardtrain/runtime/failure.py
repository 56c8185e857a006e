"""Ending a job with its cause printed once."""

import os
import re
import socket
import sys
import time
import traceback
from typing import TYPE_CHECKING, NoReturn

from shardtrain.runtime.errors import OtherRankFailed, ShardtrainError

if TYPE_CHECKING:
    from shardtrain.runtime.watchdog import Watchdog

_BROKEN_COLLECTIVE = re.compile(r"gloo|NCCL|Connection (closed|reset)")
_PATIENCE_SECONDS = 3.0


def exit_with(error: Exception) -> NoReturn:
    # Looked up, not imported: a mistyped flag should not have to wait for torch.
    module = sys.modules.get("shardtrain.runtime.world")
    world = module.joined() if module else None
    if world is not None and world.watchdog is not None:
        _exit_job(error, world.watchdog, f"rank {world.rank} on {socket.gethostname()}: " if world.size > 1 else "")
    if int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0):
        # The ranks have not met. If the node's first has the same error, it speaks and the launcher ends us.
        time.sleep(_PATIENCE_SECONDS)
    _print(error, "")
    sys.exit(1)


def _exit_job(error: Exception, watchdog: "Watchdog", place: str) -> NoReturn:
    if isinstance(error, OtherRankFailed):
        time.sleep(1)  # That rank has the traceback, so let it claim the failure.
    elif (
        isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error)) and (gone := watchdog.missing_ranks())
    ):
        error = ShardtrainError(f"lost {gone}: killed, perhaps for lack of memory, or its node is down")
    if watchdog.claim_failure():
        _print(error, place)
    else:
        time.sleep(_PATIENCE_SECONDS)
    sys.stdout.flush()
    # An orderly shutdown of the process group would wait for ranks that are stuck in a collective.
    os._exit(1)


def _print(error: Exception, place: str) -> None:
    if isinstance(error, ShardtrainError):
        print(f"error: {error}", file=sys.stderr, flush=True)
    else:
        traceback.print_exception(error)
        print(f"error: {place}{type(error).__name__}: {error}", file=sys.stderr, flush=True)
