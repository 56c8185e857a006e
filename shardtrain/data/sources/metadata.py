"""Metadata files, in JSON, JSON Lines and CSV."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Field, Fields, MaskField, PictureField, ReferenceField, image_column
from shardtrain.data.samples import Entry, PictureFile, Sample, name_test
from shardtrain.data.sources.captions import ENCODING_ADVICE, TextLines, as_captions
from shardtrain.data.sources.columns import find_columns, matches, normalized
from shardtrain.data.sources.csv_rows import Rows, csv_rows
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_at_most
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import log
from shardtrain.utils.text import decode_text

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "train.jsonl")
# Other tools keep other things under this name, so it counts only if it is an array of rows that name images.
ARRAY_NAME = "metadata.json"
# An array is read whole, and JSON Lines are not.
_MAX_ARRAY_BYTES = 256 << 20
_VALUE_START = re.compile(r"[^\s,]")

# Stands for the value of a key that a row has twice. That matters only in a column that is used.
_TWICE = object()


def list_metadata(path: Path, roots: tuple[Path, ...], config: TrainConfig, fields: Fields) -> Iterator[Entry]:
    origin, is_picture = str(path), name_test(fields)

    def has_lost_backslash(value: object) -> bool:
        r"""Spot a path like "images\frog.png", in which JSON reads a form feed, unless a file has that very name."""
        is_odd = isinstance(value, str) and not value.isprintable() and " " not in value and is_picture(value)
        return is_odd and (config.reading_version == 1 or not any(os.path.lexists(f"{root}/{value}") for root in roots))

    if path.suffix.lower() in (".csv", ".tsv"):
        headers, rows = csv_rows(origin, TextLines(path, config), fields)
    else:
        lines = _elements(path, config) if _is_array(path) else TextLines(path, config)
        headers, rows = _json_keys(lines), _json_rows(origin, lines, has_lost_backslash)
    if (first := next(rows, None)) is None:
        raise ShardtrainError(f"{origin}: the file has no rows of data")
    _warn_of_unread_masks(path.parent / "masks", headers, fields)

    def cell(row: dict[str, Any], column: str) -> object:
        if (value := row.get(column)) is _TWICE:
            raise ValueError(f'"{column}" is given twice')
        return value

    def picture(value: object) -> PictureFile | None:
        if value is not None and not isinstance(value, str):
            raise ValueError(f"expected the path of an image, not {str(value)[:60]}")
        return PictureFile(roots, value.strip()) if value and value.strip() else None

    def pictures(value: object) -> list[PictureFile]:
        return list(filter(None, map(picture, value if isinstance(value, list) else [value])))

    def reader_of(field: Field) -> Callable[[object], Any]:
        if isinstance(field, PictureField):
            return pictures if isinstance(field, ReferenceField) else picture
        return as_captions

    readers: list[tuple[str, str, Callable[[object], Any]]] = []
    for found in chain([first], rows):
        note_progress()
        if isinstance(found, str):
            yield found
            continue
        readers = readers or [
            (f.name, header, reader_of(f)) for f, header in find_columns(headers, origin, fields).items()
        ]
        number, row = found
        try:
            yield Sample(origin, number, {name: read(cell(row, header)) for name, header, read in readers})
        except ValueError as error:
            yield f"{origin}, row {number}: {error}"


def holds_rows(path: Path, fields: Fields) -> bool:
    """Say whether a JSON file starts as an array of rows that have the images' column."""
    return _is_array(path) and bool(matches(re.findall(r'"([^"]+)"\s*:', _opening(path)), image_column(fields)))


def _is_array(path: Path) -> bool:
    return _opening(path).lstrip().startswith("[")


def _opening(path: Path) -> str:
    """Return the ASCII characters at the start of a file, which are the same in every encoding of Unicode."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 16).decode("ascii", "ignore").replace("\0", "")
    return ""


def _elements(path: Path, config: TrainConfig) -> list[str]:
    """Return the text of each element of an array, which is then read as a line of JSON Lines is."""
    content = read_at_most(path, _MAX_ARRAY_BYTES, "a JSON array. Write one object a line instead, as JSON Lines")
    text = decode_text(content, path, config.metadata_encoding, advice=ENCODING_ADVICE).rstrip()
    decoder, elements, at = json.JSONDecoder(strict=False, parse_int=str), [], text.index("[") + 1
    try:
        while (start := _VALUE_START.search(text, at)) and start[0] != "]":
            at = decoder.raw_decode(text, start.start())[1]
            elements.append(text[start.start() : at])
    except (ValueError, RecursionError) as error:
        raise ShardtrainError(f"{path}: not valid JSON ({error})") from error
    if not start or start.end() < len(text):
        raise ShardtrainError(f"{path}: not valid JSON (its array does not end where the file does)")
    return elements


def _warn_of_unread_masks(folder: Path, headers: list[str], fields: Fields) -> None:
    for field in fields:
        is_unnamed = isinstance(field, MaskField) and field.is_optional and not matches(headers, field.column)
        if is_unnamed and folder.is_dir():
            log.warning(f"{folder} is not read, since no column names its files. Pass it as --mask_data_dir.")


def _json_keys(lines: Iterable[str]) -> list[str]:
    """Return the keys of all rows, since any row may be the first to have one."""
    keys: dict[str, Any] = {}
    decoder = json.JSONDecoder(strict=False)
    for line in lines:
        note_progress()
        with suppress(ValueError, RecursionError):
            if isinstance(row := decoder.decode(line.strip()), dict):
                keys |= row
    return list(dict.fromkeys(map(normalized, keys)))


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        name = normalized(key)
        record[name] = _TWICE if record.get(name, value) != value else value
    return record


def _json_rows(origin: str, lines: Iterable[str], has_lost_backslash: Callable[[object], bool]) -> Rows:
    # Numbers stay as they were written: they can only be captions or names.
    decoder = json.JSONDecoder(
        object_pairs_hook=_record, parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False
    )
    texts = ((number, text) for number, line in enumerate(lines, start=1) if (text := line.strip()))
    for earlier, (number, text) in enumerate(texts):
        if not earlier and text == "{":
            raise ShardtrainError(
                f"{origin}: this is one JSON object. Write an array of rows, or one object a line as JSON Lines."
            )
        try:
            row = decoder.decode(text)
        except (ValueError, RecursionError) as error:
            yield f"{origin}, row {number}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')})"
            continue
        if not isinstance(row, dict):
            yield f"{origin}, row {number}: expected a JSON object"
        elif any(map(has_lost_backslash, row.values())):
            yield f"{origin}, row {number}: JSON needs the backslashes of a path doubled, or use /"
        else:
            yield number, row
