"""The steps of indexing a source. Those that are up to date are skipped."""

import atexit
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.cache.folders import claim
from shardtrain.cache.kinds import INDEXES
from shardtrain.cache.results import Result
from shardtrain.config.schema import TrainConfig
from shardtrain.data.digests import digest
from shardtrain.data.fields import Fields, by_column, extra_pictures, has_blank_image, video_among
from shardtrain.data.index.checking import Checker
from shardtrain.data.index.listing import Lister
from shardtrain.data.index.scan import invalidated_scans
from shardtrain.data.index.serializer import SampleSerializer
from shardtrain.data.index.table import ABOUT, join_parts
from shardtrain.data.samples import Entry, PassedOver
from shardtrain.data.sources import Found, find_source, outline, source_name
from shardtrain.data.sources.prompts import list_prompts
from shardtrain.data.sources.tables import load_table, picture_columns
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.log import log, recording
from shardtrain.utils.stamps import require_unchanged, stamps_of

# Raise it when the files' form changes, or when a change to reading or decoding changes what a sample becomes.
_INDEX_VERSION = 3
_LISTING_SETTINGS = (
    "train_data_dir",
    "dataset_config_name",
    "dataset_split_name",
    "metadata_encoding",
    "folder_repeats",
    "max_train_samples",
)
_CHECKING_SETTINGS = ("resolution", "aspect_ratio_buckets", "bucket_step", "bucket_list", "lazy_scan")


class Index(NamedTuple):
    table: Path
    serializer: SampleSerializer


def index_source(config: TrainConfig, fields: Fields, seed: int, pool: RankPool) -> Index:
    """Build or reuse a source's index. Every rank must call this, and all get the same result."""
    name, passed_over = source_name(config), PassedOver()
    if config.prompt_file:
        return index_entries(list_prompts(Path(name), config, fields), name, config, fields, pool, seed)
    folder = _folder_for(name, config, fields, pool)
    shapes = config.bucket_sizes * has_blank_image(fields)
    listing = digest(
        repr((name, _values(config, _LISTING_SETTINGS), fields, shapes, config.max_train_samples and seed))
    )
    settings = digest(repr((listing, _values(config, _CHECKING_SETTINGS))))
    earlier, trusted = pool.on_main(
        lambda: [_load_note(folder, key) for key in (listing, config.trust_index and settings)]
    )
    if trusted and pool.on_main((folder / trusted["table"] / ABOUT).exists):
        with pool.together():
            table = load_table(name, config, passed_over) if trusted["is_table"] else None
            return Index(folder / trusted["table"], _replay(trusted, _serializer(table, name, fields, folder)))

    if len({repr(each) for each in pool.on_each_node(lambda: outline(config, fields))}) > 1:
        raise ShardtrainError(f"{name} does not have the same samples on all nodes")
    found = pool.on_main(lambda: find_source(config, fields, passed_over))
    with pool.together():
        table = load_table(name, config, passed_over) if found.is_table else None
        serializer = _serializer(table, name, fields, folder)
    stamps = pool.on_main(lambda: stamps_of(_containers(found, table)))
    # No stamp shows whether a folder's tree has changed.
    has_folders = found.folder or any(field.folder for field in extra_pictures(fields))
    version = "" if has_folders else pool.on_main(lambda: digest(repr((stamps, passed_over, str(Path.cwd())))))
    lister = Lister(serializer, config, pool)
    with _writing(folder):
        if version and earlier and earlier["version"] == version:
            listed = earlier
            _replay(listed, serializer)
        else:
            with recording() as messages:
                parts = lister.list_source(found, table, seed, passed_over)
            note = {"version": version, "parts": parts, "messages": messages, "is_table": found.is_table}
            listed = pool.on_main(lambda: _save_note(folder, listing, note, serializer))
            _replay(listed | {"messages": []}, serializer)
        checked = Checker(lister, settings).check(listed["parts"])

        def finish() -> Path:
            require_unchanged(stamps)
            joined = join_parts(folder, checked)
            _save_note(folder, settings, listed | {"parts": [], "table": joined.name}, serializer)
            return joined

        return Index(pool.on_main(finish), serializer)


def index_entries(
    entries: Iterable[Entry], name: str, config: TrainConfig, fields: Fields, pool: RankPool, seed: int = 0
) -> Index:
    """Index what rank 0 has listed by itself. Every rank must call this."""
    folder = _folder_for(name, config, fields, pool)
    serializer = SampleSerializer(fields, {}, {}, folder)
    lister = Lister(serializer, config, pool)
    settings = digest(repr((fields, _values(config, _CHECKING_SETTINGS))))
    with _writing(folder):
        parts, serializer.roots = pool.on_main(
            lambda: (lister.subset(lister.write(entries).parts, seed), serializer.roots)
        )
        checked = Checker(lister, settings).check(parts)
        return Index(pool.on_main(lambda: join_parts(folder, checked)), serializer)


def _values(config: TrainConfig, names: Iterable[str]) -> list[object]:
    return [getattr(config, name) for name in names]


def _serializer(table: Any, name: str, fields: Fields, folder: Path) -> SampleSerializer:
    columns = {} if table is None else picture_columns(table, name, by_column(fields))
    return SampleSerializer(fields, {}, columns, folder)


def _containers(found: Found, table: Any) -> list[Path]:
    """List the files that hold both captions and pictures, or name them, and so are read at different times."""
    if table is not None:
        return [Path(file["filename"]) for file in table.cache_files]
    return [found.metadata] if found.metadata else found.tars


def _folder_for(name: str, config: TrainConfig, fields: Fields, pool: RankPool) -> Path:
    """Find a folder that all ranks share. The cache is best, since later runs find the index there too."""
    # An animated GIF is a video to one run, and an image to another.
    reading = (_INDEX_VERSION, config.reading_version, bool(video_among(fields)))
    own = pool.on_main(lambda: digest(repr((str(Path(name).absolute()), reading))))

    def roots() -> Iterator[Path]:
        yield pool.on_main(lambda: INDEXES.root)
        if pool.on_main(Path(config.output_dir).is_dir):
            yield Path(config.output_dir, f".{INDEXES.name}")
        yield pool.on_main(_temporary_folder)

    if not (folder := next((root / own for root in roots() if pool.shares(root / own)), None)):
        raise ShardtrainError(
            "the ranks share no folder for the data's index: set SHARDTRAIN_CACHE to one that they do"
        )
    pool.on_main(lambda: claim(folder, f"the index of {Path(name).absolute() if Path(name).exists() else name}"))
    return folder


def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="shardtrain-index-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _writing(folder: Path) -> AbstractContextManager[None]:
    return explain_os_errors(f"cannot write the data's index to {folder}", "SHARDTRAIN_CACHE moves it.")


def _load_note(folder: Path, key: str | bool) -> dict[str, Any] | None:
    """Return a note, unless a run has since found a picture to be other than it was indexed."""
    note = Result(folder / f"{key}.note").load()
    return note if note and note.get("invalidated_scans") == invalidated_scans(folder) else None


def _save_note(folder: Path, key: str, note: dict[str, Any], serializer: SampleSerializer) -> dict[str, Any]:
    roots = {name: list(map(str, own)) for name, own in serializer.roots.items()}
    note = note | {"roots": roots, "invalidated_scans": invalidated_scans(folder)}
    Result(folder / f"{key}.note").save(note)
    return note


def _replay(note: dict[str, Any], serializer: SampleSerializer) -> SampleSerializer:
    """Say again what listing the source said, and take up what it learned."""
    for level, message in note["messages"]:
        log.log(level, message)
    serializer.roots = {name: tuple(map(Path, own)) for name, own in note["roots"].items()}
    return serializer
