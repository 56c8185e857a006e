"""Data sets of the `datasets` library: on the Hub, in Parquet files, or from `save_to_disk`."""

from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.samples import BadPicture, Listing, Needs, Picture, PictureFile, Sample
from shardtrain.data.sources.columns import as_captions, find_columns
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import stamp


class _Column:
    def __init__(self, dataset: Any, name: str) -> None:
        self.name = name
        self.cells = dataset.select_columns([name])
        self.stamp = "|".join(
            stamp(Path(file["filename"])) for file in dataset.cache_files[:1] + dataset.cache_files[-1:]
        )


class TableCell(NamedTuple):
    column: _Column
    row: int

    @property
    def name(self) -> str:
        return self.column.name

    def stamp(self) -> str:
        return f"{self.column.stamp}|{self.name}|{self.row}"

    def open(self) -> Path | bytes:
        cell = self.column.cells[self.row][self.name]
        if isinstance(cell, dict):
            cell = cell["bytes"] or (cell["path"] and PictureFile((Path(),), cell["path"]).open())
        if not isinstance(cell, bytes | Path):
            raise BadPicture("is empty")
        return cell


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def list_table(name: str, config: TrainConfig, needs: Needs) -> Listing:
    try:
        import datasets
    except ImportError as error:
        raise ShardtrainError(f"reading {name} needs the datasets library: pip install datasets") from error
    dataset = _load(datasets, name, config)
    columns = find_columns(dataset.column_names, name, config, needs)
    path = Path(name)
    roots = (Path(config.train_data_dir or (path.parent if path.is_file() else path)), Path())

    def pictures(column: str | None) -> list[Picture | None]:
        if column is None:
            return [None] * len(dataset)
        feature = dataset.features[column]
        if getattr(feature, "dtype", None) in ("string", "large_string"):
            return [PictureFile(roots, text) if text else None for text in dataset[column][:]]
        encoded = (
            dataset.cast_column(column, datasets.Image(decode=False))
            if isinstance(feature, datasets.Image)
            else dataset
        )
        cells = _Column(encoded, column)
        return [TableCell(cells, row) for row in range(len(dataset))]

    captions = dataset[columns.caption][:] if columns.caption else [None] * len(dataset)
    listing = Listing()
    for row, (image, conditioning, caption) in enumerate(
        zip(pictures(columns.image), pictures(columns.conditioning), captions, strict=True), start=1
    ):
        try:
            listing.samples.append(Sample(name, row, image, conditioning, as_captions(caption)))
        except ValueError as error:
            listing.problems.append(f"{name}, row {row}: {error}")
    return listing


def _load(datasets: Any, name: str, config: TrainConfig) -> Any:
    datasets.disable_progress_bars()
    path = Path(name)
    try:
        if is_saved_dataset(path):
            loaded = datasets.load_from_disk(name)
        elif path.is_file():
            loaded = datasets.load_dataset("parquet", data_files=name, cache_dir=config.cache_dir)
        else:
            loaded = datasets.load_dataset(name, config.dataset_config_name, cache_dir=config.cache_dir)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise ShardtrainError(f"the data set {name} cannot be loaded: {error}") from error
    if isinstance(loaded, datasets.Dataset):
        return loaded
    if "train" not in loaded:
        raise ShardtrainError(f'the data set {name} has no "train" split, only {", ".join(loaded)}')
    return loaded["train"]
