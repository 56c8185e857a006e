"""Every image is decoded once before training, and what was found is remembered."""

import os
import threading
import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

import xxhash

from shardtrain.data import video
from shardtrain.data.images import Size, decode_source
from shardtrain.data.samples import BadPicture, Picture
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.files import cache_folder
from shardtrain.utils.heartbeat import note_progress

# Raise it when a change to decoding changes which images are sound, or their sizes, or when stamps change.
_SCAN_VERSION = 3
_CHUNK_BYTES = 4 << 20


class Scanned(NamedTuple):
    # As shown, after any EXIF rotation.
    size: Size
    content: str
    # A video's length. An image has none.
    seconds: float = 0.0


def digest(data: str | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data.encode(errors="surrogatepass") if isinstance(data, str) else data)


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        size = min(os.fstat(file.fileno()).st_size + 1, _CHUNK_BYTES)
        while chunk := file.read(size):
            state.update(chunk)
            note_progress()
    return state.hexdigest()


def scan(pictures: Sequence[Picture], source: str, pool: RankPool, *, videos: bool = False) -> list[Scanned | str]:
    """Return each picture's facts, or what is wrong with it. Every rank must call this."""
    # An animated GIF is a video to one run, and an image to another.
    place = f"{_SCAN_VERSION}|{Path(source).absolute()}{'|videos' * videos}"
    memory = _Memory(cache_folder("scans") / digest(place))

    def recall(picture: Picture) -> Scanned | str | None:
        try:
            return memory.get(digest(picture.stamp()))
        except BadPicture as error:
            return str(error)

    def examine(picture: Picture) -> Scanned | str:
        try:
            key, encoded = digest(picture.stamp()), picture.read()
            size, seconds = (
                video.examine(encoded) if videos and video.is_video(encoded) else (decode_source(encoded).size, 0.0)
            )
            facts = Scanned(size, digest(encoded), seconds)
        except BadPicture as error:
            return str(error)
        memory.add(key, facts)
        return facts

    with closing(memory):
        known = pool.map(recall, pictures, "listing images", threaded=False)
        new = [picture for picture, facts in zip(pictures, known, strict=True) if facts is None]
        examined = iter(pool.map(examine, new, "checking images"))
    return [next(examined) if facts is None else facts for facts in known]


def read_as_scanned(picture: Picture, facts: Scanned) -> bytes:
    """Read a picture, and refuse any other bytes than those that the scan saw."""
    if digest(encoded := picture.read()) == facts.content:
        return encoded
    # Some file systems keep no change time, and the next scan would then believe its memory again.
    with suppress(OSError):
        _refuted_folder().mkdir(parents=True, exist_ok=True)
        (_refuted_folder() / f"{digest(picture.stamp())}-{facts.content}").touch()
    raise BadPicture("has changed")


def _refuted_folder() -> Path:
    return cache_folder("scans") / "refuted"


class _Memory:
    """This keeps lines of "stamp width height [seconds] content". Each process appends to a file of its own."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{uuid.uuid4().hex}.txt"
        self._file: TextIO | None = None
        self._lock = threading.Lock()
        self._known: dict[str, str] = {}
        refuted = {tuple(path.name.split("-")) for path in _refuted_folder().glob("*")}
        for path in folder.glob("*.txt"):
            with suppress(OSError, ValueError), path.open(encoding="ascii") as file:
                # A line with no end was cut short by a kill.
                lines = (line.partition(" ")[::2] for line in file if line.endswith("\n"))
                self._known.update(
                    (key, facts) for key, facts in lines if (key, facts[:-1].rpartition(" ")[2]) not in refuted
                )

    def get(self, key: str) -> Scanned | None:
        try:
            width, height, *seconds, content = self._known[key].split()
            return Scanned((int(width), int(height)), content, sum(map(float, seconds), 0.0))
        except (KeyError, ValueError):
            return None

    def add(self, key: str, facts: Scanned) -> None:
        # With no cache to write to, the scan is merely repeated next time.
        with self._lock, suppress(OSError):
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("a", encoding="ascii")
            seconds = f" {facts.seconds!r}" if facts.seconds else ""
            self._file.write(f"{key} {facts.size[0]} {facts.size[1]}{seconds} {facts.content}\n")

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
