"""Safetensors files, read and written as streams of bytes.

The safetensors library wants all of a file's tensors in memory at once; here one chunk is enough.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from shardtrain.utils.heartbeat import note_progress

# The format's dtype codes: torch's name for each, and its size in bytes.
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
FLOAT_CODES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
CHUNK_BYTES = 4 << 20

Chunk = bytes | memoryview


@dataclass(frozen=True, slots=True)
class TensorSpec:
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def is_float(self) -> bool:
        return "F" in self.dtype


class TensorSource(Protocol):
    def spec(self, name: str) -> TensorSpec: ...

    def chunks(self, name: str) -> Iterator[Chunk]:
        """Yield the tensor's bytes in order, in whole elements. A chunk is valid until the next is asked for."""


def encode_header(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> bytes:
    """Return everything before the data, for tensors that follow in the order of `specs`."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, spec in specs.items():
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [offset, offset + spec.nbytes]}
        offset += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def decode_header(header: bytes) -> tuple[dict[str, tuple[TensorSpec, int]], dict[str, str]]:
    """Return each tensor with its position in the file, and the metadata."""
    entries = json.loads(header[8:])
    metadata = entries.pop("__metadata__", {})
    tensors = {
        name: (TensorSpec(entry["dtype"], tuple(entry["shape"])), len(header) + entry["data_offsets"][0])
        for name, entry in entries.items()
    }
    return tensors, metadata


def read_header(path: Path) -> dict[str, tuple[TensorSpec, int]]:
    """Return each tensor with its position in a file that the safetensors library has accepted."""
    with path.open("rb") as file:
        length = file.read(8)
        return decode_header(length + file.read(int.from_bytes(length, "little")))[0]


def widest_first(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Order the tensors so that every one is aligned, and loaders can map it."""
    return dict(sorted(specs.items(), key=lambda item: -DTYPES[item[1].dtype][1]))


def write_file(path: Path, header: bytes, chunks: Iterable[Chunk]) -> None:
    path.write_bytes(header)
    append_chunks(path, chunks)


def append_chunks(path: Path, chunks: Iterable[Chunk]) -> None:
    with path.open("ab") as file:
        for chunk in chunks:
            file.write(chunk)
            note_progress()
