"""Data sets of the `datasets` library: on the Hub, in Parquet files, or from `save_to_disk`."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.cache.folders import claim
from shardtrain.cache.kinds import TABLE_PREFIX
from shardtrain.config.schema import TrainConfig
from shardtrain.data.digests import digest
from shardtrain.data.fields import Field, Fields, PictureField, ReferenceField
from shardtrain.data.samples import BadPicture, Entry, PassedOver, Picture, PictureFile, Sample
from shardtrain.data.sources.captions import as_captions
from shardtrain.data.sources.columns import find_columns
from shardtrain.data.sources.folders import data_files, images_among
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import refuse_lfs_pointer
from shardtrain.utils.heartbeat import grace_period, note_progress
from shardtrain.utils.log import log
from shardtrain.utils.stamps import file_stamp

_ROWS_AT_ONCE = 8192
_TABLE_NAME = re.compile(r"(^|[/._-])(train|data|metadata)[/._0-9-]")


class TableColumn:
    """A column of encoded images, which stay in the memory-mapped table."""

    def __init__(self, dataset: Any, name: str, origin: str) -> None:
        self.name, self.origin = name, origin
        self._cells = dataset.select_columns([name]).with_format("arrow")
        tables = [row[0] for row in getattr(dataset.data, "blocks", [[dataset.data]])]
        self._ends = list(accumulate(map(len, tables)))
        self._files = [(Path(table.path), Path(table.path).stat()) for table in tables]
        self.stamp = digest("|".join(file_stamp(path) for path, _ in self._files))

    def read(self, row: int, item: int) -> bytes:
        path, then = self._files[bisect_right(self._ends, row)]
        # Reading a mapped file that was cut short kills the process. One that was deleted or replaced stays readable.
        with suppress(OSError):
            now = path.stat()
            if now.st_ino == then.st_ino and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                raise BadPicture(f"is in a file that was rewritten ({path})")
        try:
            cells = self._cells[row][self.name]
            cells.validate(full=True)
            cell = cells[0].as_py()
        except (ValueError, IndexError) as error:
            raise BadPicture(f"cannot be read ({path}: {error})") from error
        cell = cell[item] if isinstance(cell, list) else cell
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


class TableCell(NamedTuple):
    column: TableColumn
    row: int
    # Its place in the cell, if that is a list.
    item: int = 0

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def place(self) -> str:
        return f"{self.column.origin}, row {self.row + 1}"

    def stamp(self) -> str:
        return f"{self.column.stamp}|{self.name}|{self.row}{f'|{self.item}' if self.item else ''}"

    def read(self, most: int = -1) -> bytes:
        return self.column.read(self.row, self.item)


def is_table(folder: Path, config: TrainConfig) -> bool:
    if _is_saved(folder):
        return True
    # A copy of a Hub repository may keep its files anywhere, but searching a folder of images takes long.
    places = ("**/",) if config.dataset_name else ("", "train/", "data/")
    tables = [path for place in places for path in _visible(folder, f"{place}*.parquet") if not _is_index(path)]
    if not tables:
        return False
    # These are the signs by which `datasets` itself takes the tables, and not the more numerous images, for the data.
    is_named = any(_TABLE_NAME.search(path.relative_to(folder).as_posix()) for path in tables)
    if is_named or (folder / "README.md").is_file():
        return True
    return len(images_among(data_files(folder, (config.output_dir,), PassedOver()))) <= len(tables)


def _is_index(table: Path) -> bool:
    """Recognise the 00000.parquet in which img2dataset lists the addresses of the images in 00000/."""
    return table.stem.isdigit() and table.with_suffix("").is_dir()


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if "/." not in f"/{path.relative_to(folder).as_posix()}")


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def picture_columns(dataset: Any, name: str, fields: Fields) -> dict[str, TableColumn]:
    columns = find_columns(dataset.column_names, name, fields)
    return {f.name: TableColumn(dataset, header, name) for f, header in columns.items() if isinstance(f, PictureField)}


def list_table(dataset: Any, name: str, config: TrainConfig, fields: Fields) -> Iterator[Entry]:
    columns, stored = find_columns(dataset.column_names, name, fields), picture_columns(dataset, name, fields)
    path = Path(name)
    roots = (path.parent if path.is_file() else path, Path())
    if config.train_data_dir and config.train_data_dir != name:
        roots = (Path(config.train_data_dir), Path())
    for first in range(0, len(dataset), _ROWS_AT_ONCE):
        note_progress()
        table = dataset.with_format("arrow")[first : first + _ROWS_AT_ONCE]
        pictures = {f.name: _pictures(table, first, f, stored[f.name], roots) for f in columns if f.name in stored}
        texts = {f.name: _captions(table[c], dataset.features[c]) for f, c in columns.items() if f.name not in stored}
        for row in range(len(table)):
            try:
                values: dict[str, Any] = {field: cells[row] for field, cells in pictures.items()}
                values |= {field: as_captions(cells[row]) for field, cells in texts.items()}
                yield Sample(name, first + row + 1, values)
            except ValueError as error:
                yield f"{name}, row {first + row + 1}: {error}"


def _pictures(table: Any, first: int, field: Field, column: TableColumn, roots: tuple[Path, ...]) -> list[Any]:
    """Return each row's picture, or its list of references. A cell holds bytes, a path, or both in a struct."""
    from pyarrow import compute

    values, counts = table[column.name], [1] * len(table)
    if is_list := isinstance(field, ReferenceField) and hasattr(values.type, "value_field"):
        values, counts = compute.list_flatten(values), compute.list_value_length(values).fill_null(0).to_pylist()
    parts = {"path" if "string" in str(values.type) else "bytes" if "binary" in str(values.type) else "": values}
    if str(values.type).startswith("struct"):
        parts = {each.name: part for each, part in zip(values.type, values.flatten(), strict=True)}
    elif values.type.num_fields:
        parts = {}
    if not parts.keys() & {"bytes", "path"}:
        raise ShardtrainError(
            f'{column.origin}: the column "{column.name}" holds {values.type}, not images or their paths'
        )
    embedded = parts["bytes"].is_valid().to_pylist() if "bytes" in parts else [False] * len(values)
    paths = parts["path"].to_pylist() if "path" in parts else [None] * len(values)
    places = ((row, item) for row, count in enumerate(counts, first) for item in range(count))
    found: Iterator[Picture | None] = (
        TableCell(column, *place) if is_embedded else PictureFile(roots, path) if path else None
        for place, is_embedded, path in zip(places, embedded, paths, strict=True)
    )
    return [list(filter(None, islice(found, count))) for count in counts] if is_list else list(found)


def _captions(cells: Any, feature: Any) -> list[Any]:
    values = cells.to_pylist()
    # A class label is stored as a number, and means its name.
    if not (names := getattr(getattr(feature, "feature", feature), "names", None)):
        return values

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(named, value))
        return names[value] if value is not None and 0 <= value < len(names) else None

    return list(map(named, values))


@grace_period()
def load_table(name: str, config: TrainConfig, passed_over: PassedOver) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ShardtrainError(f"reading {name} needs the datasets library: pip install datasets") from error
    datasets.disable_progress_bars()
    path = Path(name)
    # A table in memory has no files, by which its images are remembered.
    options: dict[str, Any] = {"cache_dir": config.cache_dir, "keep_in_memory": False}
    files = [path] if path.is_file() else _visible(path, "**/*.arrow" if _is_saved(path) else "**/*.parquet")
    if files and not _is_saved(path):
        # `datasets` knows its converted copy by modification times, and would serve it for files that have changed.
        cache = Path(config.cache_dir or datasets.config.HF_DATASETS_CACHE)
        copy = cache / f"{TABLE_PREFIX}{digest('|'.join(map(file_stamp, files)))}"
        options["cache_dir"] = str(claim(copy.expanduser(), f"the copy of {path.absolute()}"))
    try:
        if _is_saved(path):
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        elif path.is_file():
            loaded = datasets.Dataset.from_parquet(name, **options)
        elif name.startswith((".", "/", "~")) and not path.exists():
            raise FileNotFoundError("no such file or folder")
        else:
            loaded = datasets.load_dataset(name, config.dataset_config_name, **options)
    except Exception as error:  # Arrow, YAML and the Hub's client each have errors of their own.
        for file in files:
            refuse_lfs_pointer(file)
        raise ShardtrainError(f"the data set {name} cannot be loaded: {error.__cause__ or error}") from error
    if isinstance(loaded, datasets.Dataset):
        if config.dataset_split_name:
            log.warning(f"--dataset_split_name has no effect, since {name} has no splits")
        return loaded
    # The sample of Pick-a-Pic in diffusers' DPO commands has only this other split.
    wanted = config.dataset_split_name or ("validation" if [*loaded] == ["validation"] else "train")
    if wanted not in loaded:
        raise ShardtrainError(
            f'the data set {name} has no "{wanted}" split, only {", ".join(loaded)}. See --dataset_split_name.'
        )
    for split in loaded:
        if split != wanted:
            passed_over.add(f'splits other than "{wanted}"', split)
    return loaded[wanted]
