"""Text files are read here, in the encodings that people really save them in."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log

MAX_FILE_BYTES = 8 << 30
MAX_LINE_CHARACTERS = 1_000_000
# More than the longest line, in any encoding.
_BLOCK_BYTES = 4 << 20
_EMPTY = {"".encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")} | {codecs.BOM_UTF16_BE}

# A folder of caption files gets one warning, not one for each.
_warned_about: set[tuple[Path, str]] = set()


def read_lines(path: Path, encoding: str | None = None, *, advice: str = "save it as UTF-8") -> list[str]:
    """Return the lines, with plain newlines. `encoding` applies to a file that is not Unicode."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ShardtrainError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB for a text file")
        return decode_lines(path.read_bytes(), path, encoding, advice=advice)
    except OSError as error:
        raise ShardtrainError(f"{path}: {error.strerror}") from error


def stream_lines(path: Path, encoding: str | None, *, advice: str) -> Iterator[str]:
    """Yield what `read_lines` returns, a block at a time, for a file that may be larger than memory."""
    try:
        with path.open("rb") as file:
            block, count = file.read(_BLOCK_BYTES), 0
            # Only where a line feed is one byte can a file be cut after one.
            if b"\n" not in block or not json.detect_encoding(block).startswith("utf-8"):
                yield from read_lines(path, encoding, advice=advice)
                return
            while block:
                lines = decode_lines(block + file.readline(_BLOCK_BYTES), path, encoding, advice=advice, after=count)
                yield from lines
                block, count = file.read(_BLOCK_BYTES), count + len(lines)
    except OSError as error:
        raise ShardtrainError(f"{path}: {error.strerror}") from error


def decode_lines(content: bytes, name: Path, encoding: str | None, *, advice: str, after: int = 0) -> list[str]:
    if content in _EMPTY:
        return []  # UnicodeDammit takes an empty result for a failure.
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
    # DOS tools end a file with Ctrl-Z, and files that were joined together have a byte order mark at each seam.
    lines = [line.lstrip("\ufeff") for line in io.StringIO(text.rstrip("\x1a"), newline=None)]
    for number, line in enumerate(lines, start=after + 1):
        if len(line.rstrip("\n")) > MAX_LINE_CHARACTERS:
            raise ShardtrainError(f"{name}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    return lines
