"""The second step of indexing, which scans the pictures of each part whose files have changed."""

import errno
import json
import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from shardtrain.data.digests import digest
from shardtrain.data.fields import CAPTION, HOLE, MASK, MaskField, video_among
from shardtrain.data.index.items import Item, checked, pictures_of
from shardtrain.data.index.listing import Lister
from shardtrain.data.index.scan import Scanner, invalidated_scans
from shardtrain.data.media.masks import decode_mask
from shardtrain.data.samples import BadPicture, CaptionFiles, PictureFile, Sample, short_of_memory
from shardtrain.data.sampling.buckets import Bucket, bucket_of, identity_of
from shardtrain.data.sampling.repeats import repeats_of
from shardtrain.data.sources.captions import with_captions_read
from shardtrain.data.sources.tar_index import TarMember
from shardtrain.utils.files import atomic_write
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.stamps import version_numbers

# A problem that has the system's own words, such as "Input/output error", may pass without any change to the file.
_SYSTEM_ERROR = re.compile("|".join(re.escape(os.strerror(number)) for number in errno.errorcode))
# It stands for a part's versions, and equals those of no files.
_CHECK_AGAIN = "unsettled"


class Checker:
    """A checker of listed parts. `settings` is a digest of all that decides what becomes of a sample."""

    def __init__(self, lister: Lister, settings: str) -> None:
        folder, serializer, config = lister.serializer.folder, lister.serializer, lister.config
        self._lister, self._pool = lister, lister.pool
        self._folder, self._serializer, self._config = folder, serializer, config
        tables = [column.stamp for column in serializer.columns.values()]
        self._settings = digest(repr((settings, serializer.roots, tables)))
        self._scanner = Scanner(folder, video_among(serializer.fields), lazy=config.lazy_scan)
        self._invalidated_scans = invalidated_scans(folder)

    def check(self, parts: list[str]) -> list[tuple[Path, str]]:
        """Return each part's file, and a digest of its content. Every rank must call this."""
        pool = self._pool
        contents = pool.map(self._if_unchanged, parts, "listing images", threaded=False, unit="part")
        if stale := [part for part, content in zip(parts, contents, strict=True) if not content]:
            self._scanner.load_earlier(pool)
            with closing(self._scanner):
                new = iter(pool.map(self._check, stale, "checking images", threaded=False, unit="part"))
            contents = [content or next(new) for content in contents]
        return list(zip(map(self._path, parts), contents, strict=True))

    def _path(self, part: str) -> Path:
        return self._folder / f"{digest(part + self._settings)}.checked"

    def _if_unchanged(self, part: str) -> str:
        with suppress(OSError, SafetensorError, KeyError), safe_open(self._path(part), "numpy") as file:
            if self._versions(file.get_tensor("watched").tobytes().split(b"\0")) == file.metadata()["versions"]:
                return file.metadata()["content"]
        return ""

    def _versions(self, paths: list[bytes]) -> str:
        """Look at each file, which is nearly all of a restart's time."""
        note_progress()
        versions: list[int] = []
        for path in paths:
            try:
                versions += version_numbers(os.stat(path))  # noqa: PTH116
            except OSError:
                versions.append(-1)
        return digest(np.array(versions, np.int64).tobytes() + repr(self._invalidated_scans).encode())

    def _check(self, part: str) -> str:
        fields, entries = self._serializer.fields, list(self._lister.entries([part]))
        watched: dict[str, None] = {}
        entries = [entry if isinstance(entry, str) else self._watch(entry, watched) for entry in entries]
        # Before anything is read, so that a file that changes meanwhile is read again next time.
        paths = list(map(_system_name, watched)) or [b""]
        versions = self._versions(paths)
        entries = [entry if isinstance(entry, str) else with_captions_read(entry, self._config) for entry in entries]
        samples = [entry for entry in entries if isinstance(entry, Sample)]
        results = checked(samples, fields, self._scanner.scan(pictures_of(samples, fields), self._pool))
        found = [entry if isinstance(entry, str) else self._with_clear_mask(entry, next(results)) for entry in entries]

        arrays, about = self._packed([each for each in found if isinstance(each, Item)])
        about["problems"] = [each for each in found if isinstance(each, str)]
        if any(map(_SYSTEM_ERROR.search, about["problems"])):
            versions = _CHECK_AGAIN
        arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        content = content_digest(arrays)
        arrays["watched"] = np.frombuffer(b"\0".join(paths), np.uint8)
        with atomic_write(self._path(part)) as scratch:
            scratch.write_bytes(save(arrays, {"versions": versions, "content": content}))
        return content

    def _with_clear_mask(self, sample: Sample, item: Item | str) -> Item | str:
        """Refuse an ambiguous mask, which the scan took for an ordinary picture."""
        if isinstance(item, str) or self._config.lazy_scan or self._config.reading_version == 1:
            return item
        for mask, facts, _ in filter(None, map(item.get, (MASK, HOLE))):
            try:
                with short_of_memory(mask):
                    if not facts.seconds:
                        decode_mask(mask.read(), strict=True)
            except BadPicture as error:
                return f'{sample.place}: mask "{mask.name}" {error}'
        return item

    def _watch(self, sample: Sample, watched: dict[str, None]) -> Sample:
        """Note the files that the sample depends on, and give it any mask that OneTrainer has left beside its image."""
        fields, image = self._serializer.fields, sample.image
        if isinstance(image, PictureFile):
            if isinstance(captions := sample.values.get(CAPTION), CaptionFiles):
                watched |= dict.fromkeys(f"{image.roots[0]}/{name}" for name in captions.names)
            if any(isinstance(field, MaskField) and field.is_optional for field in fields) and not sample.values[MASK]:
                label = image._replace(name=f"{image.name.rpartition('.')[0]}-masklabel.png")
                watched |= dict.fromkeys(paths := label.paths())
                sample.values[MASK] = label if any(map(os.path.lexists, paths)) else None
        for picture in pictures_of([sample], fields):
            if isinstance(picture, PictureFile | TarMember):
                watched |= dict.fromkeys([picture.place] if isinstance(picture, TarMember) else picture.paths())
        return sample

    def _packed(self, items: list[Item]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        config, serializer, numbers = self._config, self._serializer, dict[Bucket, int]()
        buckets = [bucket_of(item, serializer.fields, config) for item in items]
        pairs = list(zip(items, buckets, strict=True))
        lines = "".join(f"{json.dumps(serializer.write_item(item), separators=(',', ':'))}\n" for item in items)
        repeats = [repeats_of(item.image.picture) if config.folder_repeats else 1 for item in items]
        arrays: dict[str, np.ndarray] = {
            "lines": np.frombuffer(lines.encode(), np.uint8),
            "bucket": np.array([numbers.setdefault(bucket, len(numbers)) for bucket in buckets], np.int64),
            "repeats": np.array(repeats, np.int64),
            "identity": np.array([xxhash.xxh3_64_intdigest(identity_of(*pair)) for pair in pairs], np.uint64),
            "is_enlarged": np.array([any(map(int.__lt__, item.image.facts.size, b.size)) for item, b in pairs], bool),
        }
        masked = sum(bool(item.get(MASK) or item.image.facts.has_alpha) for item in items)
        return arrays, {"buckets": list(numbers), "masked": masked}


def _system_name(path: str) -> bytes:
    """Encode a path for the file system. One that it cannot spell becomes the name of no file."""
    try:
        return os.fsencode(path).replace(b"\0", b"")
    except UnicodeEncodeError:
        return b""


def content_digest(arrays: dict[str, np.ndarray]) -> str:
    return digest(b"".join(array.tobytes() for name, array in sorted(arrays.items()) if name != "watched"))
