"""WebDataset tar shards, read in place. They are indexed, so order and resume are those of any source."""

import json
import tarfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.samples import IMAGE_SUFFIXES, Listing, Needs, Sample
from shardtrain.data.sources.columns import as_captions, matches
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import stamp
from shardtrain.runtime.text import MAX_LINE_CHARACTERS


class TarMember(NamedTuple):
    tar: Path
    name: str
    offset: int
    size: int

    def stamp(self) -> str:
        return f"{stamp(self.tar)}|{self.offset}"

    def open(self) -> bytes:
        with self.tar.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def list_tar(path: Path, config: TrainConfig, needs: Needs) -> Listing:
    by_key: dict[str, dict[str, TarMember]] = {}
    try:
        with tarfile.open(path, "r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                if member.isfile() and not name.name.startswith("."):
                    # WebDataset's rule: a sample's files are alike up to the first dot of their names.
                    stem, _, field = name.name.partition(".")
                    entry = TarMember(path, member.name, member.offset_data, member.size)
                    by_key.setdefault(str(name.parent / stem), {})[field.lower()] = entry
    except (tarfile.TarError, OSError) as error:
        raise ShardtrainError(
            f"{path}: not a whole, uncompressed tar file ({error}). "
            f"Decompress shards, so that they can be read in any order."
        ) from error
    listing = Listing()
    for key, fields in by_key.items():
        pictures = {
            field.rpartition(".")[0]: member
            for field, member in fields.items()
            if f".{field.rpartition('.')[2]}" in IMAGE_SUFFIXES
        }
        if not pictures:
            continue
        image = pictures.get(config.image_column.lower()) or pictures.get("")
        conditioning = pictures.get(config.conditioning_image_column.lower()) if needs.conditioning else None
        try:
            captions = _captions(fields, config) if needs.captions is None else ()
        except ValueError as error:
            listing.problems.append(f"{path}, sample {key}: the caption cannot be read ({error})")
            continue
        listing.samples.append(Sample(f"{path}, sample {key}", 0, image, conditioning, captions))
    return listing


def _captions(fields: dict[str, TarMember], config: TrainConfig) -> tuple[str, ...]:
    def text(member: TarMember) -> str:
        if member.size > MAX_LINE_CHARACTERS:
            raise ValueError(f"{member.name} is longer than the limit of {MAX_LINE_CHARACTERS:,} bytes")
        return member.open().decode(config.metadata_encoding or "utf-8-sig")

    record = json.loads(text(fields["json"])) if "json" in fields else {}
    if isinstance(record, dict) and (columns := matches(record, config, "caption_column")):
        return as_captions(record[columns[0]])
    member = fields.get(f"{config.caption_column.lower()}.txt") or fields.get("txt")
    return as_captions(text(member)) if member else ()
