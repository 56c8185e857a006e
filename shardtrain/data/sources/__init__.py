"""This package reads each kind of source, and tells which kind the user means."""

from pathlib import Path

from shardtrain.config.schema import DataSource, TrainConfig
from shardtrain.data.fields import Fields, extra_pictures
from shardtrain.data.samples import Listing
from shardtrain.data.sources.folders import files_in, images_among, list_folder, with_pictures_from
from shardtrain.data.sources.metadata import METADATA_NAMES, list_metadata
from shardtrain.data.sources.tables import is_table, list_table
from shardtrain.data.sources.tars import TAR_SUFFIXES, list_tars
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError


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
    path = Path(name)
    # A local folder of images is read here even when it is given as a data set, as the stock scripts allow.
    with pool.together():
        if not config.dataset_name and not path.exists():
            raise ShardtrainError(f"the training data {path} does not exist")
        folder = path / "train" if (path / "train").is_dir() else path
        metadata = _metadata_file(path)
        tars = [] if metadata else _tars(folder, config, fields)
        is_folder = path.is_dir() and not (metadata or is_table(path, config))
    pool.require_same((metadata is None, len(tars), is_folder), name)

    if tars:
        listing = list_tars(tars, config, fields, pool)
    elif is_folder:
        return list_folder(folder, config, fields, pool)
    else:
        with pool.together():
            if metadata:
                listing = list_metadata(metadata, _roots(metadata, path, config), config, fields)
            else:
                listing = list_table(name, config, fields)
    with pool.together():
        for field in extra_pictures(fields):
            if field.folder:
                listing = with_pictures_from(Path(field.folder), field, listing)
    return listing


def _metadata_file(source: Path) -> Path | None:
    if source.is_file():
        return None if source.name.lower().endswith((".parquet", *TAR_SUFFIXES)) else source
    for folder in filter(Path.is_dir, (source, source / "train")):
        found = sorted(path for path in folder.iterdir() if path.name.lower() in METADATA_NAMES)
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


def _tars(source: Path, config: TrainConfig, fields: Fields) -> list[Path]:
    entries = source.iterdir() if source.is_dir() else [source] if source.is_file() else []
    tars = sorted(path for path in entries if path.name.lower().endswith(TAR_SUFFIXES) and path.name[0] != ".")
    others = (config.output_dir, config.class_data_dir, *(field.folder for field in extra_pictures(fields)))
    if tars and source.is_dir() and (images := images_among(files_in(source, others))):
        raise ShardtrainError(
            f"{source} has both archives ({tars[0].name}) and images ({images[0]}): "
            "move out what is not to be trained on"
        )
    return tars
