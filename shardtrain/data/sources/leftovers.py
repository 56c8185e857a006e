"""The files that other tools leave among a user's pictures."""

import re

from shardtrain.data.samples import NameTest, PassedOver, is_image_name
from shardtrain.utils.log import log

HIDDEN = "hidden and system files"
_UNREAD = "videos, and pictures in formats that are not read"

# Nobody gives these names to pictures of their own. The first rule that fits a path gives the reason.
_RULES = {
    "OneTrainer's masks and conditioning images": r"-(mask|cond)label\.png$",
    "ai-toolkit's control images": r"/_controls/[^/]+\.[a-z_]+\.\w+$",
    "thumbnails, backups and deleted files": (
        r"/(\.thumbnails|\.thumbs|\.@__thumb|@eadir|\.ipynb_checkpoints|[#@]recycle|#snapshot|@recently-snapshot)/"
    ),
    "caches, indexes and statistics of other tools": (
        r"\.npz$|/metadata_cache\.json$"  # kohya
        r"|/aspect_ratio_bucket_[^/]*\.json$"  # SimpleTuner
        r"|/_(latent|t_e|clip_vision)_cache/"  # ai-toolkit
        r"|/cache/.*\.(arrow|bin|db|json|pt)$"  # diffusion-pipe
        r"|/[0-9]+(_stats\.json|\.parquet)$"  # img2dataset
        r"|/dataset_infos?\.json$|/cache-[^/]*\.arrow$"  # datasets
    ),
    "archives and shards that are not read from there": r"\.(tar|tgz|tar\.(gz|xz|bz2|zst)|zip|7z|rar|tfrecord)$",
    _UNREAD: (
        r"\.(mp4|mov|mkv|webm|avi|psd|xcf|kra|svg|exr|hdr|tga|dds|jp2|jpe|p[bgnp]m|dng|cr[23]|nef|arw|raf|orf|rw2)$"
    ),
}
_ANY_RULE = re.compile("|".join(_RULES.values()))
# These may be a tool's, but people also photograph masks.
_DERIVED = r"(masks?|thumbs?|thumbnails?)"
_DERIVED_FOLDER = re.compile(rf"(.*/|)_?{_DERIVED}/(.+)", re.IGNORECASE)
_DERIVED_FILE = re.compile(rf"(.+)[._-]{_DERIVED}", re.IGNORECASE)
_IMAGE_FOLDERS = ("", "images/", "image/", "img/")


def leftover_kind(name: str, is_wanted: NameTest) -> str | None:
    """Return what a file is, if its relative path alone shows that it is no sample."""
    path = f"/{name.lower()}"
    if not _ANY_RULE.search(path):
        return None
    kind = next(kind for kind, rule in _RULES.items() if re.search(rule, path))
    return None if kind == _UNREAD and is_wanted(name) else kind


def without_leftovers(names: list[str], passed_over: PassedOver, is_wanted: NameTest) -> list[str]:
    """Return those of a folder's files that may be data."""
    kept = []
    for name in names:
        if kind := leftover_kind(name, is_wanted):
            passed_over.add(kind, name)
        else:
            kept.append(name)
    derived = _in_derived_folders(kept)
    for name in sorted(derived):
        passed_over.add("masks or thumbnails, named like the images beside their folder", name)
    return [name for name in kept if name not in derived]


def warn_of_doubtful(images: list[str], origin: str) -> None:
    """Point out the pictures that are trained on, though they may be another tool's."""
    stems = set(map(_stem, images))
    basenames = {stem.rpartition("/")[2] for stem in stems if not _DERIVED_FOLDER.fullmatch(stem)}
    # kohya's GUI keeps class images in reg/ and its own samples in model/, beside img/.
    is_kohya_project = any(name.startswith("img/") for name in images)

    def is_doubtful(name: str) -> bool:
        stem = _stem(name)
        file = _DERIVED_FILE.fullmatch(stem)
        if _DERIVED_FOLDER.fullmatch(stem):
            return (file[1] if file else stem).rpartition("/")[2] in basenames
        return bool(file and file[1] in stems) or (is_kohya_project and name.startswith(("reg/", "model/")))

    if doubtful := list(filter(is_doubtful, images)):
        log.warning(
            f'{origin}: "{doubtful[0]}" may be a mask, a thumbnail or another by-product, and is trained on as a '
            f"picture ({len(doubtful):,} like it in all). If that is wrong, move them out of the folder."
        )


def _in_derived_folders(names: list[str]) -> set[str]:
    """Find the pictures in folders like masks/ that have no captions, and only pictures named like the images."""
    folders: dict[tuple[str, str], list[re.Match[str]]] = {}
    for found in filter(None, map(_DERIVED_FOLDER.fullmatch, names)):
        folders.setdefault((found[1], found[2]), []).append(found)
    stems = {_stem(name) for name in names if is_image_name(name)} if folders else set()
    derived = set()
    for (parent, _), files in folders.items():
        pictures = [file for file in files if is_image_name(file[0])]
        if not any(file[0].lower().endswith((".txt", ".caption")) for file in files) and all(
            any(f"{parent}{folder}{_stem(picture[3])}" in stems for folder in _IMAGE_FOLDERS) for picture in pictures
        ):
            derived |= {picture[0] for picture in pictures}
    return derived


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
