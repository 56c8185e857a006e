"""Text files as people really save them."""

import codecs
import re
from pathlib import Path

from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.log import log

MAX_LINE_CHARACTERS = 1_000_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What other code pages look like when read as Western: runs of accents, or a symbol inside a word.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff]{3}|[^\W\d][\xa1-\xa9\xac\xaf\xb1\xb3\xb6\xb8\xb9\xbc-\xbf\u0192\u201a\u2020\u2021\u2030][^\W\d]|[^\x00-\x7f]{4}|\ufffd"
)
_UTF8_READ_AS_WESTERN = re.compile(r"[\xc2\xc3][\xa0-\xbf]|\xe2\u20ac")


def read_lines(path: Path, encoding: str | None = None, *, advice: str = "save it as UTF-8") -> list[str]:
    """The lines, each ending in a plain newline. `encoding` applies to a file that is not Unicode."""
    try:
        try:
            return _read(path, _unicode_encoding(path), "strict")
        except UnicodeError:
            if encoding:
                return _read(path, encoding, "strict")
            return _read_western(path, advice)
    except UnicodeError as error:
        raise ShardtrainError(f"{path}: not {encoding} text ({error})") from error
    except OSError as error:
        raise ShardtrainError(f"{path}: {error.strerror}") from error


def _unicode_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(256)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) // 4:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return "utf-8"


def _read(path: Path, encoding: str, errors: str) -> list[str]:
    lines: list[str] = []
    with path.open(encoding=encoding, errors=errors) as file:
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise ShardtrainError(
                    f"{path}, line {len(lines) + 1}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
            # Files that were joined together have a byte order mark at each seam.
            lines.append(line.lstrip("\ufeff"))
    # DOS tools end a file with Ctrl-Z.
    return [*lines[:-1], lines[-1].rstrip("\x1a")] if lines else []


def _read_western(path: Path, advice: str) -> list[str]:
    lines = _read(path, "cp1252", "replace")
    for number, line in enumerate(lines, start=1):
        if _NOT_WESTERN.search(line) or _UTF8_READ_AS_WESTERN.search(line):
            raise ShardtrainError(f"{path}, line {number}: the file is not UTF-8, nor all Western text: {advice}")
    example = next((word for line in lines for word in re.split(r'[\s,;"]', line) if not word.isascii()), "")
    log.warning(f'{path} is not UTF-8, and was read as Windows-1252. If "{example[:40]}" looks wrong, {advice}.')
    return lines
