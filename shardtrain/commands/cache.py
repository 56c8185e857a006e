"""The `cache` command, which lists and prunes the disk cache."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

from shardtrain.cache.entries import Entry, entries_in, entry_at
from shardtrain.cache.kinds import ENCODINGS, KINDS, TABLE_PREFIX, TABLES, Kind
from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.files import remove
from shardtrain.utils.log import format_bytes
from shardtrain.utils.terminal import printable

_DAY_SECONDS = 86400


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precompute_dir", type=Path, help="Take the encodings there, and not the user's cache.")
    parser.add_argument("--cache_dir", type=Path, help="Take the copies of Parquet files there, likewise.")
    parser.add_argument("--older_than", type=float, metavar="DAYS", help="Remove what no run has used for so long.")
    parser.add_argument("--max_size", help="Remove the longest idle, until the rest takes at most this, such as 500GB.")


def run(arguments: argparse.Namespace) -> None:
    from shardtrain.export.writer import parse_size

    if not (arguments.older_than or 0) >= 0 or (arguments.max_size or "").strip().isdecimal():
        raise ShardtrainError("--older_than must be at least 0, and --max_size needs a unit")
    max_idle = math.inf if arguments.older_than is None else arguments.older_than * _DAY_SECONDS
    max_bytes = parse_size(arguments.max_size) if arguments.max_size else math.inf
    roots = {}
    for kind, flag in ((ENCODINGS, "precompute_dir"), (TABLES, "cache_dir")):
        if root := getattr(arguments, flag):
            if not root.is_dir():
                raise ShardtrainError(f"--{flag}: {root} is not a folder")
            roots[kind] = root
    places = list(roots.values()) or [ENCODINGS.root.parent, TABLES.root]
    total = 0
    for entries, verdict in _prune(roots or {kind: kind.root for kind in KINDS}, max_idle, max_bytes):
        total += 0 if verdict == "removed" else sum(entry.size for entry in entries)
        print(printable(_line(entries, verdict)), flush=True)
    print(printable(f"{format_bytes(total):>12}  in {' and '.join(map(str, places))}"))


def _prune(roots: dict[Kind, Path], max_idle: float, max_bytes: float) -> Iterator[tuple[list[Entry], str]]:
    """Remove entries, the longest idle first. Yield each folder, and then each kind's results, with a verdict."""
    entries = [entry for kind, root in roots.items() for entry in entries_in(root, kind)]
    total = sum(entry.size for entry in entries)
    results: dict[tuple[Kind, str], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: -entry.idle_seconds):
        verdict = _remove(entry) if entry.idle_seconds > max_idle or total > max_bytes else ""
        total -= entry.size if verdict == "removed" else 0
        if entry.kind.files:
            yield [entry], verdict
        else:
            results.setdefault((entry.kind, verdict), []).append(entry)
    yield from ((alike, verdict) for (_, verdict), alike in results.items())


def _remove(entry: Entry) -> str:
    # A job may have started since the entry was listed.
    if needed := (entry_at(entry.path, entry.kind) or entry._replace(needed="it has just changed")).needed:
        return f"kept, since {needed}"
    with explain_os_errors(f"cannot remove {entry.path}"):
        remove(entry.path)
    return "removed"


def _line(entries: list[Entry], verdict: str) -> str:
    newest, size = entries[-1], format_bytes(sum(entry.size for entry in entries))
    name = newest.path.name.removeprefix(TABLE_PREFIX)[:8] if newest.kind.files else f"{len(entries):,} x"
    line = f"{size:>12}  idle {newest.idle_seconds / _DAY_SECONDS:5.1f} days  {name:>8}  {newest.label}"
    return f"{line} ({verdict})" if verdict else line
