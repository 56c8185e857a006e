"""Tables of fixed-size records, mapped from files so that the ranks of a node share one copy."""

from pathlib import Path

import numpy as np

from shardtrain.utils.files import atomic_write

# A table that can be searched begins each record with this, which holds a digest.
KEY = ("key", "S16")


def mapped(path: Path, dtype: np.typing.DTypeLike) -> np.ndarray:
    """Map a file of records, without a last one that a kill has cut short."""
    count = path.stat().st_size // np.dtype(dtype).itemsize
    return np.asarray(np.memmap(path, dtype, "r", shape=(count,))) if count else np.empty(0, dtype)


def write_records(path: Path, records: np.ndarray) -> None:
    with atomic_write(path) as scratch:
        records.tofile(scratch)


def by_key(records: np.ndarray) -> np.ndarray:
    """Sort records for `find`, and keep the first of each key."""
    return records[np.unique(records["key"], return_index=True)[1]]


def as_keys(digests: list[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(digests)), KEY[1])


def as_digest(key: bytes) -> str:
    """Return a key in hexadecimal, with the zeros that NumPy drops from its end."""
    return key.ljust(16, b"\0").hex()


def find(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the row of each key, or -1."""
    if not len(table):
        return np.full(len(keys), -1)
    # Whole records are compared, since NumPy would copy a column to search it.
    whole = table.view(f"S{table.itemsize}")
    rows = np.searchsorted(whole, keys.astype(whole.dtype)).clip(max=len(table) - 1)
    return np.where(table["key"][rows] == keys, rows, -1)
