"""The --folder_repeats of kohya's scripts: each image in a folder `N_name/` counts N times in an epoch."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from shardtrain.data.samples import Picture, PictureFile
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log

# A larger number is a year or a date.
MAX_REPEATS = 1000
_COUNTED_FOLDER = re.compile(r"(?:^|/)(([0-9]{1,20})_[^/]*/)")


def counts_in(pictures: Iterable[Picture | None]) -> Counter[str]:
    """Count the pictures in each `N_name/` folder. Those in none are under the empty name."""
    return Counter(found[1] if (found := _counted_folder(picture)) else "" for picture in pictures)


def repeats_in(folders: Iterable[str]) -> dict[str, int]:
    return {folder: int(folder.partition("_")[0]) for folder in folders if folder}


def check_counts(pictures: Mapping[str, int], source: str, *, is_asked: bool) -> None:
    """Refuse --folder_repeats where it cannot apply, and point out where it could."""
    counts = repeats_in(pictures)
    if not is_asked:
        if folders := [folder for folder, count in counts.items() if count != 1 and count <= MAX_REPEATS]:
            log.warning(
                f"{source}: every image counts once in an epoch. If the numbers in {first_few(folders, 3)} are "
                "repeats, as in kohya's scripts, pass --folder_repeats."
            )
        return
    if not counts:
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
    shown, others = first_few([f"{folder} x{count}" for folder, count in counts.items()]), pictures.get("")
    log.info(f"Repeats: {shown}" + (f"; {others:,} in no such folder x1" if others else ""))


def repeats_of(picture: Picture | None) -> int:
    return int(found[2]) if (found := _counted_folder(picture)) else 1


def _counted_folder(picture: Picture | None) -> re.Match[str] | None:
    """Find the outermost such folder. Those that the data set itself lies in do not count."""
    name = picture.name.replace("\\", "/") if picture else ""
    found = _COUNTED_FOLDER.search(name)
    if found and isinstance(picture, PictureFile) and name.startswith("/"):
        path, root = PurePosixPath(name), picture.roots[0].absolute()
        return _COUNTED_FOLDER.search(str(path.relative_to(root))) if path.is_relative_to(root) else None
    return found
