"""Writing each rank's own rows of a checkpoint's tensors, one file for each group."""

import json
from pathlib import Path

import torch

from shardtrain.checkpoint.manifest import ShardFile, checksum
from shardtrain.checkpoint.shard_files import CHECKSUMS_KEY, OFFSETS_KEY, shard_filename
from shardtrain.distributed.channel import Channel
from shardtrain.sharding.shards import LocalRows
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import sync
from shardtrain.utils.tensorfile import encode_header, widest_first, write_file
from shardtrain.utils.tensors import bytes_of, spec_of


def write_shards(checkpoint: Path, parts: dict[str, LocalRows], rank: int, channel: Channel) -> dict[str, ShardFile]:
    """Write this rank's files, and return those of all ranks. Every rank must call this, and a failure reaches all."""
    by_file: dict[str, dict[str, LocalRows]] = {}
    for name, part in parts.items():
        # An empty shard is left out, unless it is all that records an empty tensor.
        if part.first_row == 0 or len(part.rows):
            by_file.setdefault(shard_filename(name.partition("/")[0], rank), {})[name] = part
    with channel.together():
        try:
            written = {filename: _write(checkpoint / filename, members) for filename, members in by_file.items()}
        except (OSError, ShardtrainError) as error:
            raise ShardtrainError(f"rank {rank}: {error}") from error
    # The rank with a tensor's first rows counts the whole of it, so this sums to zero if each row is written once.
    surplus = sum(part.rows.numel() - part.shape.numel() * (part.first_row == 0) for part in parts.values())
    files, surpluses = zip(*channel.gather((written, surplus)), strict=True)
    if sum(surpluses):
        raise ShardtrainError("the ranks' shards do not add up to the whole tensors")
    return {filename: file for of_rank in files for filename, file in of_rank.items()}


def _write(path: Path, parts: dict[str, LocalRows]) -> ShardFile:
    specs = widest_first({name: spec_of(part.rows) for name, part in parts.items()})
    checksums, offsets = {}, {}
    for name in specs:
        rows = parts[name].values()
        if rows.is_floating_point() and rows.numel() and not all(map(torch.isfinite, rows.aminmax())):
            raise ShardtrainError(f"{name} is not finite, so training has diverged")
        checksums[name] = checksum(bytes_of(rows))
        offsets[name] = {
            "saved_offsets": [0 if dim else parts[name].first_row for dim in range(len(parts[name].shape))]
        }
    header = encode_header(specs, {OFFSETS_KEY: json.dumps(offsets), CHECKSUMS_KEY: json.dumps(checksums)})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, header, (bytes_of(parts[name].values()) for name in specs))
    # Each rank syncs its own files: on a network file system, no other node can.
    sync(path)
    return ShardFile(path.stat().st_size, len(header), checksum(header))
