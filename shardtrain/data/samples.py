"""Samples and pictures, as every kind of source yields them."""

import os
import stat
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shardtrain.data.fields import IMAGE, Fields, picture_fields, video_among
from shardtrain.utils.errors import ShardtrainError, did_you_mean
from shardtrain.utils.log import log
from shardtrain.utils.stamps import version

NOT_FOUND = "not found"
# A picture is read whole, so that the bytes that are hashed are those that are decoded.
MAX_PICTURE_BYTES = 4 << 30

_READABLE_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
# With formats that cannot be read, so that a folder's photographs are reported and not passed over.
_IMAGE_SUFFIXES = (*_READABLE_SUFFIXES, ".heic", ".heif", ".jxl")
_USUAL_VIDEO_SUFFIXES = (".m4v", ".mkv", ".mov", ".mp4", ".webm")
# A file of such a name that is no clip is reported. In a folder, a clip of any other name is found too.
_RARE_VIDEO_SUFFIXES = (".3gp", ".apng", ".avi", ".flv", ".h264", ".hevc", ".mxf", ".ogv", ".wmv")
_VIDEO_SUFFIXES = (*_USUAL_VIDEO_SUFFIXES, *_RARE_VIDEO_SUFFIXES, ".m2ts", ".m2v", ".mpeg", ".mpg")
# Past this, looking for a similar name costs more than the hint is worth.
_MAX_NAMES_TO_COMPARE = 2000


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_media_name(name: str) -> bool:
    return name.lower().endswith((*_IMAGE_SUFFIXES, *_VIDEO_SUFFIXES))


NameTest = Callable[[str], bool]


def name_test(fields: Fields) -> NameTest:
    """Return what tells, by its name, whether a file is one that a run with these fields learns from."""
    if not (video := video_among(fields)):
        return is_media_name if any(field.follows_clip for field in picture_fields(fields)) else is_image_name
    suffixes = (*_IMAGE_SUFFIXES, *(_VIDEO_SUFFIXES if video.by_content else _USUAL_VIDEO_SUFFIXES))
    return lambda name: name.lower().endswith(suffixes)


class BadPicture(Exception):
    """A picture that cannot be used. The message follows the picture's name."""


def check_size(size: int) -> None:
    if size > MAX_PICTURE_BYTES:
        raise BadPicture(f"is larger than the limit of {MAX_PICTURE_BYTES >> 30} GiB")


class Picture(Protocol):
    """An encoded image or video, wherever it is stored."""

    @property
    def name(self) -> str: ...

    @property
    def place(self) -> str:
        """The folder, shard or row in which the user finds that name."""

    def stamp(self) -> str:
        """Return a text that changes when the content does, without reading the content."""

    def read(self, most: int = -1) -> bytes:
        """Return the content, or at least as much of it as is asked for."""


@contextmanager
def short_of_memory(picture: Picture) -> Iterator[None]:
    """Say that memory ran out while a picture was decoded, which is no fault of the file."""
    try:
        yield
    except MemoryError as error:
        raise ShardtrainError(
            f'ran out of host memory while decoding "{picture.name}" in {picture.place}. '
            "Give the job more memory, or fewer --dataloader_num_workers, or make such pictures smaller."
        ) from error


class PictureFile(NamedTuple):
    """An image file. `name` is as the user wrote it, relative to the first of `roots` that has it."""

    roots: tuple[Path, ...]
    name: str

    @property
    def place(self) -> str:
        return str(next((root for root in self.roots if os.path.lexists(root / self.name)), self.roots[0]))

    def stamp(self) -> str:
        path, status = self._find()
        return f"{path if path.startswith('/') else Path(path).absolute()}|{version(status)}"

    def paths(self) -> list[str]:
        """Return where the file is, or else every place in which it may appear."""
        try:
            return [self._find()[0]]
        except BadPicture:
            return list(dict.fromkeys(self._candidates()))

    def read(self, most: int = -1) -> bytes:
        path, status = self._find()
        check_size(status.st_size)
        try:
            with open(path, "rb") as file:  # noqa: PTH123
                return file.read(most)
        except OSError as error:
            raise BadPicture(f"cannot be read ({error.strerror})") from error

    def _find(self) -> tuple[str, os.stat_result]:
        for path in self._candidates():
            try:
                if stat.S_ISREG((status := os.stat(path)).st_mode):  # noqa: PTH116
                    return path, status
            except (FileNotFoundError, NotADirectoryError, ValueError):
                continue
            except OSError as error:
                raise BadPicture(f"cannot be read ({error.strerror})") from error
        raise BadPicture(NOT_FOUND)

    def _candidates(self) -> Iterator[str]:
        # Plain strings, since pathlib would take most of the time of a restart.
        for root in self.roots:
            for spelling in self._spellings():
                yield spelling if spelling.startswith("/") else f"{root}/{spelling}"

    def _spellings(self) -> Iterator[str]:
        yield self.name
        # Windows separates with backslashes, macOS stores accents as separate characters, and a batch job's
        # locale may be ASCII.
        for form in ("NFC", "NFD"):
            slashed = unicodedata.normalize(form, self.name.replace("\\", "/"))
            yield os.fsdecode(slashed.encode(errors="replace"))

    def hint(self) -> str:
        """Return the name of a similar file, to follow "not found"."""
        folder, slash, wanted = self.name.replace("\\", "/").rpartition("/")
        try:
            names = os.listdir(self.roots[0] / (folder + slash))  # noqa: PTH208
        except (OSError, ValueError):
            return ""
        start = (wanted.rpartition(".")[0] or wanted).casefold() + "."
        if same_stem := [name for name in names if name.casefold().startswith(start) and is_media_name(name)]:
            return f' (did you mean "{folder}{slash}{min(same_stem)}"?)'
        # Among numbered files every name is close to every other, and a neighbour is no help.
        digits = [*filter(str.isdigit, wanted)]
        if len(names) > _MAX_NAMES_TO_COMPARE:
            return ""
        alike = [name for name in names if is_media_name(name) and [*filter(str.isdigit, name)] == digits]
        return did_you_mean(wanted, alike).replace('"', f'"{folder}{slash}', 1)


class Blank(NamedTuple):
    """What stands for the image of a sample that is a prompt alone."""

    size: tuple[int, int]
    place: str
    row: int

    @property
    def name(self) -> str:
        return f"row {self.row}"

    def stamp(self) -> str:
        return f"blank {self.size}"

    def read(self, most: int = -1) -> bytes:
        return b""


class CaptionFiles(NamedTuple):
    """The files beside an image that hold its caption, and have yet to be read."""

    names: list[str]


class Sample(NamedTuple):
    # Where the user can find it: a file, and a row in it unless that is 0.
    origin: str
    row: int
    # By field: a picture, a list of references or None, the texts to choose from, or their files.
    values: dict[str, Any]

    @property
    def image(self) -> Picture | None:
        return self.values.get(IMAGE)

    @property
    def place(self) -> str:
        return f"{self.origin}, row {self.row}" if self.row else self.origin


# A source yields these: a sample, or what is wrong with something that should have been one.
Entry = Sample | str


class PassedOver(dict[str, tuple[int, str]]):
    """The files that are not trained on: for each kind, their number and the name of the first."""

    def add(self, kind: str, name: str, count: int = 1) -> None:
        earlier, first = self.get(kind, (0, name))
        self[kind] = (earlier + count, first)

    def report(self, source: object) -> None:
        if self:
            log.info(f"Passed over in {source}:{''.join(map(self._line, self))}")

    def _line(self, kind: str) -> str:
        count, name = self[kind]
        return f'\n  {kind}: "{name}"' + (f" and {count - 1:,} more" if count > 1 else "")
