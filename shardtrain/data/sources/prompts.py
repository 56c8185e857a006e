"""Samples that are prompts, with no image, for algorithms that learn from the model's own samples."""

from collections.abc import Iterable, Iterator
from itertools import cycle
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import CAPTION, CONDITIONING, IMAGE, REFERENCE, Fields, picture_fields, text_fields
from shardtrain.data.index.items import each_of
from shardtrain.data.samples import Blank, Entry, Sample
from shardtrain.data.sources.captions import TextLines, as_captions
from shardtrain.utils.errors import ShardtrainError

_TABLE_SUFFIXES = (".csv", ".json", ".jsonl", ".tsv")


def list_prompts(path: Path, config: TrainConfig, fields: Fields) -> Iterator[Entry]:
    """Return a sample for each line that has text."""
    if not path.is_file():
        raise ShardtrainError(f"--prompt_file: {path} is not a file")
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ShardtrainError(f"--prompt_file: {path} is named like a table. Pass it as --jsonl_for_train.")
    if not text_fields(fields):
        raise ShardtrainError("--prompt_file: this model takes no prompts. Pass a folder of pictures of its size.")
    if needed := [field.label for field in picture_fields(fields) if not field.is_blank]:
        raise ShardtrainError(f"--prompt_file: each prompt needs its {needed[0]}, so pass a data set that has both")
    if not any(line.strip() for line in TextLines(path, config)):
        raise ShardtrainError(f"--prompt_file: {path} has no prompts")
    return with_blanks(_lines(path, config), config)


def _lines(path: Path, config: TrainConfig) -> Iterator[Entry]:
    for row, line in enumerate(TextLines(path, config), start=1):
        try:
            if any(prompts := as_captions(line)):
                yield Sample(str(path), row, {CAPTION: prompts})
        except ValueError as error:
            yield f"{path}, row {row}: {error}"


def with_blanks(entries: Iterable[Entry], config: TrainConfig) -> Iterator[Entry]:
    """Give each sample that has no image a shape: that of its first other picture, or of --bucket_list in turn."""
    sizes = cycle(config.bucket_sizes or [(config.resolution, config.resolution)])
    for entry in entries:
        if isinstance(entry, Sample) and not entry.image:
            given = entry.values.get(REFERENCE) or each_of(entry.values.get(CONDITIONING))
            entry.values[IMAGE] = given[0] if given else Blank(next(sizes), entry.origin, entry.row)
        yield entry
