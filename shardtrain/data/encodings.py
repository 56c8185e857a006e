"""The store of precomputed encodings: safetensors files of many entries each, named by what they encode."""

import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from shardtrain.data.images import Frame
from shardtrain.data.items import CheckedPicture
from shardtrain.data.scan import digest, file_digest
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import appearing_whole, cache_folder, stamp
from shardtrain.runtime.tensorfile import TensorSpec, decode_header
from shardtrain.runtime.tensors import TORCH_DTYPES, bytes_of

Encoding = dict[str, torch.Tensor]

# A file is written when it is this large, or this old, which is the most that a kill can lose.
_FILE_BYTES = 256 << 20
_FILE_SECONDS = 60.0
_LISTING_SECONDS = 90.0
# No write takes this long, so an unfinished file of this age belongs to a job that was killed.
_ABANDONED_SECONDS = 3600.0

# The file, and the name and spec of each field. Millions of entries share a few of these.
_Layout = tuple[Path, tuple[tuple[str, TensorSpec], ...]]


def picture_key(picture: CheckedPicture, frame: Frame) -> str:
    return digest(f"{picture.facts.content}|{tuple(frame)}")


def caption_key(caption: str) -> str:
    return digest(caption)


def weights_digest(path: Path) -> str:
    """Of a large file's content. It is remembered until the file's change time moves, which no tool can keep."""
    note = cache_folder("weights") / digest(f"{stamp(path.resolve())}|{path.stat().st_ctime_ns}")
    with suppress(OSError):
        return note.read_text()
    content = file_digest(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with appearing_whole(note) as scratch:
            scratch.write_text(content)
    return content


class EncodingStore:
    """The encodings of one encoder with one preprocessing. Any number of processes may add to it at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, tuple[_Layout, tuple[int, ...]]] = {}
        self._indexed: set[Path] = set()
        self._unwritten: Encoding = {}
        self._unwritten_bytes = 0
        self._oldest_unwritten = 0.0
        self._remove_abandoned()
        self.refresh()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Encoding:
        (path, fields), positions = self._entries[key]
        encoding = {field: torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype]) for field, spec in fields}
        try:
            with path.open("rb") as file:
                for tensor, position in zip(encoding.values(), positions, strict=True):
                    file.seek(position)
                    if file.readinto(bytes_of(tensor)) != tensor.nbytes:
                        raise ShardtrainError(f"{path}: cut short. Start again, and it will be rebuilt.")
        except OSError as error:
            raise ShardtrainError(f"{path}: {error.strerror}. Start again, and it will be rebuilt.") from error
        return encoding

    def refresh(self) -> None:
        """Take in the files that have appeared."""
        for path in sorted(set(self.folder.glob("*.safetensors")) - self._indexed):
            by_key: dict[str, list[tuple[tuple[str, TensorSpec], int]]] = {}
            for name, (spec, position) in _contents(path).items():
                key, _, field = name.partition(".")
                by_key.setdefault(key, []).append(((field, spec), position))
            layouts: dict[object, _Layout] = {}
            for key, parts in by_key.items():
                fields, positions = zip(*parts, strict=True)
                self._entries[key] = (layouts.setdefault(fields, (path, fields)), positions)
            if by_key:
                self._indexed.add(path)

    def await_entries(self, keys: Collection[str]) -> None:
        """Take in what other ranks have written. NFS may take a minute to list it."""
        deadline = time.monotonic() + _LISTING_SECONDS
        self.refresh()
        while not all(key in self for key in keys):
            if time.monotonic() > deadline:
                raise ShardtrainError(f"{self.folder}: the encodings that other ranks wrote did not appear")
            time.sleep(1)
            self.refresh()

    def add(self, key: str, encoding: Encoding) -> None:
        if not self._unwritten:
            self._oldest_unwritten = time.monotonic()
        for field, tensor in encoding.items():
            self._unwritten[f"{key}.{field}"] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._unwritten_bytes += tensor.nbytes
        if self._unwritten_bytes >= _FILE_BYTES or time.monotonic() - self._oldest_unwritten >= _FILE_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with appearing_whole(self.folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
                    save_file(self._unwritten, scratch)
            except (OSError, SafetensorError) as error:
                raise ShardtrainError(f"cannot write to {self.folder}: {error}. See --precompute_dir.") from error
        self._unwritten, self._unwritten_bytes = {}, 0

    def _remove_abandoned(self) -> None:
        for path in self.folder.glob(".*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


def _contents(path: Path) -> dict[str, tuple[TensorSpec, int]]:
    """Nothing for a file that was cut short, so that its entries are computed again."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = file.read(8)
            tensors, _ = decode_header(length + file.read(min(int.from_bytes(length, "little"), size)))
    except (OSError, ValueError, LookupError):
        return {}
    return tensors if all(position + spec.nbytes <= size for spec, position in tensors.values()) else {}
