"""A checkpoint's shard files, one at a time: what each holds, and whether it is intact."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import xxhash

from shardtrain.checkpoint.manifest import OPTIMIZER, SHARDS, DamagedCheckpoint, ShardFile, checksum
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.tensorfile import CHUNK_BYTES, Chunk, TensorSpec, decode_header

# Keys of a shard file's metadata. The first is the one that torch's HuggingFaceStorageReader reads.
OFFSETS_KEY = "DCP_SHARDING_INFO"
CHECKSUMS_KEY = "xxh3_64"
_SCALES = re.compile(rf"({OPTIMIZER}/.+)\.scales\.([0-9]+)-([0-9]+)")


class Piece(NamedTuple):
    """Consecutive rows of a tensor, which are consecutive bytes of a file."""

    first_row: int
    spec: TensorSpec
    # The file's number in `ShardFiles.names`.
    file: int
    position: int
    checksum: int

    @property
    def end_row(self) -> int:
        return self.first_row + self.spec.rows


def shard_filename(group: str, rank: int) -> str:
    return f"{SHARDS}/{group}-{rank:05d}.safetensors"


def scaled_rows(key: str) -> tuple[str, slice] | None:
    """Return the key and rows of the 8-bit moment whose block scales `key` names, or None for any other key."""
    match = _SCALES.fullmatch(key) if ".scales." in key else None
    return (match[1], slice(int(match[2]), int(match[3]))) if match else None


class ShardFiles:
    def __init__(self, checkpoint: Path, recorded: Mapping[str, ShardFile]) -> None:
        self.checkpoint, self._recorded = checkpoint, recorded
        # In this order, a group's files follow each other as the ranks that wrote them do.
        self.names = sorted(recorded)
        self._paths = [checkpoint / name for name in self.names]

    def of_group(self, group: str) -> list[int]:
        return [file for file, name in enumerate(self.names) if name.startswith(f"{SHARDS}/{group}-")]

    def pieces(self, file: int) -> Iterator[tuple[str, Piece]]:
        """Yield what a file holds, under the tensors' full names. Only its size and its header are checked."""
        path, recorded = self._paths[file], self._recorded[self.names[file]]
        try:
            size = path.stat().st_size
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{path}: missing") from error
        if size != recorded.size:
            raise DamagedCheckpoint(f"{path}: has {size} bytes, but {recorded.size} were written")
        with path.open("rb") as stream:
            header = stream.read(recorded.header_size)
        if checksum(header) != recorded.header_checksum:
            raise DamagedCheckpoint(f"{path}: the header does not match its checksum")
        note_progress()
        tensors, metadata = decode_header(header)
        offsets, checksums = json.loads(metadata[OFFSETS_KEY]), json.loads(metadata[CHECKSUMS_KEY])
        for key, (spec, position) in tensors.items():
            first_row = offsets[key]["saved_offsets"][0] if spec.shape else 0
            yield key, Piece(first_row, spec, file, position, int(checksums[key], 16))

    def verified_pieces(
        self, file: int, on_progress: Callable[[int], object] = lambda size: None
    ) -> list[tuple[str, Piece]]:
        """Return what a file holds, after checking every byte of it."""
        pieces = list(self.pieces(file))
        with self._paths[file].open("rb") as stream:
            for key, piece in pieces:
                for chunk in self._verified_chunks(stream, key, piece):
                    on_progress(len(chunk))
        return pieces

    def chunks(self, key: str, piece: Piece) -> Iterator[Chunk]:
        """Yield a piece's bytes, and raise after the last if they are not those that were written."""
        with self._paths[piece.file].open("rb") as stream:
            yield from self._verified_chunks(stream, key, piece)

    def read(self, piece: Piece, skipped_bytes: int, into: memoryview) -> None:
        """Read part of a piece without checking it, since a checksum covers the whole."""
        with self._paths[piece.file].open("rb") as stream:
            stream.seek(piece.position + skipped_bytes)
            if stream.readinto(into) != into.nbytes:
                raise DamagedCheckpoint(f"{self._paths[piece.file]}: has been cut short since it was opened")
        note_progress()

    def _verified_chunks(self, stream: BufferedReader, key: str, piece: Piece) -> Iterator[Chunk]:
        digest, size = xxhash.xxh3_64(), piece.spec.nbytes
        buffer = memoryview(bytearray(min(CHUNK_BYTES, size)))
        stream.seek(piece.position)
        for start in range(0, size, CHUNK_BYTES):
            chunk = buffer[: size - start]
            stream.readinto(chunk)
            digest.update(chunk)
            note_progress()
            yield chunk
        if digest.intdigest() != piece.checksum:
            raise DamagedCheckpoint(f"{self._paths[piece.file]}: the data of {key} does not match its checksum")
