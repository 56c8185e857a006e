"""Folders of images, with captions in text files and conditioning images matched by name."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from shardtrain.config.schema import TrainConfig
from shardtrain.data.samples import IMAGE_SUFFIXES, Listing, Needs, PictureFile, Sample
from shardtrain.data.sources.metadata import read_text
from shardtrain.runtime.errors import ShardtrainError

_CONDITIONING_FOLDERS = ("conditioning_images", "conditioning_image", "conditioning")
# The layout of the original ControlNet data set.
_SOURCE, _TARGET = "source", "target"
_IMAGE_FOLDERS = ("images", "image")
_CAPTION_SUFFIXES = (".txt", ".caption")


def files_in(root: Path, excluded: Iterable[Path] = ()) -> list[str]:
    """Relative paths in the same order on any system, without hidden files and what tools leave behind."""
    visited = {path.resolve() for path in excluded} - {root.resolve()}
    names = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__MACOSX")
        relative = Path(folder).relative_to(root).as_posix()
        names += [name if relative == "." else f"{relative}/{name}" for name in files if not name.startswith(".")]
    return sorted(names, key=lambda name: unicodedata.normalize("NFC", name))


def images_among(names: list[str]) -> list[str]:
    return [name for name in names if _split(name)[1] in IMAGE_SUFFIXES]


def list_folder(root: Path, config: TrainConfig, needs: Needs) -> Listing:
    subfolders = {path.name.casefold(): path for path in root.iterdir() if path.is_dir()}
    names = (*_CONDITIONING_FOLDERS, *((_SOURCE,) if _TARGET in subfolders else ()))
    conditioning = next((subfolders[name] for name in names if name in subfolders), None)
    if config.conditioning_data_dir:
        conditioning = Path(config.conditioning_data_dir)
    if conditioning:
        root = next((subfolders[name] for name in (*_IMAGE_FOLDERS, _TARGET) if name in subfolders), root)
    elif needs.conditioning:
        raise ShardtrainError(
            f"{root}: no conditioning images. Add a metadata.jsonl with a conditioning_image column, or folders "
            "images/ and conditioning_images/, or pass --conditioning_data_dir."
        )
    # The run's own pictures, and class images, may lie inside the data folder.
    files = files_in(root, [Path(path) for path in (conditioning, config.output_dir, config.class_data_dir) if path])
    caption_files = {_split(name)[0]: name for name in files if _split(name)[1] in _CAPTION_SUFFIXES}
    listing, roots = Listing(), (root,)
    for name in images_among(files):
        captions: tuple[str, ...] = ()
        # Both a.txt and a.png.txt are in use.
        caption_file = caption_files.get(_split(name)[0]) or caption_files.get(_split(f"{name}.txt")[0])
        if needs.captions is None and caption_file:
            try:
                captions = (" ".join("".join(read_text(root / caption_file, config)).split()),)
            except ShardtrainError as error:
                listing.problems.append(str(error))
                continue
        listing.samples.append(Sample(str(root), 0, PictureFile(roots, name), None, captions))
    return with_conditioning(listing, conditioning) if conditioning and needs.conditioning else listing


def with_conditioning(listing: Listing, folder: Path) -> Listing:
    """Give each sample the image of `folder` that has its name, whatever the extension."""
    if not folder.is_dir():
        raise ShardtrainError(f"--conditioning_data_dir: {folder} is not a folder")
    by_stem: dict[str, list[str]] = {}
    for name in images_among(files_in(folder)):
        by_stem.setdefault(_split(name)[0], []).append(name)
    paired, roots = Listing(problems=listing.problems), (folder,)
    for sample in listing.samples:
        name = sample.image.name.replace("\\", "/") if sample.image else ""
        stem = _split(name)[0]
        found = by_stem.get(stem) or by_stem.get(stem.partition("/")[2]) or []
        if len(found) > 1:
            found = [other for other in found if PurePosixPath(other).name == PurePosixPath(name).name] or found
        if len(found) == 1:
            paired.samples.append(sample._replace(conditioning=PictureFile(roots, found[0])))
        else:
            fault = f"several conditioning images ({', '.join(found)})" if found else "no conditioning image"
            paired.problems.append(f'{sample.place}: image "{name}" has {fault} in {folder}')
    return paired


def _split(name: str) -> tuple[str, str]:
    stem, dot, suffix = unicodedata.normalize("NFC", name).rpartition(".")
    return (stem, dot + suffix.lower()) if dot else (suffix, "")
