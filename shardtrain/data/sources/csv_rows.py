"""CSV as spreadsheets and pandas write it. Rows are numbered as a spreadsheet shows them."""

import ast
import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from shardtrain.data.fields import Column, Fields, has_blank_image, image_column, texts_to_read
from shardtrain.data.samples import NameTest, name_test
from shardtrain.data.sources.columns import matches, normalized
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.text import MAX_LINE_CHARACTERS

# Each is a row with its number, or what is wrong with it.
Rows = Iterator[tuple[int, dict[str, Any]] | str]

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[\s,]*)+\]")


def csv_rows(origin: str, lines: Iterable[str], fields: Fields) -> tuple[list[str], Rows]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    is_picture = name_test(fields)
    delimiter, first = _find_header(origin, lines, _key_column(fields), is_picture)
    reader = csv.reader(islice(lines, first, None), delimiter=delimiter, skipinitialspace=True)
    headers = [normalized(cell) for cell in next(reader)]
    while not headers[-1]:
        headers.pop()

    def rows() -> Rows:
        number = first + 1
        try:
            for cells in reader:
                number += 1
                cells = [cell.strip() for cell in cells]
                if not any(cells) or _repeats_header(headers, cells):
                    continue
                if any(_swallows_rows(cell, delimiter, is_picture) for cell in cells if "\n" in cell):
                    yield f"{origin}, row {number}: a double quote is opened and not closed"
                elif any(cells[len(headers) :]):
                    yield (
                        f"{origin}, row {number}: more cells than the header has. "
                        f"Put a caption that contains {delimiter!r} in double quotes."
                    )
                else:
                    yield number, dict(zip(headers, map(_value, cells), strict=False))
        except csv.Error as error:
            raise ShardtrainError(f"{origin}, row {number + 1}: {error}. Is a double quote not closed?") from error

    return headers, rows()


def _value(cell: str) -> str | list[str] | None:
    """Parse a cell. pandas and `datasets` write a list of captions as Python or NumPy prints it."""
    if cell.startswith("[") and _LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError):
            texts = [ast.literal_eval(text) for text in _QUOTED.findall(cell)]
            # JSON spells an emoji as two escapes.
            return [text.encode("utf-16", "surrogatepass").decode("utf-16") for text in texts]
    return cell or None


def _repeats_header(headers: list[str], cells: list[str]) -> bool:
    """Say whether a row repeats the header, as files that were joined do at each seam."""
    return len(cells) >= len(headers) and all(
        header == normalized(cell) for header, cell in zip(headers, cells, strict=False)
    )


def _swallows_rows(cell: str, delimiter: str, is_picture: NameTest) -> bool:
    """Say whether the later lines of a cell name images, which those of a caption would not."""
    return any(is_picture(field.strip(' "')) for line in cell.split("\n")[1:] for field in line.split(delimiter))


def _find_header(origin: str, lines: Iterable[str], image: Column, is_picture: NameTest) -> tuple[str, int]:
    """Return the delimiter, and the index of the line that names the image column."""

    def candidates() -> Iterator[tuple[int, str, int]]:
        for index, line in islice(((i, line) for i, line in enumerate(lines) if line.strip()), _ROWS_ABOVE_HEADER):
            for delimiter in _DELIMITERS:
                cells = [*filter(None, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))]
                if any(is_picture(cell.strip()) for cell in cells):
                    return  # The data has begun, and a caption "image" is not a header.
                if matches(cells, image):
                    yield len(cells), delimiter, index

    # The widest, since a title may be just "Image".
    if best := max(candidates(), key=lambda candidate: candidate[0], default=None):
        return best[1:]
    start = next((line.strip()[:80] for line in lines if line.strip()), "")
    raise ShardtrainError(
        f'{origin}: no header row with a column "{image.header}" or "file_name". '
        + (f'The file starts with "{start}". ' if start else "The file is empty. ")
        + "Add a header, or name the column with --image_column."
    )


def _key_column(fields: Fields) -> Column:
    """Return the column by which the header row is known: the images', or the captions' if there may be none."""
    image, may_lack = image_column(fields), has_blank_image(fields)
    names = [name for field in texts_to_read(fields) for name in (normalized(field.column.header), *field.column.usual)]
    return image._replace(usual=(*image.usual, *names)) if may_lack else image
