"""Decoding every image once before training, and remembering what was found."""

import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from shardtrain.data.images import Size, decode
from shardtrain.data.samples import BadPicture, Picture
from shardtrain.data.workers import Workers
from shardtrain.runtime.files import cache_folder


class Scanned(NamedTuple):
    # As shown, after any EXIF rotation.
    size: Size
    content: str


def digest(data: str | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data.encode(errors="surrogatepass") if isinstance(data, str) else data)


def scan(pictures: Sequence[Picture], source: str, workers: Workers) -> list[Scanned | str]:
    """For each picture its facts, or what is wrong with it. A collective."""
    memory = _Memory(cache_folder("scans") / digest(str(Path(source).absolute())))

    def recall(picture: Picture) -> Scanned | str | None:
        try:
            return memory.get(digest(picture.stamp()))
        except BadPicture as error:
            return str(error)

    def examine(picture: Picture) -> Scanned | str:
        try:
            key, size, encoded = digest(picture.stamp()), decode(picture).size, picture.open()
        except BadPicture as error:
            return str(error)
        facts = Scanned(size, digest(encoded if isinstance(encoded, bytes) else encoded.read_bytes()))
        memory.add(key, facts)
        return facts

    known = workers.map(recall, pictures, "listing images", threaded=False)
    new = [picture for picture, facts in zip(pictures, known, strict=True) if facts is None]
    examined = iter(workers.map(examine, new, "checking images"))
    return [next(examined) if facts is None else facts for facts in known]


class _Memory:
    """Lines of "stamp width height content". Each process appends to a file of its own, so none can clash."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"{uuid.uuid4().hex}.txt"
        self._lock = threading.Lock()
        self._known: dict[str, str] = {}
        for path in folder.glob("*.txt"):
            with suppress(OSError, ValueError), path.open(encoding="ascii") as file:
                # A line with no end was cut short by a kill.
                self._known.update(line.partition(" ")[::2] for line in file if line.endswith("\n"))

    def get(self, key: str) -> Scanned | None:
        if key not in self._known:
            return None
        width, height, content = self._known[key].split()
        return Scanned((int(width), int(height)), content)

    def add(self, key: str, facts: Scanned) -> None:
        # With no cache to write to, the scan is merely repeated next time.
        with self._lock, suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="ascii") as file:
                file.write(f"{key} {facts.size[0]} {facts.size[1]} {facts.content}\n")
