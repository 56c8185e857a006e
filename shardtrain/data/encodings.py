"""Precomputed encodings are stored in safetensors files of many entries each, named by what they encode."""

import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from shardtrain.data.crops import Crop
from shardtrain.data.scan import digest, file_digest
from shardtrain.data.stamps import version
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write, cache_folder
from shardtrain.utils.heartbeat import note_progress

# Each part is a tensor. In a batch whose samples differ in length, it is a list of them.
Encoding = dict[str, Any]

# A file is written when it is this large, or this old, which is the most that a kill can lose.
_FILE_BYTES = 256 << 20
_FILE_SECONDS = 60.0
# Each read parses its file's header, which must therefore stay short.
_FILE_TENSORS = 512
_LISTING_SECONDS = 90.0
# No write takes this long, so an unfinished file of this age belongs to a job that was killed.
_ABANDONED_SECONDS = 3600.0


def encoding_key(inputs: Sequence[Crop | list[Crop] | str]) -> str:
    """Hash all that an encoder reads of one sample."""

    def facts(value: Crop | list[Crop] | str) -> object:
        if isinstance(value, Crop):
            return (value.picture.facts.content, *value.frame, *(value.window or ()))
        return value if isinstance(value, str) else list(map(facts, value))

    return digest(ascii(list(map(facts, inputs))))


def stacked(encodings: list[Encoding]) -> Encoding:
    """Collate encodings that are all of one shape."""
    return {part: torch.stack([encoding[part] for encoding in encodings]) for part in encodings[0]}


def listed(encodings: list[Encoding]) -> Encoding:
    """Collate encodings of different lengths, without padding them."""
    return {part: [encoding[part] for encoding in encodings] for part in encodings[0]}


def weights_digest(path: Path) -> str:
    """Hash a large file. The hash is remembered until the file's change time moves, which no tool can keep."""
    note = cache_folder("weights") / digest(f"{path.resolve()}|{version(path.stat())}")
    with suppress(OSError):
        return note.read_text()
    content = file_digest(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(note) as scratch:
            scratch.write_text(content)
    return content


def _checksum(key: str, encoding: Encoding) -> str:
    state = xxhash.xxh3_64(key.encode())
    for part, tensor in sorted(encoding.items()):
        state.update(f"{part} {tensor.dtype} {list(tensor.shape)}".encode())
        state.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def _read(path: Path, keys: list[str], parts: list[str]) -> list[Encoding]:
    with safe_open(path, "pt", backend="pread") as file:
        checksums = file.metadata() or {}
        encodings = [{part: file.get_tensor(f"{key}.{part}") for part in parts} for key in keys]
    if any(checksums.get(key) != _checksum(key, each) for key, each in zip(keys, encodings, strict=True)):
        raise SafetensorError("its data does not match its checksums")
    return encodings


def _contents(path: Path) -> tuple[list[str], list[str]]:
    """Return a file's keys, and the names of the parts of its encodings. Without checksums it has no keys."""
    with safe_open(path, "pt", backend="pread") as file:
        return list(file.metadata() or ()), sorted({name.partition(".")[2] for name in file.offset_keys()})


def _seal(path: Path) -> Path:
    """Return the empty file whose presence says that `path`, as it is now, was found sound."""
    return path.parent / "verified" / digest(f"{path.name}|{version(path.stat())}")


def _mark_verified(path: Path) -> None:
    # Without its seal, the file is merely read again at the next start.
    with suppress(OSError):
        _seal(path).parent.mkdir(exist_ok=True)
        _seal(path).touch()


def _is_verified(path: Path) -> bool:
    note_progress()
    try:
        return _seal(path).exists()
    except OSError:
        return False


def verify(path: Path) -> bool:
    """Read a whole file of a store, and return whether it is sound. A damaged one is deleted."""
    note_progress()
    try:
        _read(path, *_contents(path))
    except OSError:
        return False
    except SafetensorError:
        with suppress(OSError):
            path.unlink()
        return False
    _mark_verified(path)
    return True


class EncodingStore:
    """This holds the results of one encoder with one preprocessing. Any number of processes may add to it at once.

    Each entry has a checksum in its file's header, which is compared at every read.
    """

    def __init__(self, folder: Path, collate: Callable[[list[Encoding]], Encoding] = stacked) -> None:
        self.folder, self._collate = folder, collate
        # Each key's file, and the names of the parts of the encodings in that file.
        self._entries: dict[str, tuple[Path, list[str]]] = {}
        self._indexed: set[Path] = set()
        self._unwritten: Encoding = {}
        self._checksums: dict[str, str] = {}
        self._unwritten_bytes = 0
        self._oldest_unwritten = 0.0
        self._remove_abandoned()
        self.refresh()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Encoding:
        path, parts = self._entries[key]
        try:
            return _read(path, [key], parts)[0]
        except (OSError, SafetensorError) as error:
            with suppress(OSError):
                _seal(path).unlink()
            raise ShardtrainError(f"{path}: cannot be read ({error}). Start again, and it will be rebuilt.") from error

    def batch(self, keys: list[str]) -> Encoding:
        return self._collate([self[key] for key in keys])

    def refresh(self) -> None:
        """Take in the files that have appeared. One that was cut short is passed over, and so computed again."""
        for path in sorted(set(self.folder.glob("*.safetensors")) - self._indexed):
            note_progress()
            with suppress(OSError, SafetensorError):
                keys, parts = _contents(path)
                self._entries.update(dict.fromkeys(keys, (path, parts)))
                self._indexed.add(path)

    def unverified_files(self, keys: Iterable[str]) -> list[Path]:
        """List the files of these entries that have changed, or failed a read, since they were found sound."""
        files = {self._entries[key][0] for key in keys if key in self}
        return sorted(path for path in files if not _is_verified(path))

    def forget(self, files: set[Path]) -> None:
        """Drop the entries of damaged files, so that they are computed again."""
        self._entries = {key: entry for key, entry in self._entries.items() if entry[0] not in files}
        self._indexed |= files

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
        copies = {
            part: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for part, tensor in encoding.items()
        }
        self._checksums[key] = _checksum(key, copies)
        for part, tensor in copies.items():
            self._unwritten[f"{key}.{part}"] = tensor
            self._unwritten_bytes += tensor.nbytes
        is_full = self._unwritten_bytes >= _FILE_BYTES or len(self._unwritten) >= _FILE_TENSORS
        if is_full or time.monotonic() - self._oldest_unwritten >= _FILE_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            path = self.folder / f"{uuid.uuid4().hex}.safetensors"
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as scratch:
                    save_file(self._unwritten, scratch, self._checksums)
            except (OSError, SafetensorError) as error:
                raise ShardtrainError(f"cannot write to {self.folder}: {error}. See --precompute_dir.") from error
            _mark_verified(path)
        self._unwritten, self._checksums, self._unwritten_bytes = {}, {}, 0

    def _remove_abandoned(self) -> None:
        for path in self.folder.glob(".*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
