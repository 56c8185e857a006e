"""This module reads captions from table cells and from text files."""

import math
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.lfs import IS_LFS_POINTER, POINTER_START
from shardtrain.utils.text import decode_lines, read_lines

_ADVICE = "save it as UTF-8, or pass --metadata_encoding"


def read_text(path: Path, config: TrainConfig, content: bytes | None = None) -> list[str]:
    """Read a text file's lines. If `content` is given, `path` only names it in messages."""
    if content is None:
        lines = read_lines(path, config.metadata_encoding, advice=_ADVICE)
    else:
        lines = decode_lines(content, path, config.metadata_encoding, advice=_ADVICE)
    if lines and lines[0].startswith(POINTER_START):
        raise ShardtrainError(f"{path} {IS_LFS_POINTER}")
    return lines


def caption_of_lines(lines: list[str]) -> tuple[str, ...]:
    """A text file is one caption, however it is wrapped."""
    return as_captions(" ".join("".join(lines).split()))


def as_captions(value: object) -> tuple[str, ...]:
    """Return a cell as the captions to choose from, of which there may be none."""
    captions = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict | list | bytes | bool):
            raise ValueError("the caption is neither text nor a list of texts")
        if item is None or (isinstance(item, float) and math.isnan(item)):
            continue
        text = str(item).replace("\xa0", " ").replace("\0", "").strip()
        try:
            text.encode()
        except UnicodeEncodeError:
            # JSON can spell this, and a tokenizer would fail on it in the middle of the run.
            raise ValueError("the caption has half of a character, such as an emoji that was cut in two") from None
        captions.append(text)
    return tuple(captions)
