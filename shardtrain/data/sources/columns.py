"""The columns of a table that hold each field."""

import re
from collections.abc import Iterable
from functools import lru_cache

from shardtrain.data.fields import Column, Field, Fields, picture_fields, texts_to_read
from shardtrain.utils.errors import ShardtrainError


@lru_cache(1024)
def normalized(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def matches(headers: Iterable[str], column: Column) -> list[str]:
    """Return the headers that could be the column, of the most exact kind that there is."""
    wanted, headers = normalized(column.header), list(headers)
    for names in ((wanted,), (f"{wanted}_file_name",), () if column.is_named else column.usual):
        if found := [header for header in headers if normalized(header) in names]:
            return found
    return []


def find_columns(headers: list[str], origin: str, fields: Fields) -> dict[Field, str]:
    """Return the header of each field that the table supplies."""
    wanted: dict[Field, bool] = {
        field: not (field.folder or field.is_optional or field.is_blank) for field in picture_fields(fields)
    }
    wanted |= {field: field.default is None for field in texts_to_read(fields)}
    columns: dict[Field, str] = {}
    for field, is_required in wanted.items():
        column = field.column
        if column.needed_with and column.needed_with != next(iter(columns.values()), None):
            continue
        if len(found := matches(headers, column)) > 1:
            raise ShardtrainError(
                f"{origin}: --{column.flag} could mean any of the columns {found}: name one, or rename the others"
            )
        if found:
            columns[field] = found[0]
        elif column.needed_with:
            raise ShardtrainError(f'{origin}: the column "{column.needed_with}" needs "{column.header}" beside it')
        elif is_required or column.is_named:
            raise ShardtrainError(
                f'{origin}: no column "{column.header}" among {", ".join(filter(None, headers))}. '
                f"Name the right one with --{column.flag}."
            )
    return columns
