"""A file of prompts, one a line, for algorithms that learn from the model's own samples."""

from collections.abc import Iterator
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import CAPTION, IMAGE, Fields, picture_fields, text_fields
from shardtrain.data.samples import Blank, Entry, Sample
from shardtrain.data.sources.captions import TextLines, as_captions
from shardtrain.utils.errors import ShardtrainError

_TABLE_SUFFIXES = (".csv", ".json", ".jsonl", ".parquet", ".tsv")


def list_prompts(path: Path, config: TrainConfig, fields: Fields) -> Iterator[Entry]:
    """Yield a sample for each line that has text. They take the sizes of --bucket_list in turn."""
    if not path.is_file():
        raise ShardtrainError(f"--prompt_file: {path} is not a file")
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ShardtrainError(f"--prompt_file: {path} is named like a table. Save one prompt a line, as a .txt file.")
    if not text_fields(fields):
        raise ShardtrainError("--prompt_file: this model takes no prompts. Pass a folder of pictures of its size.")
    if needed := [field.label for field in picture_fields(fields) if not field.is_blank]:
        raise ShardtrainError(f"--prompt_file: each prompt needs its {needed[0]}, so pass a data set that has both")
    sizes, count = config.bucket_sizes or ((config.resolution, config.resolution),), 0
    for row, line in enumerate(TextLines(path, config), start=1):
        try:
            if any(prompts := as_captions(line)):
                yield Sample(
                    str(path), row, {IMAGE: Blank(sizes[count % len(sizes)], str(path), row), CAPTION: prompts}
                )
                count += 1
        except ValueError as error:
            yield f"{path}, row {row}: {error}"
    if not count:
        raise ShardtrainError(f"--prompt_file: {path} has no prompts")
