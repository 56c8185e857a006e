"""The kinds of source, and the rules that tell which one the user means."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shardtrain.config.groups.data import DataSource
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Fields, extra_pictures
from shardtrain.data.samples import NameTest, PassedOver, name_test
from shardtrain.data.sources.folders import data_files, entries_of, folder_files, note_neighbours
from shardtrain.data.sources.metadata import ARRAY_NAME, METADATA_NAMES, holds_rows
from shardtrain.data.sources.tables import is_table
from shardtrain.data.sources.tars import TAR_SUFFIXES
from shardtrain.utils.errors import ShardtrainError


class Found(NamedTuple):
    """The source that a name leads to: a metadata file, tars, a folder, or else a table."""

    name: str
    metadata: Path | None
    tars: list[Path]
    folder: Path | None

    @property
    def is_table(self) -> bool:
        return not (self.metadata or self.tars or self.folder)


def source_name(config: DataSource) -> str:
    alone = config.instance_data_dir, config.prompt_file
    others = [name for name in (config.dataset_name, config.jsonl_for_train, *alone) if name]
    if len(others) > 1 or (any(alone) and config.train_data_dir):
        raise ShardtrainError(
            "give only one of --train_data_dir, --dataset_name, --jsonl_for_train, "
            "--instance_data_dir and --prompt_file"
        )
    name = next(iter(others), config.train_data_dir)
    if name and config.datasets:
        raise ShardtrainError(f"{name} is given beside `datasets`: make it one of them")
    if not (name or config.datasets):
        raise ShardtrainError("no training data: pass --train_data_dir or --dataset_name")
    return name or "`datasets`"


def find_source(config: TrainConfig, fields: Fields, passed_over: PassedOver) -> Found:
    name = source_name(config)
    path = Path(name)
    excluded = (config.output_dir, config.class_data_dir, *(field.folder for field in extra_pictures(fields)))
    # A local folder of images is read here even when it is given as a data set, as the stock scripts allow.
    if not config.dataset_name and not path.exists():
        raise ShardtrainError(f"the training data {path} does not exist")
    folder = path / "train" if (path / "train").is_dir() else path
    metadata = _metadata_file(path) or _array_of_rows(path, config, fields)
    tars = [] if metadata else _tars(folder, excluded, passed_over, name_test(fields))
    is_folder = path.is_dir() and not (metadata or tars or is_table(path, config))
    if folder != path and (tars or is_folder or (metadata and metadata.parent == folder)):
        note_neighbours(path, folder, excluded, passed_over)
    return Found(name, metadata, tars, folder if is_folder else None)


def outline(config: TrainConfig, fields: Fields) -> object:
    """Return what differs between two nodes' copies of a source, if one is incomplete."""
    found = find_source(config, fields, PassedOver())
    if found.folder:
        return len(folder_files(found.folder, config, fields, PassedOver())[2])
    return [path.stat().st_size for path in ([found.metadata] if found.metadata else found.tars)]


def _metadata_file(source: Path) -> Path | None:
    if source.is_file():
        return None if source.name.lower().endswith((".parquet", *TAR_SUFFIXES)) else source
    for folder in filter(Path.is_dir, (source, source / "train")):
        found = [path for path in entries_of(folder) if path.name.lower() in METADATA_NAMES]
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise ShardtrainError(f"{folder} has {names}: choose one with --jsonl_for_train")
        if found:
            return found[0]
    return None


def _array_of_rows(source: Path, config: TrainConfig, fields: Fields) -> Path | None:
    paths = (path for folder in filter(Path.is_dir, (source, source / "train")) for path in entries_of(folder))
    path = next((path for path in paths if path.name.lower() == ARRAY_NAME and path.is_file()), None)
    return path if path and config.reading_version > 1 and holds_rows(path, fields) else None


def metadata_roots(metadata: Path, source: Path, config: TrainConfig) -> tuple[Path, ...]:
    """Return what the paths in a metadata file may be relative to, the likeliest first."""
    roots: list[str | Path | None]
    if source.is_dir():
        roots = [metadata.parent, source, config.train_data_dir]
    else:
        # The stock Flux script takes them from the working directory.
        roots = [config.train_data_dir if config.train_data_dir != str(source) else None, metadata.parent, "."]
    return tuple(dict.fromkeys(Path(root) for root in roots if root))


def _tars(source: Path, excluded: Iterable[str | None], passed_over: PassedOver, is_wanted: NameTest) -> list[Path]:
    entries = entries_of(source) if source.is_dir() else [source] if source.is_file() else []
    tars = [path for path in entries if path.name.lower().endswith(TAR_SUFFIXES) and path.name[0] != "."]
    others = data_files(source, (*excluded, *tars), passed_over, is_wanted) if tars and source.is_dir() else []
    if images := list(filter(is_wanted, others)):
        raise ShardtrainError(
            f"{source} has both archives ({tars[0].name}) and images ({images[0]}): "
            "move out what is not to be trained on"
        )
    return tars
