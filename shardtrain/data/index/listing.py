"""The first step of indexing, which lists a source in parts of some thousand samples, and opens no picture."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardtrain.cache.results import Result
from shardtrain.config.schema import TrainConfig
from shardtrain.data.digests import digest
from shardtrain.data.fields import by_column, extra_pictures, has_blank_image
from shardtrain.data.index.items import each_of
from shardtrain.data.index.scan import invalidated_scans
from shardtrain.data.index.serializer import SampleSerializer
from shardtrain.data.samples import Entry, PassedOver, Sample
from shardtrain.data.sampling.order import shuffled
from shardtrain.data.sampling.repeats import check_counts, counts_in, repeats_of
from shardtrain.data.sources import Found, metadata_roots
from shardtrain.data.sources.captions import with_captions_read
from shardtrain.data.sources.folders import list_folder, with_pictures_from
from shardtrain.data.sources.metadata import list_metadata
from shardtrain.data.sources.preferences import ordered_by_label, with_label
from shardtrain.data.sources.prompts import with_blanks
from shardtrain.data.sources.tables import list_table
from shardtrain.data.sources.tars import list_tar
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write
from shardtrain.utils.log import PATIENCE_SECONDS, log, progress_bar
from shardtrain.utils.seeds import derive_seed
from shardtrain.utils.stamps import file_stamp

# Parts start small and grow, so that every rank gets some of a small source, and a large one has few.
_SMALLEST_PART, _LARGEST_PART = 32, 8192


class Listed(NamedTuple):
    # The digests of the parts, in the order of their samples.
    parts: list[str]
    # How many samples lie in each `N_name/` folder.
    folders: dict[str, int]


class Lister:
    def __init__(self, serializer: SampleSerializer, config: TrainConfig, pool: RankPool) -> None:
        self._folder, self.serializer, self.config, self.pool = serializer.folder, serializer, config, pool

    def list_source(self, found: Found, table: Any, seed: int, passed_over: PassedOver) -> list[str]:
        """Return the parts. Every rank must call this: they share out shards, and rank 0 reads any other source."""
        config, fields, columns = self.config, self.serializer.fields, with_label(by_column(self.serializer.fields))
        shards = self.pool.map(self._list_shard, found.tars, "indexing shards", threaded=False)
        parallel = [field for field in extra_pictures(fields) if field.folder and not found.folder]

        def entries() -> Iterable[Entry]:
            if found.folder:
                return list_folder(found.folder, config, fields, passed_over)
            if found.metadata:
                roots = metadata_roots(found.metadata, Path(found.name), config)
                return map(_with_columns_joined, list_metadata(found.metadata, roots, config, columns))
            if shards:
                return self.entries(_joined(shards).parts)
            return map(_with_columns_joined, list_table(table, found.name, config, columns))

        def on_main() -> list[str]:
            if (found.tars or found.folder) and config.train_data_dir not in (None, found.name):
                log.warning(f"--train_data_dir has no effect, since {found.name} holds its own images")
            for path, (_, others) in zip(found.tars, shards, strict=True):
                for kind, (count, name) in others.items():
                    passed_over.add(kind, f"{path.name}/{name}", count)
            listed = _joined(shards)
            if parallel or not shards:
                stream: Iterable[Entry] = ordered_by_label(entries(), passed_over)
                if has_blank_image(fields):
                    stream = with_blanks(stream, config)
                for field in parallel:
                    stream = with_pictures_from(Path(field.folder or ""), field, stream)
                listed = self.write(stream)
            passed_over.report(found.name)
            if folders := _joined(shards).folders if shards else listed.folders:
                check_counts(folders, found.name, is_asked=config.folder_repeats)
            return self.subset(listed.parts, seed)

        return self.pool.on_main(on_main)

    def write(self, entries: Iterable[Entry], smallest: int | None = None) -> Listed:
        """Cut entries into parts, without the samples of folders that count no times."""
        stream, parts, folders = iter(entries), [], Counter[str]()
        with progress_bar("listing samples", None, "sample", delay=PATIENCE_SECONDS) as bar:
            while chunk := list(islice(stream, self._part_size(folders.total(), smallest or _SMALLEST_PART))):
                folders += counts_in(entry.image for entry in chunk if isinstance(entry, Sample))
                if self.config.folder_repeats:
                    chunk = [entry for entry in chunk if isinstance(entry, str) or repeats_of(entry.image)]
                content = json.dumps(list(map(self.serializer.write_entry, chunk))).encode()
                parts.append(digest(content))
                if _read(path := self._path(parts[-1])) != content:
                    with atomic_write(path) as scratch:
                        scratch.write_bytes(content)
                bar.update(len(chunk))
        return Listed(parts, dict(folders))

    def entries(self, parts: Iterable[str]) -> Iterator[Entry]:
        for part in parts:
            if digest(content := _read(self._path(part))) != part:
                raise DamagedIndex(self._folder, self._path(part))
            yield from map(self.serializer.read_entry, json.loads(content))

    def _path(self, part: str) -> Path:
        return self._folder / f"{part}.listed"

    def _part_size(self, listed: int, smallest: int) -> int:
        return min(max(listed // (2 * self.pool.size), smallest), _LARGEST_PART)

    def _list_shard(self, path: Path) -> tuple[Listed, PassedOver]:
        reading = (self.serializer.fields, self.config.metadata_encoding, self.config.folder_repeats)
        key = digest(repr((str(path), file_stamp(path), reading, invalidated_scans(self._folder))))

        def list_it() -> tuple[Listed, PassedOver]:
            passed_over = PassedOver()
            fields = with_label(by_column(self.serializer.fields), has_headers=False)
            entries = ordered_by_label(list_tar(path, self.config, fields, passed_over), passed_over)
            # Shards are many, so their parts need not start small.
            return self.write(map(_with_columns_joined, entries), _LARGEST_PART // 8), passed_over

        listed, others = Result(self._folder / f"{key}.note").load_or_compute(list_it)
        return Listed(*listed), PassedOver(others)

    def subset(self, parts: list[str], seed: int) -> list[str]:
        """Keep as many samples as --max_train_samples allows."""
        if not self.config.max_train_samples:
            return parts

        def entries() -> Iterator[Entry]:
            return (e if isinstance(e, str) else with_captions_read(e, self.config) for e in self.entries(parts))

        total = sum(isinstance(entry, Sample) for entry in entries())
        is_chosen = np.zeros(total, bool)
        is_chosen[shuffled(total, derive_seed(seed, "subset"))[: self.config.max_train_samples]] = True
        verdicts = iter(is_chosen)
        return self.write(entry for entry in entries() if isinstance(entry, str) or next(verdicts)).parts


class DamagedIndex(ShardtrainError):
    """Damage in an index. Creating the error removes what leads there, so that the next start rebuilds it."""

    def __init__(self, folder: Path, path: Path) -> None:
        super().__init__(f"{path}, of the data's index, is missing or damaged. Start again, and it will be rebuilt.")
        for stale in (*folder.glob("*.note"), *folder.glob("*.checked"), *folder.glob("*.table/about.json")):
            with suppress(OSError):
                stale.unlink()


def _with_columns_joined(entry: Entry) -> Entry:
    """Undo `by_column`."""
    if isinstance(entry, Sample):
        for name in [name for name in entry.values if "|" in name]:
            first = name.partition("|")[0]
            entry.values[first] = [*each_of(entry.values[first]), *each_of(entry.values.pop(name))]
    return entry


def _joined(shards: list[tuple[Listed, PassedOver]]) -> Listed:
    folders = Counter[str]()
    for listed, _ in shards:
        folders.update(listed.folders)
    return Listed([part for listed, _ in shards for part in listed.parts], dict(folders))


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
