"""Hashes in 32 hexadecimal digits, which compare contents and name cached files."""

import os
from pathlib import Path

import xxhash

from shardtrain.cache.kinds import WEIGHTS
from shardtrain.cache.results import Result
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
    key = digest(f"{path.resolve()}|{version(path.stat())}")
    return Result.of(WEIGHTS, key).load_or_compute(lambda: file_digest(path))
