"""What every source of data is turned into."""

import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from shardtrain.runtime.errors import did_you_mean
from shardtrain.runtime.files import stamp

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
# Past this, looking for a similar name costs more than the hint is worth.
_MAX_NAMES_TO_COMPARE = 2000


class BadPicture(Exception):
    """The message says what is wrong, to follow the picture's name."""


class Picture(Protocol):
    """An encoded image, somewhere."""

    @property
    def name(self) -> str: ...

    def stamp(self) -> str:
        """Changes when the content does, without reading it."""

    def open(self) -> Path | bytes: ...


class PictureFile(NamedTuple):
    """`name` is as the user wrote it, relative to the first of `roots` that has it."""

    roots: tuple[Path, ...]
    name: str

    def stamp(self) -> str:
        return stamp(self.open())

    def open(self) -> Path:
        # Windows separates with backslashes, and macOS stores accents as separate characters.
        slashed = self.name.replace("\\", "/")
        for root in self.roots:
            for spelling in (
                self.name,
                slashed,
                *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")),
            ):
                try:
                    if (path := root / spelling).is_file():
                        return path
                except OSError as error:
                    raise BadPicture(f"cannot be read ({error.strerror})") from error
        raise BadPicture("not found")

    def hint(self) -> str:
        """The name of a similar file, to follow "not found"."""
        wanted = Path(self.name.replace("\\", "/"))
        folder = self.roots[0] / wanted.parent
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
        same_stem = [name for name in names if Path(name).stem.casefold() == wanted.stem.casefold()]
        if not same_stem and len(names) > _MAX_NAMES_TO_COMPARE:
            return ""
        candidates = [name for name in same_stem or names if Path(name).suffix.lower() in IMAGE_SUFFIXES]
        return did_you_mean(str(wanted), [str(wanted.parent / name) for name in candidates])


class Sample(NamedTuple):
    # Where the user can find it: a file, and a row in it unless that is 0.
    origin: str
    row: int
    image: Picture | None
    conditioning: Picture | None
    captions: tuple[str, ...]

    @property
    def place(self) -> str:
        return f"{self.origin}, row {self.row}" if self.row else self.origin


@dataclass
class Listing:
    """A source's samples, and a message for each entry that could not be made into one."""

    samples: list[Sample] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Needs:
    """What a family and a method want from each sample."""

    conditioning: bool = False
    # Captions to choose from that replace the data's own. None means that the data must have them.
    captions: tuple[str, ...] | None = None
    # Passes over the data that count as one epoch.
    repeats: int = 1
