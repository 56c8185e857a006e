"""Under --folder_repeats, each image in a folder `N_name/` counts N times in an epoch, as in kohya's scripts."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import PurePosixPath

from shardtrain.data.items import Item
from shardtrain.data.samples import Listing, Picture, PictureFile
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log

# A larger number is a year or a date.
MAX_REPEATS = 1000
_COUNTED_FOLDER = re.compile(r"(?:^|/)(([0-9]{1,20})_[^/]*/)")


def counts_in(pictures: Iterable[Picture | None]) -> dict[str, int]:
    """Return the number of each `N_name/` folder that these pictures are in."""
    return {found[1]: int(found[2]) for picture in pictures if (found := _counted_folder(picture))}


def note_unused_counts(listing: Listing, source: str) -> None:
    counts = counts_in(sample.image for sample in listing.samples)
    if folders := [folder for folder, count in counts.items() if count != 1 and count <= MAX_REPEATS]:
        log.warning(
            f"{source}: every image counts once in an epoch. If the numbers in {first_few(folders, 3)} are repeats, "
            "as in kohya's scripts, pass --folder_repeats."
        )


def check_counts(listing: Listing, source: str) -> None:
    """Refuse --folder_repeats where it cannot apply, and leave out the folders that count no times."""
    if not (counts := counts_in(sample.image for sample in listing.samples)):
        raise ShardtrainError(
            f"--folder_repeats: no image is in a folder like 10_name/ within {source}. "
            "Pass the folder that holds such folders, or drop the flag."
        )
    for folder, count in counts.items():
        if count > MAX_REPEATS:
            raise ShardtrainError(
                f"--folder_repeats: {folder} in {source} would count {count:,} times, and the limit is "
                f"{MAX_REPEATS:,}. If that number is no count, rename the folder to 1_{folder}"
            )
    shown = first_few([f"{folder} x{count}" for folder, count in counts.items()])
    others = sum(_counted_folder(sample.image) is None for sample in listing.samples)
    log.info(f"Repeats: {shown}" + (f"; {others:,} in no such folder x1" if others else ""))
    listing.samples = [sample for sample in listing.samples if _repeats(sample.image)]


def with_copies(items: list[Item]) -> list[Item]:
    """Copies are the same object and adjacent, so that they cost little and `without_copies` can tell them."""
    return [item for item in items for _ in range(_repeats(item.image.picture))]


def without_copies(items: Iterable[Item]) -> Iterator[Item]:
    return (next(copies) for _, copies in groupby(items, id))


def _repeats(picture: Picture | None) -> int:
    return int(found[2]) if (found := _counted_folder(picture)) else 1


def _counted_folder(picture: Picture | None) -> re.Match[str] | None:
    """Find the outermost such folder. Those that the data set itself lies in do not count."""
    name = picture.name.replace("\\", "/") if picture else ""
    found = _COUNTED_FOLDER.search(name)
    if found and isinstance(picture, PictureFile) and name.startswith("/"):
        path, root = PurePosixPath(name), picture.roots[0].absolute()
        return _COUNTED_FOLDER.search(str(path.relative_to(root))) if path.is_relative_to(root) else None
    return found
