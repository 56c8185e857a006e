"""Folders of images, with captions in text files and other pictures matched by name."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import (
    CAPTION,
    CONDITIONING,
    IMAGE,
    REFERENCE,
    Fields,
    PictureField,
    extra_pictures,
    picture_fields,
    texts_to_read,
    video_among,
)
from shardtrain.data.media.video import has_video_stream
from shardtrain.data.samples import (
    CaptionFiles,
    Entry,
    NameTest,
    PassedOver,
    PictureFile,
    Sample,
    is_image_name,
    name_test,
)
from shardtrain.data.sources.leftovers import HIDDEN, warn_of_doubtful, without_leftovers
from shardtrain.data.sources.metadata import ARRAY_NAME, METADATA_NAMES
from shardtrain.data.sources.pairing import Names, paired, stem_of
from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import log

# The layout of the original ControlNet data set.
_SOURCE, _TARGET = "source", "target"
_IMAGE_FOLDERS = ("images", "image")
# Folders that a run without such a field takes for images to learn.
_OF_OTHER_RUNS = {
    "reference_images": "For references, see --reference_data_dir",
    "inpaint_masks": "For holes, see --inpaint",
    "conditioning_videos": "Only VACE takes control videos",
}
_CAPTION_SUFFIXES = (".txt", ".caption")
# What systems leave beside files, and the contact sheet of a `check-data` that ran in the folder.
_LITTER = {"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information", "data-samples.png"}
# What marks the folder of a run, and where that keeps its pictures.
_RUN_FILES = {"run.yaml", "metrics.jsonl"}
_RUN_PICTURES = {"validation", "logs", "samples.png"}
_TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx")
# Backups, and downloads that have not finished.
_COPY_SUFFIXES = (".bak", ".crdownload", ".old", ".orig", ".part", ".tmp", "~")


def data_files(
    root: Path, excluded: Iterable[str | Path | None], passed_over: PassedOver, is_wanted: NameTest = is_image_name
) -> list[str]:
    """List a folder's files, without what other tools have left among them."""
    return without_leftovers(_files_in(root, excluded, passed_over), passed_over, is_wanted)


def _files_in(root: Path, excluded: Iterable[str | Path | None], passed_over: PassedOver) -> list[str]:
    """List relative paths in the same order on any system, without hidden files and the pictures of runs."""

    def refuse(error: OSError) -> None:
        raise ShardtrainError(f"{error.filename}: {error.strerror}") from error

    paths = [Path(path) for path in excluded if path]
    visited = {path.resolve() for path in paths} - {root.resolve()}
    excluded_files = {path.name for path in paths if path.parent == root}
    names = []
    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        note_progress()
        relative = Path(folder).relative_to(root).as_posix()
        prefix = "" if relative == "." else f"{relative}/"
        for name in sorted((*subfolders, *filter(is_image_name, files))):
            if not _is_data(name):
                passed_over.add(HIDDEN, prefix + name)
        if _RUN_FILES.issubset(files):
            for name in sorted(_RUN_PICTURES.intersection((*subfolders, *files))):
                passed_over.add("what an earlier run wrote", prefix + name)
            for entries in (subfolders, files):
                entries[:] = set(entries) - _RUN_FILES - _RUN_PICTURES
        subfolders[:] = sorted(filter(_is_data, subfolders))
        names += [prefix + name for name in filter(_is_data, files) if prefix + name not in excluded_files]
    return sorted(names, key=lambda name: unicodedata.normalize("NFC", name))


def images_among(names: Iterable[str]) -> list[str]:
    return list(filter(is_image_name, names))


def note_neighbours(folder: Path, chosen: Path, excluded: Iterable[str | Path | None], passed_over: PassedOver) -> None:
    """Count the folders and images that are not read because `chosen`, which is in `folder`, is taken for the data."""
    known = {Path(path).resolve() for path in (chosen, *excluded) if path}
    for path in entries_of(folder):
        if _is_data(path.name) and (is_image_name(path.name) or (path.is_dir() and path.resolve() not in known)):
            passed_over.add(f"what is beside {chosen.name}/, which is taken for the data", path.name)


def entries_of(folder: Path) -> list[Path]:
    with explain_os_errors(folder):
        return sorted(folder.iterdir())


def folder_files(
    source: Path, config: TrainConfig, fields: Fields, passed_over: PassedOver
) -> tuple[Path, dict[str, Path], list[str]]:
    """Return the folder of the images, that of each other picture field, and the files in the first."""
    root, folders = _layout(source, fields)
    # The run's own pictures, and class images, may lie inside the data folder.
    excluded = (*folders.values(), config.output_dir, config.class_data_dir)
    files = data_files(root, excluded, passed_over, name_test(fields))
    if root != source:
        note_neighbours(source, root, excluded, passed_over)
    return root, folders, files


def list_folder(source: Path, config: TrainConfig, fields: Fields, passed_over: PassedOver) -> Iterator[Entry]:
    """List a folder of images with no metadata file."""
    root, folders, files = folder_files(source, config, fields, passed_over)
    for name in folders.keys() - {field.name for field in fields}:
        if list(folders.values()).count(folders[name]) == 1:
            passed_over.add("conditioning images, which this run does not use", folders[name].name)
    is_named_so, clips = name_test(fields), video_among(fields)
    images = [name for name in files if is_named_so(name) or (clips and clips.by_content and _holds_clip(root, name))]
    for folder, advice in _OF_OTHER_RUNS.items():
        if unpaired := next((name for name in images if name.lower().startswith(f"{folder}/")), None):
            log.warning(f'{root}: "{unpaired}" is trained on as an image. {advice}.')
    warn_of_doubtful(images, str(root))
    caption_files = Names(name for name in files if name.lower().endswith(_CAPTION_SUFFIXES))

    read = any(field.name == CAPTION for field in texts_to_read(fields))

    def captions_of(image: str) -> CaptionFiles | tuple[()]:
        # Both a.png.txt and a.txt are in use.
        found = read and (caption_files.with_stem(image) or caption_files.with_stem(stem_of(image)))
        return CaptionFiles(found) if found else ()

    _warn_of_unread_tables(root, files, lacks_captions=read and not any(map(captions_of, images)))
    for field in (*picture_fields(fields), *texts_to_read(fields)):
        if field.column.is_named:
            log.warning(f"--{field.column.flag} has no effect, since {source} has no metadata file")

    origin, roots = str(root), (root,)
    entries: Iterator[Entry] = (
        Sample(origin, 0, {IMAGE: PictureFile(roots, name), CAPTION: captions_of(name)}) for name in images
    )
    for field in extra_pictures(fields):
        if field.name in folders:
            entries = with_pictures_from(folders[field.name], field, entries)
    return entries


def _holds_clip(root: Path, name: str) -> bool:
    if name.lower().endswith((*_CAPTION_SUFFIXES, *_TABLE_SUFFIXES, *_COPY_SUFFIXES)) or not (root / name).is_file():
        return False
    note_progress()
    with suppress(OSError), (root / name).open("rb") as file:
        return has_video_stream(file)
    return False


def _warn_of_unread_tables(root: Path, files: list[str], *, lacks_captions: bool) -> None:
    if parquet := next((name for name in files if name.lower().endswith(".parquet")), None):
        log.warning(f"{root / parquet} is not read, but the images are. If it is the data, pass it as --dataset_name.")
    if ARRAY_NAME in files:
        say = log.warning if lacks_captions else log.info
        say(f"{root / ARRAY_NAME} is not read. Only an array of rows with a file_name or image column is.")
    if ARRAY_NAME in files or not lacks_captions:
        return
    if nested := next((n for n in files if n.rpartition("/")[2].lower() in (*METADATA_NAMES, ARRAY_NAME)), None):
        log.warning(f"{root / nested} is not read from a subfolder. Pass that folder, or join such files in {root}.")
    elif table := next((name for name in files if "/" not in name and name.lower().endswith(_TABLE_SUFFIXES)), None):
        log.warning(f"{root / table} is not read. If it has the captions, save them as metadata.jsonl or metadata.csv.")


def _layout(root: Path, fields: Fields) -> tuple[Path, dict[str, Path]]:
    """Return the folder of the images, and that of each other picture field."""
    subfolders = {
        path.name.casefold(): path for path in entries_of(root) if not is_image_name(path.name) and path.is_dir()
    }
    folders = {}
    is_video = any(field.follows_clip for field in extra_pictures(fields))
    # A folder of conditioning images is never taken for images to learn, even by a run that has no such field.
    for name in (CONDITIONING, *(field.name for field in extra_pictures(fields))):
        original = (_SOURCE,) if name in (CONDITIONING, REFERENCE) and _TARGET in subfolders else ()
        plural = (f"{name}s",) if name != CONDITIONING else ()
        names = (f"{name}_images", f"{name}_image", *[f"{name}_videos"] * is_video, name, *plural, *original)
        if found := next(filter(subfolders.__contains__, names), None):
            folders[name] = subfolders[found]
    for field in extra_pictures(fields):
        if field.folder:
            folders[field.name] = Path(field.folder)
        elif field.name not in folders and not field.is_optional:
            flag = f", or pass --{field.folder_flag}" if field.folder_flag else ""
            raise ShardtrainError(
                f"{root}: no {field.label}s. Add a metadata.jsonl with a {field.column.header} column, or folders "
                f"images/ and {field.name}_images/{flag}."
            )
    if folders:
        names = (*["videos"] * is_video, *_IMAGE_FOLDERS, _TARGET)
        root = next((subfolders[name] for name in names if name in subfolders), root)
    return root, folders


def with_pictures_from(folder: Path, field: PictureField, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Give each sample the pictures in `folder` that are named like its image."""
    if not folder.is_dir():
        raise ShardtrainError(f"--{field.folder_flag}: {folder} is not a folder")
    return paired(entries, field, folder, [*filter(name_test((field,)), _files_in(folder, (), PassedOver()))])


def _is_data(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER
