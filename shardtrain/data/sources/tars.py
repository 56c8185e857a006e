"""WebDataset tar shards, read in place. They are indexed, so order and resume are those of any source."""

import json
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.samples import BadPicture, Listing, Needs, Sample, is_image_name
from shardtrain.data.scan import digest
from shardtrain.data.sources.captions import as_captions, caption_of_lines, read_text
from shardtrain.data.sources.columns import matches, normalized
from shardtrain.data.workers import Workers
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import appearing_whole, cache_folder, stamp
from shardtrain.runtime.text import MAX_LINE_CHARACTERS

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class TarMember(NamedTuple):
    tar: Path
    name: str
    offset: int
    size: int

    def stamp(self) -> str:
        return f"{stamp(self.tar)}|{self.offset}"

    def open(self) -> bytes:
        try:
            with self.tar.open("rb") as file:
                file.seek(self.offset)
                return file.read(self.size)
        except OSError as error:
            raise BadPicture(f"cannot be read ({self.tar}: {error.strerror})") from error


def list_tars(paths: list[Path], config: TrainConfig, needs: Needs, workers: Workers) -> Listing:
    """A collective."""
    listing = Listing()
    for part in workers.map(lambda path: _list_tar(path, config, needs), paths, "indexing shards", threaded=False):
        listing.samples += part.samples
        listing.problems += part.problems
    return listing


def _list_tar(path: Path, config: TrainConfig, needs: Needs) -> Listing:
    by_key: dict[str, list[tuple[str, TarMember]]] = {}
    for member in _members(path):
        folder, slash, name = member.name.rpartition("/")
        # WebDataset's rule: a sample's files are alike up to the first dot of their names.
        stem, _, field = name.partition(".")
        if stem:
            by_key.setdefault(folder + slash + stem, []).append((field.lower(), member))
    listing = Listing()
    for key, entries in by_key.items():
        fields, place = dict(entries), f"{path}, sample {key}"
        pictures = {
            normalized(field.rpartition(".")[0]): member for field, member in entries if is_image_name(member.name)
        }
        if not pictures and "txt" not in fields:
            continue
        try:
            if len(fields) < len(entries) or len(pictures) < sum(is_image_name(member.name) for _, member in entries):
                raise ValueError(f"several samples have this name ({', '.join(member.name for _, member in entries)})")
            captions = _captions(fields, config) if needs.captions is None else ()
        except (ValueError, ShardtrainError) as error:
            listing.problems.append(f"{place}: {error}")
            continue
        image = pictures.get(normalized(config.image_column)) or pictures.get("")
        conditioning = pictures.get(normalized(config.conditioning_image_column)) if needs.conditioning else None
        listing.samples.append(Sample(place, 0, image, conditioning, captions))
    return listing


def _members(path: Path) -> list[TarMember]:
    """Remembered, since walking a shard takes a seek for each of its files."""
    try:
        index = cache_folder("shards") / f"{digest(stamp(path))}.json"
        with suppress(OSError, ValueError):
            return [TarMember(path, *entry) for entry in json.loads(index.read_bytes())]
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            entries = [(member.name, member.offset_data, member.size) for member in tar if member.isfile()]
            # tarfile takes a cut between two files for the end.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or damaged")
    except OSError as error:
        raise ShardtrainError(f"{path}: {error.strerror}") from error
    except tarfile.TarError as error:
        raise ShardtrainError(
            f"{path}: not a whole, uncompressed tar file ({error}). "
            "Compressed shards cannot be read in any order: decompress them."
        ) from error
    with suppress(OSError):
        index.parent.mkdir(parents=True, exist_ok=True)
        with appearing_whole(index) as scratch:
            scratch.write_text(json.dumps(entries), encoding="ascii")
    return [TarMember(path, *entry) for entry in entries]


def _captions(fields: dict[str, TarMember], config: TrainConfig) -> tuple[str, ...]:
    def lines(member: TarMember) -> list[str]:
        if member.size > MAX_LINE_CHARACTERS:
            raise ValueError(f"{member.name} is longer than the limit of {MAX_LINE_CHARACTERS:,} bytes")
        return read_text(member.tar / member.name, config, member.open())

    # The JSON often keeps the caption that an image was scraped with, and the text file a better one.
    column = config.caption_column.lower()
    is_named = column not in (TrainConfig.caption_column, "txt")
    if member := fields.get(f"{column}.txt") or (None if is_named else fields.get("txt")):
        return caption_of_lines(lines(member))
    if "json" not in fields:
        return ()
    try:
        record = json.loads("".join(lines(fields["json"])), parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{fields['json'].name} is not valid JSON ({error})") from error
    columns = matches(record, config, "caption_column") if isinstance(record, dict) else []
    if len(columns) > 1:
        raise ValueError(f"--caption_column could mean any of the keys {columns}: name one")
    return as_captions(record[columns[0]]) if columns else ()
