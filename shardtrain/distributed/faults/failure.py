"""Ending a failed job, with its cause printed once."""

import re
import sys
import time
import traceback
from typing import TYPE_CHECKING, NoReturn

from shardtrain.distributed.launch.launchers import is_first_on_node
from shardtrain.utils.errors import OtherRankFailed, ShardtrainError
from shardtrain.utils.terminal import printable, printable_message

if TYPE_CHECKING:
    from shardtrain.distributed.faults.watchdog import Watchdog

_BROKEN_COLLECTIVE = re.compile(r"gloo|NCCL|Connection (closed|reset)")
# How long a rank leaves for one that is better placed to speak.
_PATIENCE_SECONDS = 3.0
# The watchdog of the job that this process has joined. It is handed over, so that this module needs no torch.
_watchdog: "Watchdog | None" = None


def end_failures_through(watchdog: "Watchdog | None") -> None:
    global _watchdog
    _watchdog = watchdog


def exit_with(error: Exception) -> NoReturn:
    if _watchdog is not None:
        _end_job(error, _watchdog)
    if not is_first_on_node():
        # The ranks have not met. If the node's first has the same error, it speaks and the launcher ends us.
        time.sleep(_PATIENCE_SECONDS)
    print(_format_error(error), end="", file=sys.stderr, flush=True)
    sys.exit(1)


def _end_job(error: Exception, watchdog: "Watchdog") -> NoReturn:
    place = f" ({watchdog.name})" if watchdog.size > 1 else ""
    # The watchdog cuts these waits short as soon as another rank has spoken.
    if isinstance(error, OtherRankFailed):
        time.sleep(5 * _PATIENCE_SECONDS)
        place = ""
    elif isinstance(error, ShardtrainError):
        # Most of these strike all ranks alike, and then the place is no news.
        if watchdog.rank == 0:
            place = ""
        else:
            time.sleep(_PATIENCE_SECONDS)
    elif watchdog.size > 1 and isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error)):
        watchdog.end_job_if_ranks_are_lost()
    watchdog.end_job(_format_error(error, place))


def _format_error(error: Exception, place: str = "") -> str:
    if isinstance(error, ShardtrainError):
        return f"error: {printable_message(str(error))}{place}\n"
    lines = "".join([*traceback.format_exception(error), f"error: {type(error).__name__}: {error}{place}"]).split("\n")
    return "".join(f"{printable(line)}\n" for line in lines)
