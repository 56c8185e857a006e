"""The store of precomputed encodings: safetensors files of many entries, keyed by what they encode."""

import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from shardtrain.data.digests import digest
from shardtrain.data.encodings.batching import Encoding, stacked
from shardtrain.data.index.records import KEY, as_digest, as_keys, by_key, find, mapped, write_records
from shardtrain.data.sampling.crops import Crop
from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.files import atomic_write
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.stamps import version

# A file is written when it is this large, or this old, which is the most that a kill can lose.
_FILE_BYTES = 256 << 20
_FILE_SECONDS = 60.0
# Each read parses its file's header, which must therefore stay short.
_FILE_TENSORS = 512
_DIGEST = re.compile("[0-9a-f]{32}")
_LISTING_SECONDS = 90.0
_KEYS_AT_ONCE = 8192
# No write takes this long, so an unfinished file of this age belongs to a job that was killed.
_ABANDONED_SECONDS = 3600.0
# A store's index is a table of its files, by name, and one of its entries, each with the row of its file.
_FILE, _ENTRY = np.dtype([KEY, ("version", "S16")]), np.dtype([KEY, ("file", "<i4")])


def encoding_key(inputs: Sequence[Crop | list[Crop] | str]) -> str:
    """Hash all that an encoder reads of one sample."""

    def facts(value: Crop | list[Crop] | str) -> object:
        if isinstance(value, Crop):
            rare = [value.reading] * (value.reading != "shown") + [*(value.window or ())[:3], *(value.transform or ())]
            rare += ["held", value.window.held] if value.window and value.window.held > 1 else []
            rare += ["fill", value.fill] if value.fill != Crop._field_defaults["fill"] else []
            rare += ["erased", facts(value.erased[0]), value.erased[1]] if value.erased else []
            rare += ["letterbox", value.letterbox] if value.letterbox else []
            return ("blank" if value.is_blank else value.picture.facts.content, *value.frame, *rare)
        return value if isinstance(value, str) else list(map(facts, value))

    return digest(ascii(list(map(facts, inputs))))


def _checksum(key: str, encoding: Encoding) -> str:
    state = xxhash.xxh3_64(key.encode())
    for part, tensor in sorted(encoding.items()):
        state.update(f"{part} {tensor.dtype} {list(tensor.shape)}".encode())
        state.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def _read(path: Path, keys: list[str]) -> list[Encoding]:
    with safe_open(path, "pt", backend="pread") as file:
        checksums, parts = file.metadata() or {}, sorted({name.partition(".")[2] for name in file.offset_keys()})
        encodings = [{part: file.get_tensor(f"{key}.{part}") for part in parts} for key in keys]
    if any(checksums.get(key) != _checksum(key, each) for key, each in zip(keys, encodings, strict=True)):
        raise SafetensorError("its data does not match its checksums")
    return encodings


def _keys_in(path: Path) -> list[str]:
    """List a file's keys. One without checksums has none."""
    with safe_open(path, "pt", backend="pread") as file:
        return [key for key in file.metadata() or () if _DIGEST.fullmatch(key)]


def _verified_mark(path: Path) -> Path:
    """Return the empty file whose presence says that `path`, as it is now, was found sound."""
    return path.parent / "verified" / digest(f"{path.name}|{version(path.stat())}")


def _mark_verified(path: Path) -> None:
    # Without its mark, the file is merely read again at the next start.
    with suppress(OSError):
        _verified_mark(path).parent.mkdir(exist_ok=True)
        _verified_mark(path).touch()


def _is_verified(path: Path) -> bool:
    note_progress()
    try:
        return _verified_mark(path).exists()
    except OSError:
        return False


def verify(path: Path) -> bool:
    """Read a whole file of a store, and return whether it is sound. A damaged one is deleted."""
    note_progress()
    try:
        _read(path, _keys_in(path))
    except OSError:
        return False
    except SafetensorError:
        with suppress(OSError):
            path.unlink()
        return False
    _mark_verified(path)
    return True


class EncodingStore:
    """The results of one encoder with one preprocessing. Any number of processes may add to it at once.

    Each entry has a checksum in its file's header, which is compared at every read.
    """

    _files: np.ndarray
    _entries: np.ndarray

    def __init__(self, folder: Path, collate: Callable[[list[Encoding]], Encoding] = stacked) -> None:
        self.folder, self._collate = folder, collate
        self.open(None)
        self._damaged: set[Path] = set()
        self._unwritten: Encoding = {}
        self._checksums: dict[str, str] = {}
        self._unwritten_bytes = 0
        self._oldest_unwritten = 0.0

    def __getitem__(self, key: str) -> Encoding:
        if (row := find(self._entries, as_keys([key]))[0]) < 0:
            raise ShardtrainError(f"{self.folder} lacks an encoding that this run needs. Delete it, and start again.")
        path = self._path(self._entries["file"][row])
        try:
            return _read(path, [key])[0]
        except (OSError, SafetensorError) as error:
            with suppress(OSError):
                _verified_mark(path).unlink()
            raise ShardtrainError(f"{path}: cannot be read ({error}). Start again, and it will be rebuilt.") from error

    def batch(self, keys: list[str]) -> Encoding:
        return self._collate([self[key] for key in keys])

    def write_index(self) -> Path | None:
        """Index the files that are there, and return what to `open`. One rank does this for all.

        Only new files are read. One that was cut short is passed over, and so computed again.
        """
        self._remove_abandoned()
        files = by_key(np.array(list(self._list_files()), _FILE))
        index = self.folder / f"{digest(files.tobytes())}.entries"
        if len(files) and not index.exists():
            with suppress(OSError, ValueError):
                self.open(max(self.folder.glob("*.entries"), key=lambda path: path.stat().st_mtime))
            rows = find(files, self._files["key"])
            rows[files["version"][rows] != self._files["version"]] = -1
            kept = self._entries[rows[self._entries["file"]] >= 0]
            kept["file"], self._files, parts = rows[kept["file"]], files, [kept]
            for row in np.setdiff1d(np.arange(len(files)), rows).tolist():
                note_progress()
                with suppress(OSError, SafetensorError):
                    parts.append(np.array([(key, row) for key in as_keys(_keys_in(self._path(row)))], _ENTRY))
            with explain_os_errors(f"cannot write to {self.folder}", "See --precompute_dir."):
                write_records(index.with_suffix(".files"), files)
                write_records(index, by_key(np.concatenate(parts)))
        self.open(index if len(files) else None)
        return index if len(files) else None

    def open(self, index: Path | None) -> None:
        self._files = mapped(index.with_suffix(".files"), _FILE) if index else np.empty(0, _FILE)
        self._entries = mapped(index, _ENTRY) if index else np.empty(0, _ENTRY)

    def lacks(self, keys: np.ndarray) -> np.ndarray:
        return np.concatenate([rows < 0 for rows in self._rows(keys)])

    def _rows(self, keys: np.ndarray) -> Iterator[np.ndarray]:
        """Find the keys a part at a time, since a search takes some 100 bytes for each."""
        for first in range(0, max(1, len(keys)), _KEYS_AT_ONCE):
            yield find(self._entries, keys[first : first + _KEYS_AT_ONCE])

    def unverified_files(self, keys: np.ndarray) -> list[Path]:
        """List the files of these entries that have changed, or failed a read, since they were found sound."""
        is_used = np.zeros(len(self._files), bool)
        for rows in self._rows(keys):
            is_used[self._entries["file"][rows[rows >= 0]]] = True
        return [path for path in map(self._path, np.flatnonzero(is_used).tolist()) if not _is_verified(path)]

    def forget(self, files: set[Path]) -> None:
        """Leave damaged files out of the next index, so that their entries are computed again."""
        self._damaged |= files

    def await_entries(self, keys: np.ndarray) -> Path | None:
        """Index what all ranks have written. NFS may take a minute to list it."""
        deadline, index = time.monotonic() + _LISTING_SECONDS, self.write_index()
        while self.lacks(keys).any():
            if time.monotonic() > deadline:
                raise ShardtrainError(f"{self.folder}: the encodings that other ranks wrote did not appear")
            time.sleep(1)
            index = self.write_index()
        return index

    def _path(self, row: int) -> Path:
        return self.folder / f"{as_digest(self._files['key'][row])}.safetensors"

    def _list_files(self) -> Iterator[tuple[bytes, bytes]]:
        for path in self.folder.glob("*.safetensors"):
            note_progress()
            with suppress(OSError):
                if _DIGEST.fullmatch(path.stem) and path not in self._damaged:
                    yield bytes.fromhex(path.stem), bytes.fromhex(digest(version(path.stat())))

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
        for path in (*self.folder.glob(".incomplete-*"), *self.folder.glob(".tmp*")):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
