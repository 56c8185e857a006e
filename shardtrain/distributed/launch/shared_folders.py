"""The test of whether all ranks see the same folder."""

import socket
import time
import uuid
from pathlib import Path

from shardtrain.distributed.channel import Channel
from shardtrain.utils.errors import explain_os_errors

# A network file system may take a moment to show a new file to other nodes.
_PATIENCE_SECONDS = 5.0


def ranks_not_sharing(folder: Path, channel: Channel) -> list[str]:
    """Create `folder`, and list the ranks that do not see what rank 0 writes there. Every rank must call this."""

    def leave_mark() -> str:
        mark = folder / f".probe-{uuid.uuid4().hex}"
        with explain_os_errors(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            mark.touch()
        return mark.name

    mark = folder / channel.on_main(leave_mark)
    reports = channel.gather((appears(mark), socket.gethostname()))
    channel.on_main(mark.unlink)
    return [f"rank {rank} on {host}" for rank, (seen, host) in enumerate(reports) if not seen]


def appears(path: Path) -> bool:
    """Wait a moment for a file that another node has made."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (seen := path.exists()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return seen
