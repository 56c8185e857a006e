"""The kinds of place that samples come from, and telling which one the user means."""

from functools import partial
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.data.samples import Listing, Needs
from shardtrain.data.sources.folders import list_folder, with_conditioning
from shardtrain.data.sources.metadata import METADATA_NAMES, list_metadata
from shardtrain.data.sources.tables import is_saved_dataset, list_table
from shardtrain.data.sources.tars import list_tar
from shardtrain.data.workers import Workers
from shardtrain.runtime.errors import ShardtrainError

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def source_name(config: TrainConfig) -> str:
    others = [name for name in (config.dataset_name, config.jsonl_for_train, config.instance_data_dir) if name]
    if len(others) > 1 or (config.instance_data_dir and config.train_data_dir):
        raise ShardtrainError(
            "give only one of --train_data_dir, --dataset_name, --jsonl_for_train and --instance_data_dir"
        )
    if not (name := next(iter(others), config.train_data_dir)):
        raise ShardtrainError("no training data: pass --train_data_dir or --dataset_name")
    return name


def list_samples(config: TrainConfig, needs: Needs, workers: Workers) -> Listing:
    """A collective."""
    name = source_name(config)
    with workers.together():
        tars = [] if config.dataset_name else _tars(Path(name))
        listing = Listing() if tars else _list_source(name, config, needs)
    for part in workers.map(partial(list_tar, config=config, needs=needs), tars, "indexing shards"):
        listing.samples += part.samples
        listing.problems += part.problems
    return listing


def _list_source(name: str, config: TrainConfig, needs: Needs) -> Listing:
    path = Path(name)
    if not config.dataset_name and not path.exists():
        raise ShardtrainError(f"the training data {path} does not exist")
    # A local folder of images is read here even when it is given as a data set, as the stock scripts allow.
    metadata = path if path.is_file() and path.suffix != ".parquet" else _metadata_file(path)
    if metadata:
        roots = (
            metadata.parent,
            *(Path(root) for root in (config.train_data_dir, name, ".") if root and Path(root).is_dir()),
        )
        listing = list_metadata(metadata, tuple(dict.fromkeys(roots[:-1] if path.is_dir() else roots)), config, needs)
    elif config.dataset_name or path.is_file() or is_saved_dataset(path) or any(path.glob("*.parquet")):
        listing = list_table(name, config, needs)
    else:
        return list_folder(path / "train" if (path / "train").is_dir() else path, config, needs)
    if config.conditioning_data_dir and needs.conditioning:
        return with_conditioning(listing, Path(config.conditioning_data_dir))
    return listing


def _metadata_file(root: Path) -> Path | None:
    for folder in (root, root / "train"):
        found = (
            sorted(path for path in folder.iterdir() if path.name.lower() in METADATA_NAMES) if folder.is_dir() else []
        )
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise ShardtrainError(f"{folder} has {names}: choose one with --jsonl_for_train")
        if found:
            return found[0]
    return None


def _tars(path: Path) -> list[Path]:
    if path.is_dir():
        if _metadata_file(path):
            return []
        folder = path / "train" if (path / "train").is_dir() else path
        return sorted(
            entry for entry in folder.iterdir() if entry.name.endswith(_TAR_SUFFIXES) and entry.name[0] != "."
        )
    return [path] if path.name.endswith(_TAR_SUFFIXES) else []
