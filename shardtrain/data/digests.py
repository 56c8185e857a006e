"""A digest is a hash in 32 hexadecimal digits. Contents are compared by theirs, and cached files named by them."""

import os
from contextlib import suppress
from pathlib import Path

import xxhash

from shardtrain.utils.files import atomic_write, cache_folder
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.stamps import version

_CHUNK_BYTES = 4 << 20


def digest(data: str | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data.encode(errors="surrogatepass") if isinstance(data, str) else data)


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        size = min(os.fstat(file.fileno()).st_size + 1, _CHUNK_BYTES)
        while chunk := file.read(size):
            state.update(chunk)
            note_progress()
    return state.hexdigest()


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
