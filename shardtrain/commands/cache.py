"""`shardtrain cache` lists the stored encodings and the data's indexes, and prunes them."""

from collections.abc import Iterator
from pathlib import Path

from shardtrain.data.cache import ENCODINGS, INDEXES, cached_in
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import cache_folder, remove
from shardtrain.utils.log import format_bytes

_DAY_SECONDS = 86400


def list_and_prune(precompute_dir: Path | None, older_than_days: float | None, max_bytes: int | None) -> Iterator[str]:
    """Remove what has been idle for too long, and then the longest idle until the rest is small enough."""
    if precompute_dir and not precompute_dir.is_dir():
        raise ShardtrainError(f"--precompute_dir: {precompute_dir} is not a folder")
    roots = [precompute_dir] if precompute_dir else [cache_folder(ENCODINGS), cache_folder(INDEXES)]
    found = sorted((each for root in roots for each in cached_in(root)), key=lambda each: -each.idle_seconds)
    total = sum(each.size for each in found)
    for each in found:
        is_old = older_than_days is not None and each.idle_seconds > older_than_days * _DAY_SECONDS
        verdict = ""
        if is_old or (max_bytes is not None and total > max_bytes):
            verdict = " (kept, since a job may be using it)" if each.may_be_in_use else " (removed)"
        if verdict and not each.may_be_in_use:
            try:
                remove(each.folder)
            except OSError as error:
                raise ShardtrainError(f"cannot remove {each.folder}: {error.strerror}") from error
            total -= each.size
        label = "".join(letter if letter.isprintable() else " " for letter in each.label)
        days = each.idle_seconds / _DAY_SECONDS
        yield f"{format_bytes(each.size):>12}  idle {days:5.1f} days  {each.folder.name[:8]}  {label}{verdict}"
    yield f"{format_bytes(total):>12}  in {' and '.join(map(str, roots))}"
