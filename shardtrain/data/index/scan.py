"""The scan, which decodes every picture once before training and stores what it finds."""

import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from shardtrain.data.digests import digest
from shardtrain.data.fields import VideoField
from shardtrain.data.index.records import KEY, as_digest, as_keys, by_key, find, mapped, write_records
from shardtrain.data.media import video
from shardtrain.data.media.images import Size, decode_source, read_header
from shardtrain.data.samples import BadPicture, Blank, Picture, short_of_memory
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import note_progress

# Enough for the tags and the thumbnail that a camera puts before a picture's size.
_HEADER_BYTES = 256 << 10
_RECORD = np.dtype([KEY, ("content", "S16"), ("size", "<u4", 2), ("seconds", "<f8"), ("has_alpha", "?")])


class Scanned(NamedTuple):
    # As shown, after any EXIF rotation.
    size: Size
    # The hash of the file. It is empty if only the header was read.
    content: str
    # A video's length. An image has none.
    seconds: float = 0.0
    has_alpha: bool = False


def examine(picture: Picture, clips: VideoField | None, *, lazy: bool = False) -> Scanned:
    """Decode a picture and return its facts. Without `clips`, an animation is its first frame."""
    if isinstance(picture, Blank):
        return Scanned(picture.size, digest(picture.stamp()))
    if lazy and not clips:
        try:
            size, has_alpha = read_header(picture.read(_HEADER_BYTES))
        except BadPicture:
            size, has_alpha = read_header(picture.read())  # Some formats need all of the file even for that.
        return Scanned(size, "", has_alpha=has_alpha)
    encoded = picture.read()
    if clips and video.is_video(encoded, by_content=clips.by_content):
        size, seconds = video.examine(encoded, by_content=clips.by_content)
        return Scanned(size, digest(encoded), seconds)
    return Scanned(decode_source(encoded).size, digest(encoded), has_alpha=read_header(encoded)[1])


def invalidate_scan(folder: Path, picture: Picture) -> None:
    """Have the next start look at a picture again. Its stamp may not have changed, on a system with no change times."""
    with suppress(OSError, BadPicture, ShardtrainError):
        (folder / f"refuted-{digest(picture.stamp())}-{uuid.uuid4().hex[:8]}").touch()


def invalidated_scans(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("refuted-*"))


class Scanner:
    """Each picture's facts, remembered by its stamp. Each process appends to its own file, so none can clash."""

    def __init__(self, folder: Path, clips: VideoField | None, *, lazy: bool) -> None:
        self._folder, self._clips, self._lazy = folder, clips, lazy and not clips
        self._table: np.ndarray = np.empty(0, _RECORD)
        self._file: BinaryIO | None = None
        self._lock = threading.Lock()
        # A stamp whose scan was invalidated counts as another.
        self._invalidated = {name.split("-")[1]: name for name in invalidated_scans(folder)}

    def load_earlier(self, pool: RankPool) -> None:
        """Map what earlier scans have found. Every rank must call this."""
        if not self._lazy and (path := pool.on_main(self._merged)):
            with suppress(OSError):  # Another job may have merged it again.
                self._table = mapped(path, _RECORD)

    def scan(self, pictures: Sequence[Picture], pool: RankPool) -> list[Scanned | str]:
        """Return each picture's facts, or what is wrong with it."""
        keys = list(map(self._key, pictures))
        rows = find(self._table, as_keys(keys)).tolist()
        new = [(picture, key) for picture, key, row in zip(pictures, keys, rows, strict=True) if row < 0]
        examined = pool.ahead(self._examine, new)
        return [next(examined) if row < 0 else _facts(self._table[row]) for row in rows]

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def _key(self, picture: Picture) -> str:
        note_progress()
        try:
            key = digest(picture.stamp())
        except BadPicture:
            return digest("")
        return digest(self._invalidated[key]) if key in self._invalidated else key

    def _examine(self, job: tuple[Picture, str]) -> Scanned | str:
        note_progress()
        try:
            with short_of_memory(job[0]):
                facts = examine(job[0], self._clips, lazy=self._lazy)
        except BadPicture as error:
            return str(error)
        if facts.content and job[1] != digest(""):
            record = (*as_keys([job[1], facts.content]), facts.size, facts.seconds, facts.has_alpha)
            # With no room to write it, the scan is merely repeated next time.
            with self._lock, suppress(OSError):
                self._file = self._file or (self._folder / f"{uuid.uuid4().hex}.scan").open("ab")
                self._file.write(np.array([record], _RECORD).tobytes())
        return facts

    def _merged(self) -> Path | None:
        parts = sorted(self._folder.glob("*.scan*"))
        if len(parts) == 1 and parts[0].suffix == ".scanned":
            return parts[0]
        with suppress(OSError, ValueError):
            path = self._folder / f"{uuid.uuid4().hex}.scanned"
            write_records(path, by_key(np.concatenate([mapped(part, _RECORD) for part in parts])))
            for part in parts:
                part.unlink()
            return path
        return None


def _facts(record: np.void) -> Scanned:
    width, height = record["size"].tolist()
    return Scanned((width, height), as_digest(record["content"]), float(record["seconds"]), bool(record["has_alpha"]))
