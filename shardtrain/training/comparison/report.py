"""What `shardtrain sample` ends with: the sheet, the table of scores, and a note of what each column is."""

from dataclasses import asdict
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from shardtrain.checkpoint.best import Score
from shardtrain.data.media.sheet import contact_sheet
from shardtrain.families.base.family import Family
from shardtrain.training.evaluation.record import SHEET
from shardtrain.training.evaluation.samples import write_picture
from shardtrain.training.evaluation.sampling import Request
from shardtrain.utils.errors import explain_os_errors
from shardtrain.utils.files import write_json

SUMMARY = "samples.json"
_MOST_ROWS, _MOST_OF_A_PROMPT = 32, 4
_DIRECTIONS = {True: " (higher is better)", False: " (lower is better)", None: ""}


class Column(NamedTuple):
    label: str
    # None for the base.
    checkpoint: Path | None
    family: Family
    by_case: list[list[Request]]
    scores: dict[str, Score]


def write_report(columns: list[Column], folder: Path, seed: int) -> list[str]:
    """Write the sheet and the summary, and return what to print."""
    described = {
        column.label: {
            "checkpoint": column.checkpoint and str(column.checkpoint.resolve()),
            "scores": {name: asdict(score) for name, score in column.scores.items()},
        }
        for column in columns
    }
    with explain_os_errors(f"cannot write {folder / SUMMARY}"):
        write_json(folder / SUMMARY, {"seed": seed, "columns": described})
    _write_sheet(columns, folder / SHEET)
    return [*_table(columns), f"The sheet is {folder / SHEET}"]


def _write_sheet(columns: list[Column], path: Path) -> None:
    """Draw a row for each prompt and seed, with any conditions first, and then a cell for each column."""
    by_case, cells = columns[0].by_case, []
    each = min(len(by_case[0]), max(1, _MOST_ROWS // len(by_case)), _MOST_OF_A_PROMPT)
    has_conditions = any(requests[0].case.shown() for requests in by_case)
    for number, index in islice(product(range(len(by_case)), range(each)), _MOST_ROWS):
        case = by_case[number][index].case
        cells += [(case.prompt, case.shown())] * has_conditions
        for column in columns:
            label = column.label if has_conditions or not case.prompt else f"{column.label}: {case.prompt}"
            cells.append((label, column.family.previews(column.by_case[number][index].path)))
    write_picture(contact_sheet(cells, columns=len(columns) + has_conditions), path)


def _table(columns: list[Column]) -> list[str]:
    if not (first := columns[0].scores):
        return []
    rows = [["", *(name + _DIRECTIONS[score.higher_is_better] for name, score in first.items())]]
    rows += [[column.label, *(str(column.scores[name]) for name in first)] for column in columns]
    widths = [max(map(len, texts)) for texts in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
