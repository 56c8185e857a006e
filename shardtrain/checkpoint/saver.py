"""Saving a checkpoint in the background, whole or not at all."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from zlib import crc32

import torch

from shardtrain.checkpoint.manifest import SHARDS, Manifest
from shardtrain.checkpoint.shard_files import scaled_rows
from shardtrain.checkpoint.storage import write_shards
from shardtrain.distributed import device as devices
from shardtrain.distributed.channel import Channel
from shardtrain.distributed.host import available_host_bytes
from shardtrain.distributed.host_buffers import host_buffers
from shardtrain.distributed.world import World
from shardtrain.sharding.shards import LocalRows
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import scratch_path, sync, sync_tree
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import format_bytes, log
from shardtrain.utils.threads import in_background

# The staging copy may take this share of the free host memory. Data loaders need the rest.
_STAGING_SHARE = 0.5
_POLL_SECONDS = 1.0


class Saver:
    """A writer of checkpoints, one at a time. Every rank must call each method.

    Rank 0 calls `before_commit` with a whole checkpoint that is still under its hidden name, and may add files to it.
    """

    def __init__(
        self, world: World, *, background: bool = True, before_commit: Callable[[Path], None] | None = None
    ) -> None:
        self._world = world
        self._background = background
        self._before_commit = before_commit
        # Its own channel, so that the saving thread's collectives never interleave with the trainer's.
        self._channel = Channel()
        # Kept between saves: allocating, and on CUDA pinning, costs more than the copy.
        self._staging: Future[dict[str, torch.Tensor]] | None = None
        self._staged_names: set[str] = set()
        self._pending: Future[None] | None = None

    @property
    def is_saving(self) -> bool:
        return self._pending is not None and not self._pending.done()

    @property
    def needs_check(self) -> bool:
        """Whether this rank's background save has ended, well or badly, since the last `check`."""
        return self._pending is not None and self._pending.done()

    def prepare(self, parts: dict[str, LocalRows]) -> None:
        """Allocate the staging copy in the background, so that the first save is as quick as the rest."""
        parts = _own_share(parts)
        # All ranks allocate again if any must, since the check for room is a collective.
        if not self._background or not self._world.channel.any(not parts.keys() <= self._staged_names):
            return
        self._drop_staging()
        like = {name: torch.empty(p.rows.shape, dtype=p.rows.dtype, device="meta") for name, p in parts.items()}
        if self._has_room(sum(tensor.nbytes for tensor in like.values())):
            self._staging = in_background("staging", lambda: host_buffers(like, self._world.device))
            self._staged_names = set(parts)

    def save(
        self,
        path: Path,
        parts: dict[str, LocalRows],
        manifest: Manifest,
        *,
        blocking: bool = False,
        afterwards: Callable[[], None] = lambda: None,
    ) -> None:
        """Return as soon as `parts` may change again. Rank 0 calls `afterwards` once `path` is complete."""
        self.wait()
        if not blocking:
            self.prepare(parts)
        parts = _own_share(parts)
        if blocking or self._staging is None:
            self._write(path, parts, manifest, afterwards)
            return
        # Either every rank starts to write, or none does: one that went alone would wait for the others for good.
        with self._world.channel.together():
            buffers = self._staging.result()
            staged = {
                name: replace(part, rows=buffers[name].copy_(part.values(), non_blocking=True), dequantize=None)
                for name, part in parts.items()
            }
            devices.synchronize(self._world.device)
        self._pending = in_background("checkpoint", lambda: self._write(path, staged, manifest, afterwards))

    def check(self) -> None:
        """Raise, on all ranks at the same call, if the background save has failed."""
        if self._pending is not None and self._world.channel.any(self._pending.done()):
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            while not wait([pending], _POLL_SECONDS).done:
                if self._channel.is_waiting:
                    note_progress()  # The rank that is still writing has a watchdog of its own.
            pending.result()

    def release(self) -> None:
        """Free the staging copy, after the last save."""
        self.wait()
        self._drop_staging()

    def let_finish(self, seconds: float) -> None:
        """Wait for a background save, on a rank that is about to die of something else."""
        if self._pending is not None:
            wait([self._pending], seconds)

    def _drop_staging(self) -> None:
        if self._staging is not None:
            wait([self._staging])
            self._staging, self._staged_names = None, set()
            devices.release_pinned_memory(self._world.device)

    def _has_room(self, needed: int) -> bool:
        on_node = needed * self._world.ranks_on_node
        if self._world.channel.any(on_node > _STAGING_SHARE * available_host_bytes()):
            log.warning(
                f"the host has no room for a staging copy of {format_bytes(on_node)}, "
                "so training will wait for each checkpoint"
            )
            self._background = False
        return self._background

    def _write(
        self, path: Path, parts: dict[str, LocalRows], manifest: Manifest, afterwards: Callable[[], None]
    ) -> None:
        scratch = self._channel.on_main(lambda: scratch_path(path.parent))
        try:
            files = write_shards(scratch, parts, self._world.rank, self._channel)
            self._channel.on_main(lambda: self._commit(scratch, path, replace(manifest, files=files)))
        except Exception as error:
            if self._world.is_main:
                shutil.rmtree(scratch, ignore_errors=True)
            # A rank that left first would get rank 0 killed before it had freed the disk.
            self._channel.any(False)
            raise ShardtrainError(f"could not save {path}: {error}. Earlier checkpoints are untouched.") from error
        self._channel.on_main(afterwards)

    def _commit(self, scratch: Path, path: Path, manifest: Manifest) -> None:
        manifest.write(scratch)
        if self._before_commit:
            self._before_commit(scratch)
        for entry in scratch.iterdir():
            # Each rank has synced its own shards, and doing so again would cost a round trip for each file.
            (sync if entry.name == SHARDS else sync_tree)(entry)
        sync(scratch)
        scratch.rename(path)
        sync(path.parent)


def _own_share(parts: dict[str, LocalRows]) -> dict[str, LocalRows]:
    """Return the parts that this replica writes, so that the hosts stage one copy between them."""
    return {name: part for name, part in parts.items() if _writing_copy(name, part.copies) == part.copy_index}


def _writing_copy(name: str, copies: int) -> int:
    # Block scales go into the file of their moment, which is where a reader looks first.
    scales_of = scaled_rows(name)
    return crc32((scales_of[0] if scales_of else name).encode()) % copies
