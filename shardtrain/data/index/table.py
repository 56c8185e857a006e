"""The last step of indexing, which joins the checked parts into the files that a run maps."""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load

from shardtrain.data.digests import digest
from shardtrain.data.index.checking import content_digest
from shardtrain.data.index.items import Item
from shardtrain.data.index.listing import DamagedIndex
from shardtrain.data.index.records import mapped
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.utils.files import atomic_write, remove, write_json
from shardtrain.utils.heartbeat import note_progress

Value = TypeVar("Value")
ABOUT = "about.json"
_PLACE = np.dtype([("start", "<i8"), ("length", "<u4"), ("checksum", "<u4")])


class Lines(Sequence[Value]):
    """A mapped file of JSON values, each of which is compared with its checksum as it is read."""

    def __init__(self, path: Path, parse: Callable[[Any], Value]) -> None:
        self._path, self._parse = path, parse
        self._text, self._places = mapped(path, np.uint8), mapped(path.with_suffix(".places"), _PLACE)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        start, length, checksum = self._places[row].tolist()
        if zlib.crc32(line := self._text[start : start + length].tobytes()) != checksum or not length:
            raise DamagedIndex(self._path.parents[1], self._path)
        return self._parse(json.loads(line))


class Items(Sequence[Item]):
    """A bucket's items. One is here as many times as it counts in an epoch, unless its row is left out."""

    def __init__(
        self, lines: Sequence[Item], rows: np.ndarray, distinct: np.ndarray, left_out: Iterable[int] = ()
    ) -> None:
        self._lines, self._rows, self._distinct, self._left_out = lines, rows, distinct, sorted(left_out)
        gone = [place for row in self._left_out for place in range(*np.searchsorted(rows, [row, row + 1]))]
        # For each place that is gone, how many of those that remain come before it.
        self._gaps = np.array(gone, np.int64) - np.arange(len(gone))

    def __len__(self) -> int:
        return len(self._rows) - len(self._gaps)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self._lines[self.row(index)]

    def row(self, index: int) -> int:
        """Return an item's number among all of its source's."""
        return int(self._rows[index + np.searchsorted(self._gaps, index, "right")])

    def distinct(self) -> "Items":
        """Leave out the copies that --folder_repeats makes."""
        return Items(self._lines, self._distinct, self._distinct, self._left_out)

    def without(self, rows: Iterable[int]) -> "Items":
        return Items(self._lines, self._rows, self._distinct, {*self._left_out, *rows})


def buckets_of(table: Path, about: dict[str, Any], lines: Sequence[Item]) -> dict[Bucket, Items]:
    rows, distinct = (mapped(table / name, np.int64) for name in ("rows", "distinct"))
    buckets, first, first_distinct = {}, 0, 0
    for bucket, count, count_distinct, _ in about["buckets"]:
        own = rows[first : first + count], distinct[first_distinct : first_distinct + count_distinct]
        buckets[Bucket.from_json(bucket)] = Items(lines, *own)
        first, first_distinct = first + count, first_distinct + count_distinct
    if (first, first_distinct, first_distinct) != (len(rows), len(distinct), len(lines)):
        raise DamagedIndex(table.parent, table)
    return buckets


def join_parts(folder: Path, parts: list[tuple[Path, str]]) -> Path:
    """Return the table of these parts, which is written unless it is there. Only one part is in memory at a time."""
    table = folder / f"{digest(repr([content for _, content in parts]))}.table"
    if (table / ABOUT).exists():
        return table
    remove(table)
    try:
        with atomic_write(table) as scratch:
            scratch.mkdir()
            write_json(scratch / ABOUT, _write_lines(scratch, _read_parts(parts)))
            _write_rows(scratch, _read_parts(parts))
    except OSError:
        if not table.exists():  # Another job may have written the very same table first.
            raise
    return table


_Part = tuple[dict[str, np.ndarray], dict[str, Any]]


def _read_parts(parts: list[tuple[Path, str]]) -> Iterator[_Part]:
    for path, content in parts:
        note_progress()
        try:
            arrays = load(path.read_bytes())
        except (OSError, SafetensorError) as error:
            raise DamagedIndex(path.parent, path) from error
        if content_digest(arrays) != content:
            raise DamagedIndex(path.parent, path)
        yield arrays, json.loads(arrays["about"].tobytes())


def _by_bucket(arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Iterator[tuple[Bucket, np.ndarray]]:
    for number, bucket in enumerate(about["buckets"]):
        yield Bucket.from_json(bucket), np.flatnonzero(arrays["bucket"] == number)


def _write_lines(table: Path, parts: Iterable[_Part]) -> dict[str, Any]:
    """Write the items and the problems, and return the counts of each bucket with the fingerprint of them all."""
    counts, hashes, masked = dict[Bucket, np.ndarray](), dict[Bucket, Any](), 0
    with ExitStack() as stack:
        names = ("items.jsonl", "items.places", "problems.jsonl", "problems.places")
        files = [stack.enter_context((table / name).open("wb")) for name in names]
        for arrays, about in parts:
            _append(arrays["lines"].tobytes().splitlines(keepends=True), *files[:2])
            _append([f"{json.dumps(problem)}\n".encode() for problem in about["problems"]], *files[2:])
            masked += about["masked"]
            for bucket, own in _by_bucket(arrays, about):
                repeats = arrays["repeats"][own]
                enlarged = arrays["is_enlarged"][own]
                counts[bucket] = counts.get(bucket, 0) + np.array([repeats.sum(), len(own), enlarged.sum()])
                hashes.setdefault(bucket, xxhash.xxh3_128()).update(arrays["identity"][own].repeat(repeats).tobytes())
    return {
        "buckets": [[bucket, *counts[bucket].tolist()] for bucket in sorted(counts)],
        "fingerprint": digest(" ".join(hashes[bucket].hexdigest() for bucket in sorted(hashes))),
        "masked": masked,
    }


def _append(lines: list[bytes], text: Any, places: Any) -> None:
    records = np.empty(len(lines), _PLACE)
    records["length"], records["checksum"] = list(map(len, lines)), list(map(zlib.crc32, lines))
    records["start"] = text.tell() + records["length"].cumsum(dtype=np.int64) - records["length"]
    text.writelines(lines)
    places.write(records.tobytes())


def _write_rows(table: Path, parts: Iterable[_Part]) -> None:
    """Write each bucket's rows after those of the one before: once with their repeats, and once without."""
    ends, totals, first = Counter[tuple[int, Bucket]](), [0, 0], 0
    for bucket, *counts in json.loads((table / ABOUT).read_bytes())["buckets"]:
        for kind in (0, 1):
            ends[kind, Bucket.from_json(bucket)], totals[kind] = totals[kind], totals[kind] + counts[kind]
    with (table / "rows").open("wb") as repeated, (table / "distinct").open("wb") as distinct:
        for arrays, about in parts:
            for bucket, own in _by_bucket(arrays, about):
                for kind, file in enumerate((repeated, distinct)):
                    rows = (first + own).repeat(1 if kind else arrays["repeats"][own])
                    file.seek(8 * ends[kind, bucket])
                    file.write(rows.astype("<i8").tobytes())
                    ends[kind, bucket] += len(rows)
            first += len(arrays["bucket"])
