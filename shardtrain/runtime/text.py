"""Text files as people really save them."""

import codecs
import io
import re
from pathlib import Path
from typing import BinaryIO

from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.log import log

MAX_LINE_CHARACTERS = 1_000_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What other encodings look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    "|".join(
        (
            r"\ufffd",
            # Cyrillic, Greek, Hebrew and East Asian text: runs of accents and symbols.
            r"[\xc0-\xff]{3}|[^\x00-\x7f]{4}",
            # Central European and DOS text: a symbol inside a word.
            r"[^\W\d][\xa1-\xa9\xac\xaf\xb1\xb3\xb6\xb8\xb9\xbc-\xbf\u0192\u201a\u2020\u2021\u2030][^\W\d]",
            # Mac and DOS text: a capital or an opening quote at the end of a word.
            r"[a-z][\u017d\u0160\u0152\u0178\u201a\u02c6]",
            # UTF-8 among the rest.
            r"[\xc2\xc3][\xa0-\xbf]|\xe2\u20ac",
        )
    )
)
# A folder of caption files gets one warning, not one for each.
_warned_about: set[tuple[Path, str]] = set()


def read_lines(path: Path, encoding: str | None = None, *, advice: str = "save it as UTF-8") -> list[str]:
    """The lines, with plain newlines. `encoding` applies to a file that is not Unicode."""
    try:
        with path.open("rb") as file:
            return decode_lines(file if file.seekable() else io.BytesIO(file.read()), path, encoding, advice=advice)
    except OSError as error:
        raise ShardtrainError(f"{path}: {error.strerror}") from error


def decode_lines(file: BinaryIO, name: Path, encoding: str | None, *, advice: str) -> list[str]:
    unicode = _unicode_encoding(file)
    try:
        return _read(file, name, unicode, "strict")
    except UnicodeError as error:
        if unicode != "utf-8":
            raise ShardtrainError(f"{name}: damaged {unicode.upper()} text, or not text at all: {advice}") from error
    try:
        return _read(file, name, encoding, "strict") if encoding else _read_western(file, name, advice)
    except UnicodeError as error:
        raise ShardtrainError(f"{name}: not {encoding} text ({error})") from error


def _unicode_encoding(file: BinaryIO) -> str:
    start = file.read(256)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _read(file: BinaryIO, name: Path, encoding: str, errors: str) -> list[str]:
    lines: list[str] = []
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors)
    try:
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                raise ShardtrainError(
                    f"{name}, line {len(lines) + 1}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
            # Files that were joined together have a byte order mark at each seam.
            lines.append(line.lstrip("\ufeff"))
    finally:
        text.detach()
    if lines:
        lines[-1] = lines[-1].rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    return lines


def _read_western(file: BinaryIO, name: Path, advice: str) -> list[str]:
    lines = _read(file, name, "cp1252", "replace")
    for number, line in enumerate(lines, start=1):
        if not line.isascii() and _NOT_WESTERN.search(line):
            raise ShardtrainError(f"{name}, line {number}: the file is not UTF-8, nor all Western text: {advice}")
    if (kind := (name.parent, name.suffix)) not in _warned_about:
        _warned_about.add(kind)
        example = next((word for line in lines for word in re.split(r'[\s,;"]', line) if not word.isascii()), "")
        log.warning(f'{name} is not UTF-8, and was read as Windows-1252. If "{example[:40]}" looks wrong, {advice}.')
    return lines
