"""Writing shard files through torch.distributed.checkpoint.

torch checks that the ranks' rows cover each tensor once, and brings a failure to every rank. Its own
safetensors writer builds each file in memory and records no checksums, so the bytes are written here.
"""

import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardtrain.checkpoint.manifest import ShardFile, checksum
from shardtrain.checkpoint.reader import CHECKSUMS_KEY, OFFSETS_KEY, shard_filename
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import sync
from shardtrain.runtime.tensorfile import encode_header, widest_first, write_file
from shardtrain.runtime.tensors import bytes_of, spec_of
from shardtrain.sharding.shards import LocalRows


def write_shards(checkpoint: Path, parts: dict[str, LocalRows], group: dist.ProcessGroup) -> dict[str, ShardFile]:
    """A collective on `group`. Returns the files of all ranks on rank 0, and nothing elsewhere."""
    writer = _Writer(checkpoint, parts)
    try:
        dcp.save({}, storage_writer=writer, planner=_Planner(parts), process_group=group)
    except dcp.CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise ShardtrainError(f"rank {rank}: {error}") from failure
    return writer.files


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, parts: dict[str, LocalRows]) -> None:
        super().__init__(flatten_state_dict=False)
        self._parts = parts

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            WriteItem(
                MetadataIndex(name, part.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(part.offsets, part.rows.shape),
                    TensorProperties(part.rows.dtype),
                    part.shape,
                ),
            )
            for name, part in self._parts.items()
            # An empty shard is left out, unless it is all that records an empty tensor.
            if part.first_row == 0 or len(part.rows)
        ]
        self.plan = dcp.SavePlan(items)
        return self.plan


class _Writer(dcp.StorageWriter):
    def __init__(self, checkpoint: Path, parts: dict[str, LocalRows]) -> None:
        self._checkpoint = checkpoint
        self._parts = parts
        self.files: dict[str, ShardFile] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        by_file: dict[str, list[str]] = {}
        for item in plan.items:
            group = item.index.fqn.partition("/")[0]
            by_file.setdefault(shard_filename(group, dist.get_rank()), []).append(item.index.fqn)
        written = {filename: self._write(filename, names) for filename, names in by_file.items()}
        future: Future[list[WriteResult]] = Future()
        future.set_result([WriteResult(MetadataIndex(name), file.size, file) for name, file in written.items()])
        return future

    def _write(self, filename: str, names: list[str]) -> ShardFile:
        specs = widest_first({name: spec_of(self._parts[name].rows) for name in names})
        checksums = {}
        for name in specs:
            rows = self._parts[name].values()
            if rows.is_floating_point() and rows.numel() and not all(map(torch.isfinite, rows.aminmax())):
                raise ShardtrainError(f"{name} is not finite, so training has diverged")
            checksums[name] = checksum(bytes_of(rows))
        offsets = {name: {"saved_offsets": list(self._parts[name].offsets)} for name in specs}
        header = encode_header(specs, {OFFSETS_KEY: json.dumps(offsets), CHECKSUMS_KEY: json.dumps(checksums)})
        path = self._checkpoint / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, header, (bytes_of(self._parts[name].values()) for name in specs))
        # Each rank syncs its own files: on a network file system, no other node can.
        sync(path)
        return ShardFile(path.stat().st_size, len(header), checksum(header))

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self.files = {result.index.fqn: result.storage_data for of_rank in results for result in of_rank}

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """All ranks write alike."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A writer serves one save."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True
