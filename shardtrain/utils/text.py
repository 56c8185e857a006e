"""Text files, in the encodings that people really save them in, and how a picture's size is written."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.log import log

MAX_LINE_CHARACTERS = 1_000_000
# More than the longest line, in any encoding.
_BLOCK_BYTES = 4 << 20
_EMPTY = {"".encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")} | {codecs.BOM_UTF16_BE}

# A folder of caption files gets one warning, not one for each.
_warned_about: set[tuple[Path, str]] = set()


def format_size(width: int, height: int) -> str:
    """Write a picture's size with its order named, since other tools differ on which side comes first."""
    return f"{width}w x {height}h"


def stream_lines(path: Path, encoding: str | None, *, advice: str) -> Iterator[str]:
    """Yield the lines of a file that may be larger than memory, with plain newlines.

    `encoding` applies to a file that is not Unicode.
    """
    with explain_os_errors(path), path.open("rb") as file:
        block, count = file.read(_BLOCK_BYTES), 0
        if len(block) == _BLOCK_BYTES and not (wide := json.detect_encoding(block)).startswith("utf-8"):
            file.seek(0)
            yield from _wide_lines(io.TextIOWrapper(file, wide), path, advice)
            return
        while block:
            more = file.read(_BLOCK_BYTES)
            # Not after a last carriage return, whose line feed may follow.
            if not (end := max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1 if more else len(block)):
                raise _too_long(path, count + 1)
            lines = decode_lines(block[:end], path, encoding, advice=advice, after=count)
            yield from lines
            block, count = block[end:] + more, count + len(lines)


def _wide_lines(text: io.TextIOWrapper, path: Path, advice: str) -> Iterator[str]:
    """Yield the lines of UTF-16 or UTF-32, which cannot be cut after a byte that looks like a line feed."""
    try:
        yield from _plain_lines(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 2), ""), path)
    except UnicodeError as error:
        raise ShardtrainError(f"{path}: not {text.encoding} text, or damaged: {advice}") from error


def decode_lines(content: bytes, name: Path, encoding: str | None, *, advice: str, after: int = 0) -> list[str]:
    text = decode_text(content, name, encoding, advice=advice)
    return list(_plain_lines(io.StringIO(text, newline=None), name, after))


def decode_text(content: bytes, name: Path, encoding: str | None, *, advice: str) -> str:
    if content in _EMPTY:
        return ""  # UnicodeDammit takes an empty result for a failure.
    code_page = codecs.lookup(encoding or "cp1252").name
    # This takes the first encoding that is valid. Statistical detectors misread short captions, even in UTF-8.
    decoded = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), code_page])
    text, used = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if decoded.contains_replacement_characters or not (
        used.startswith("utf") or (used == code_page and "\0" not in text)
    ):
        raise ShardtrainError(f"{name}: neither Unicode nor {code_page} text, or damaged: {advice}")
    if not (encoding or used.startswith("utf")) and (kind := (name.parent, name.suffix)) not in _warned_about:
        _warned_about.add(kind)
        example = next(word for word in re.split(r'[ \t\r\n,;"]', text) if not word.isascii())
        log.warning(f'{name} is not UTF-8, and was read as Windows-1252. If "{example[:40]}" looks wrong, {advice}.')
    return text.rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.


def _plain_lines(lines: Iterable[str], name: Path, after: int = 0) -> Iterator[str]:
    for number, line in enumerate(lines, start=after + 1):
        # Files that were joined together have a byte order mark at each seam.
        if len((line := line.lstrip("\ufeff")).rstrip("\n")) > MAX_LINE_CHARACTERS:
            raise _too_long(name, number)
        yield line


def _too_long(name: Path, number: int) -> ShardtrainError:
    return ShardtrainError(f"{name}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
