"""Captions, from table cells and from text files."""

import math
from collections.abc import Iterator
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import CAPTION
from shardtrain.data.samples import CaptionFiles, Entry, PictureFile, Sample
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import IS_LFS_POINTER, POINTER_START, read_at_most, refuse_lfs_pointer
from shardtrain.utils.text import MAX_LINE_CHARACTERS, decode_lines, stream_lines

ENCODING_ADVICE = "save it as UTF-8, or pass --metadata_encoding"
# For any source. A tokenizer takes hundreds of bytes for each character.
MAX_CAPTION_CHARACTERS = MAX_LINE_CHARACTERS
# A file with more bytes than this cannot be within that limit, in any encoding.
MAX_CAPTION_BYTES = 4 << 20


def read_text(path: Path, config: TrainConfig, content: bytes | None = None) -> list[str]:
    """Read a text file's lines. If `content` is given, `path` only names it in messages."""
    if content is None:
        content = read_at_most(path, MAX_CAPTION_BYTES, "a caption")
    lines = decode_lines(content, path, config.metadata_encoding, advice=ENCODING_ADVICE)
    if lines and lines[0].startswith(POINTER_START):
        raise ShardtrainError(f"{path} {IS_LFS_POINTER}")
    return lines


class TextLines:
    """The lines of a file that may be larger than memory. They are read again for each pass over them."""

    def __init__(self, path: Path, config: TrainConfig) -> None:
        self._path, self._encoding = path, config.metadata_encoding
        refuse_lfs_pointer(path)

    def __iter__(self) -> Iterator[str]:
        return stream_lines(self._path, self._encoding, advice=ENCODING_ADVICE)


def with_captions_read(sample: Sample, config: TrainConfig) -> Entry:
    """Replace the names of a sample's caption files by what they say."""
    files, image = sample.values.get(CAPTION), sample.image
    if not (isinstance(files, CaptionFiles) and isinstance(image, PictureFile)):
        return sample
    try:
        texts = {caption_of_lines(read_text(image.roots[0] / name, config)) for name in files.names}
    except ShardtrainError as error:
        return str(error)
    except ValueError as error:
        return f"{image.roots[0] / files.names[0]}: {error}"
    if len(texts) > 1:
        return f'{sample.origin}: image "{image.name}" has several caption files that differ ({", ".join(files.names)})'
    return sample._replace(values={**sample.values, CAPTION: next(iter(texts), ())})


def caption_of_lines(lines: list[str]) -> tuple[str, ...]:
    """Join a text file's lines into one caption."""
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
        if len(text) > MAX_CAPTION_CHARACTERS:
            raise ValueError(f"the caption is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters")
        try:
            text.encode()
        except UnicodeEncodeError:
            # JSON can spell this, and a tokenizer would fail on it in the middle of the run.
            raise ValueError("the caption has half of a character, such as an emoji that was cut in two") from None
        captions.append(text)
    return tuple(captions)
