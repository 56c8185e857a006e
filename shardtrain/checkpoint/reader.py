"""This module reads a checkpoint's tensors, whatever number of ranks wrote them."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from shardtrain.checkpoint.manifest import EMA, MODEL, SHARDS, DamagedCheckpoint, Manifest, checksum
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.tensorfile import CHUNK_BYTES, Chunk, TensorSpec, decode_header

# Keys of a shard file's metadata. The first is the one that torch's HuggingFaceStorageReader reads.
OFFSETS_KEY = "DCP_SHARDING_INFO"
CHECKSUMS_KEY = "xxh3_64"


class Piece(NamedTuple):
    """This is consecutive rows of a tensor, which are consecutive bytes of a file."""

    first_row: int
    spec: TensorSpec
    path: Path
    position: int
    checksum: str


def shard_filename(group: str, rank: int) -> str:
    return f"{SHARDS}/{group}-{rank:05d}.safetensors"


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self._groups: dict[str, Group] = {}

    def group(self, name: str) -> "Group":
        """Return one group of tensors. Only its own files are opened, so gathering never reads the optimizer's."""
        if name not in self._groups:
            pieces: dict[str, list[Piece]] = {}
            for filename in self.files_of(name):
                for key, piece in self._pieces(filename):
                    pieces.setdefault(key.removeprefix(f"{name}/"), []).append(piece)
            self._groups[name] = Group(
                {key: sorted(found, key=lambda piece: piece.first_row) for key, found in pieces.items()}
            )
        return self._groups[name]

    def files_of(self, group: str) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(f"{SHARDS}/{group}-")]

    def weights(self, ema: bool) -> "Group":
        """Return the live or the averaged weights. What does not train has no average, and is taken as it is."""
        if not ema:
            return self.group(MODEL)
        return Group({**self.group(MODEL).pieces, **self.group(EMA).pieces})

    def verify(self, filenames: Iterable[str], on_progress: Callable[[int], object] = lambda size: None) -> None:
        for filename in filenames:
            for key, piece in self._pieces(filename):
                for chunk in _verified_chunks(key, piece):
                    on_progress(len(chunk))

    def _pieces(self, filename: str) -> Iterator[tuple[str, Piece]]:
        path, recorded = self.path / filename, self.manifest.files[filename]
        try:
            size = path.stat().st_size
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{path}: missing") from error
        if size != recorded.size:
            raise DamagedCheckpoint(f"{path}: has {size} bytes, but {recorded.size} were written")
        with path.open("rb") as file:
            header = file.read(recorded.header_size)
        if checksum(header) != recorded.header_checksum:
            raise DamagedCheckpoint(f"{path}: the header does not match its checksum")
        tensors, metadata = decode_header(header)
        offsets, checksums = json.loads(metadata[OFFSETS_KEY]), json.loads(metadata[CHECKSUMS_KEY])
        for key, (spec, position) in tensors.items():
            first_row = offsets[key]["saved_offsets"][0] if spec.shape else 0
            yield key, Piece(first_row, spec, path, position, checksums[key])


@dataclass(frozen=True)
class Group:
    pieces: dict[str, list[Piece]]

    def spec(self, name: str) -> TensorSpec:
        last = self.pieces[name][-1]
        if not last.spec.shape:
            return last.spec
        return TensorSpec(last.spec.dtype, (last.first_row + last.spec.rows, *last.spec.shape[1:]))

    def chunks(self, name: str) -> Iterator[Chunk]:
        for piece in self.pieces[name]:
            yield from _verified_chunks(name, piece)

    def read_rows(self, name: str, rows: slice, into: memoryview) -> None:
        """Read rows without checking them, since checksums cover whole pieces. Call `Checkpoint.verify` first."""
        for piece in self.pieces[name]:
            start = max(rows.start, piece.first_row)
            stop = min(rows.stop, piece.first_row + piece.spec.rows)
            if start < stop:
                row_bytes = piece.spec.nbytes // piece.spec.rows
                with piece.path.open("rb") as file:
                    file.seek(piece.position + (start - piece.first_row) * row_bytes)
                    file.readinto(into[(start - rows.start) * row_bytes : (stop - rows.start) * row_bytes])


def _verified_chunks(name: str, piece: Piece) -> Iterator[Chunk]:
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(min(CHUNK_BYTES, piece.spec.nbytes)))
    with piece.path.open("rb") as file:
        file.seek(piece.position)
        for start in range(0, piece.spec.nbytes, CHUNK_BYTES):
            chunk = buffer[: piece.spec.nbytes - start]
            file.readinto(chunk)
            digest.update(chunk)
            note_progress()
            yield chunk
    if digest.hexdigest() != piece.checksum:
        raise DamagedCheckpoint(f"{piece.path}: the data of {name} does not match its checksum")
