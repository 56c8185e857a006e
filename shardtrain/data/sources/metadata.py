"""Metadata files: JSON Lines and CSV."""

import csv
import json
from itertools import islice
from pathlib import Path
from typing import Any

from shardtrain.config.schema import TrainConfig
from shardtrain.data.samples import IMAGE_SUFFIXES, Listing, Needs, PictureFile, Sample
from shardtrain.data.sources.columns import as_captions, find_columns, matches, normalized
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.text import MAX_LINE_CHARACTERS, read_lines

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "train.jsonl")
_ROWS_ABOVE_HEADER = 20

Rows = list[tuple[int, dict[str, Any]]]


def read_text(path: Path, config: TrainConfig) -> list[str]:
    return read_lines(path, config.metadata_encoding, advice="save it as UTF-8, or pass --metadata_encoding")


def list_metadata(path: Path, roots: tuple[Path, ...], config: TrainConfig, needs: Needs) -> Listing:
    listing, origin = Listing(), str(path)
    lines = read_text(path, config)
    if path.suffix.lower() in (".csv", ".tsv"):
        headers, rows = _csv_rows(origin, lines, config, listing.problems)
    else:
        rows = _json_rows(origin, lines, listing.problems)
        headers = list(dict.fromkeys(key for _, row in rows for key in row))
    if not rows:
        return listing
    columns = find_columns(headers, origin, config, needs)

    def picture(value: object) -> PictureFile | None:
        if value is not None and not isinstance(value, str):
            raise ValueError(f"expected the path of an image, not {json.dumps(value)[:60]}")
        return PictureFile(roots, value.strip()) if value and value.strip() else None

    for number, row in rows:
        image, conditioning, caption = (row.get(column) if column else None for column in columns)
        try:
            listing.samples.append(Sample(origin, number, picture(image), picture(conditioning), as_captions(caption)))
        except ValueError as error:
            listing.problems.append(f"{origin}, row {number}: {error}")
    return listing


def _json_rows(origin: str, lines: list[str], problems: list[str]) -> Rows:
    # Numbers stay as they were written: they can only be captions or names.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)
    rows: Rows = []
    for number, line in enumerate(lines, start=1):
        if not (text := line.strip()):
            continue
        if not rows and text.startswith("["):
            raise ShardtrainError(
                f"{origin}: this is a JSON list. Write one object a line, with no brackets around them."
            )
        try:
            row = decoder.decode(text)
        except (ValueError, RecursionError) as error:
            problems.append(f"{origin}, row {number}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")
            continue
        if not isinstance(row, dict):
            problems.append(f"{origin}, row {number}: expected a JSON object")
        else:
            rows.append((number, {normalized(key): value for key, value in row.items()}))
    return rows


def _csv_rows(origin: str, lines: list[str], config: TrainConfig, problems: list[str]) -> tuple[list[str], Rows]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    delimiter, first = _find_header(origin, lines, config)
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    headers = [normalized(cell) for cell in next(reader)]
    while not headers[-1]:
        headers.pop()
    rows = []
    number = first + 1
    try:
        for cells in reader:
            number += 1
            cells = [cell.strip() for cell in cells]
            if not any(cells) or (
                normalized(cells[0]) == headers[0] and [*map(normalized, cells)][: len(headers)] == headers
            ):
                continue
            if any(cells[len(headers) :]):
                problems.append(
                    f"{origin}, row {number}: more cells than the header has. "
                    f"Put a caption that contains {delimiter!r} in double quotes."
                )
            elif any(_swallows_rows(cell, delimiter) for cell in cells):
                problems.append(f"{origin}, row {number}: a double quote is opened and not closed")
            else:
                rows.append((number, {name: cell or None for name, cell in zip(headers, cells, strict=False)}))
    except csv.Error as error:
        raise ShardtrainError(f"{origin}, row {number + 1}: {error}. Is a double quote not closed?") from error
    return headers, rows


def _swallows_rows(cell: str, delimiter: str) -> bool:
    """A caption may have several lines, but not ones that name image files."""
    fields = (field for line in cell.split("\n")[1:] for field in line.split(delimiter))
    return any(Path(field.strip(' "')).suffix.lower() in IMAGE_SUFFIXES for field in fields)


def _find_header(origin: str, lines: list[str], config: TrainConfig) -> tuple[str, int]:
    """The delimiter, and the index of the first line that has the image column."""
    for index, line in islice(((i, line) for i, line in enumerate(lines) if line.strip()), _ROWS_ABOVE_HEADER):
        splits = {
            delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for delimiter in ",;\t|"
        }
        delimiter = max(splits, key=lambda candidate: len(splits[candidate]))
        if matches(splits[delimiter], config, "image_column"):
            return delimiter, index
    start = next((line.strip()[:80] for line in lines if line.strip()), "")
    raise ShardtrainError(
        f'{origin}: no header row with a column "{config.image_column}" or "file_name". The file starts with '
        f'"{start}". Add a header, or name the column with --image_column.'
    )
