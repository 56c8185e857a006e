"""This package reads each kind of source, and tells which kind the user means."""

from collections.abc import Iterable
from pathlib import Path

from shardtrain.config.schema import DataSource, TrainConfig
from shardtrain.data.fields import Fields, extra_pictures
from shardtrain.data.samples import Listing, NameTest, PassedOver, name_test
from shardtrain.data.sources.folders import (
    data_files,
    entries_of,
    list_folder,
    note_neighbours,
    with_pictures_from,
)
from shardtrain.data.sources.metadata import METADATA_NAMES, list_metadata
from shardtrain.data.sources.tables import is_table, list_table
from shardtrain.data.sources.tars import TAR_SUFFIXES, list_tars
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log


def source_name(config: DataSource) -> str:
    others = [name for name in (config.dataset_name, config.jsonl_for_train, config.instance_data_dir) if name]
    if len(others) > 1 or (config.instance_data_dir and config.train_data_dir):
        raise ShardtrainError(
            "give only one of --train_data_dir, --dataset_name, --jsonl_for_train and --instance_data_dir"
        )
    if not (name := next(iter(others), config.train_data_dir)):
        raise ShardtrainError("no training data: pass --train_data_dir or --dataset_name")
    return name


def list_samples(config: TrainConfig, fields: Fields, pool: RankPool) -> Listing:
    """List the samples of whatever source the settings name. Every rank must call this."""
    name = source_name(config)
    path, passed_over = Path(name), PassedOver()
    excluded = (config.output_dir, config.class_data_dir, *(field.folder for field in extra_pictures(fields)))
    # A local folder of images is read here even when it is given as a data set, as the stock scripts allow.
    with pool.together():
        if not config.dataset_name and not path.exists():
            raise ShardtrainError(f"the training data {path} does not exist")
        folder = path / "train" if (path / "train").is_dir() else path
        metadata = _metadata_file(path)
        tars = [] if metadata else _tars(folder, excluded, passed_over, name_test(fields))
        is_folder = path.is_dir() and not (metadata or tars or is_table(path, config))
        if folder != path and (tars or is_folder or (metadata and metadata.parent == folder)):
            note_neighbours(path, folder, excluded, passed_over)
    pool.require_same((metadata is None, len(tars), is_folder), name)

    if (tars or is_folder) and config.train_data_dir not in (None, name):
        log.warning(f"--train_data_dir has no effect, since {name} holds its own images")

    if tars:
        listing = list_tars(tars, config, fields, pool, passed_over)
    elif is_folder:
        listing = list_folder(folder, config, fields, pool, passed_over)
    else:
        with pool.together():
            if metadata:
                listing = list_metadata(metadata, _roots(metadata, path, config), config, fields)
            else:
                listing = list_table(name, config, fields, passed_over)
    passed_over.report(name)
    with pool.together():
        for field in extra_pictures(fields):
            if field.folder and not is_folder:
                listing = with_pictures_from(Path(field.folder), field, listing)
    return listing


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


def _roots(metadata: Path, source: Path, config: TrainConfig) -> tuple[Path, ...]:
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
