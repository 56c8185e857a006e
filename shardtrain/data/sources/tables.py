"""This module reads data sets of the `datasets` library: on the Hub, in Parquet files, or from `save_to_disk`."""

from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import (
    Fields,
    PictureField,
)
from shardtrain.data.samples import Listing, Picture, PictureFile, Sample
from shardtrain.data.scan import digest
from shardtrain.data.sources.captions import as_captions
from shardtrain.data.sources.columns import find_columns
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import stamp
from shardtrain.utils.heartbeat import grace_period, note_progress


class _Column:
    """This is a column of encoded images, which stay in the memory-mapped table."""

    def __init__(self, dataset: Any, name: str) -> None:
        self.name = name
        self.cells = dataset.select_columns([name]).with_format("arrow")
        self.stamp = digest("|".join(stamp(Path(file["filename"])) for file in dataset.cache_files))


class TableCell(NamedTuple):
    column: _Column
    row: int

    @property
    def name(self) -> str:
        return self.column.name

    def stamp(self) -> str:
        return f"{self.column.stamp}|{self.name}|{self.row}"

    def open(self) -> bytes:
        cell = self.column.cells[self.row][self.name][0].as_py()
        return cell["bytes"] if isinstance(cell, dict) else cell


def is_table(folder: Path, config: TrainConfig) -> bool:
    # A copy of a Hub repository may keep its files anywhere, but searching a folder of images takes long.
    places = ("**/",) if config.dataset_name else ("", "train/", "data/")
    return _is_saved(folder) or any(next(folder.glob(f"{place}*.parquet"), None) for place in places)


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def list_table(name: str, config: TrainConfig, fields: Fields) -> Listing:
    dataset = _load(name, config)
    columns = find_columns(dataset.column_names, name, fields)
    path = Path(name)
    roots = (path.parent if path.is_file() else path, Path())
    if config.train_data_dir and config.train_data_dir != name:
        roots = (Path(config.train_data_dir), Path())
    pictures = {f.name: _pictures(dataset, c, roots, name) for f, c in columns.items() if isinstance(f, PictureField)}
    texts = {field.name: _captions(dataset, column) for field, column in columns.items() if field.name not in pictures}
    listing = Listing()
    for row in range(1, len(dataset) + 1):
        note_progress()
        try:
            values: dict[str, Any] = {field: cells[row - 1] for field, cells in pictures.items()}
            values |= {field: as_captions(cells[row - 1]) for field, cells in texts.items()}
            listing.samples.append(Sample(name, row, values))
        except ValueError as error:
            listing.problems.append(f"{name}, row {row}: {error}")
    return listing


def _pictures(dataset: Any, column: str, roots: tuple[Path, ...], origin: str) -> list[Picture | None]:
    """A cell has the image's bytes, or its path, or both in a struct."""
    values = dataset.with_format("arrow")[:][column]
    parts = {"path" if "string" in str(values.type) else "bytes" if "binary" in str(values.type) else "": values}
    if str(values.type).startswith("struct"):
        parts = {field.name: part for field, part in zip(values.type, values.flatten(), strict=True)}
    elif values.type.num_fields:
        parts = {}
    if not parts.keys() & {"bytes", "path"}:
        raise ShardtrainError(f'{origin}: the column "{column}" holds {values.type}, not images or their paths')
    embedded = parts["bytes"].is_valid().to_pylist() if "bytes" in parts else [False] * len(dataset)
    paths = parts["path"].to_pylist() if "path" in parts else [None] * len(dataset)
    cells = _Column(dataset, column)
    return [
        TableCell(cells, row) if is_embedded else PictureFile(roots, path) if path else None
        for row, (is_embedded, path) in enumerate(zip(embedded, paths, strict=True))
    ]


def _captions(dataset: Any, column: str) -> list[Any]:
    values = dataset.with_format("arrow")[:][column].to_pylist()
    # A class label is stored as a number, and means its name.
    if names := getattr(dataset.features[column], "names", None):
        return [None if value is None or value < 0 else names[value] for value in values]
    return values


@grace_period()
def _load(name: str, config: TrainConfig) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ShardtrainError(f"reading {name} needs the datasets library: pip install datasets") from error
    datasets.disable_progress_bars()
    path = Path(name)
    # A table in memory has no files, by which its images are remembered.
    options = {"cache_dir": config.cache_dir, "keep_in_memory": False}
    try:
        if _is_saved(path):
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        elif path.is_file():
            loaded = datasets.Dataset.from_parquet(name, **options)
        elif name.startswith((".", "/", "~")) and not path.exists():
            raise FileNotFoundError("no such file or folder")
        else:
            loaded = datasets.load_dataset(name, config.dataset_config_name, **options)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise ShardtrainError(f"the data set {name} cannot be loaded: {error.__cause__ or error}") from error
    if isinstance(loaded, datasets.Dataset):
        return loaded
    if "train" not in loaded:
        raise ShardtrainError(f'the data set {name} has no "train" split, only {", ".join(loaded)}')
    return loaded["train"]
