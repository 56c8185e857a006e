"""WebDataset tar shards are indexed and read in place, so their order and resuming are those of any source."""

import json
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import (
    CAPTION,
    IMAGE,
    Fields,
    TextField,
    picture_fields,
    texts_to_read,
)
from shardtrain.data.samples import BadPicture, Listing, Sample, is_image_name
from shardtrain.data.scan import digest
from shardtrain.data.sources.captions import as_captions, caption_of_lines, read_text
from shardtrain.data.sources.columns import matches, normalized
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write, cache_folder, stamp
from shardtrain.utils.text import MAX_LINE_CHARACTERS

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


def list_tars(paths: list[Path], config: TrainConfig, fields: Fields, pool: RankPool) -> Listing:
    """List the samples of tar shards. Every rank must call this."""
    listing = Listing()
    for part in pool.map(lambda path: _list_tar(path, config, fields), paths, "indexing shards", threaded=False):
        listing.samples += part.samples
        listing.problems += part.problems
    return listing


def _list_tar(path: Path, config: TrainConfig, fields: Fields) -> Listing:
    by_key: dict[str, list[tuple[str, TarMember]]] = {}
    for member in _members(path):
        folder, slash, name = member.name.rpartition("/")
        # WebDataset's rule: a sample's files are alike up to the first dot of their names.
        stem, _, suffix = name.partition(".")
        if stem:
            by_key.setdefault(folder + slash + stem, []).append((suffix.lower(), member))
    listing = Listing()
    for key, entries in by_key.items():
        files, place = dict(entries), f"{path}, sample {key}"
        pictures = {
            normalized(suffix.rpartition(".")[0]): member for suffix, member in entries if is_image_name(member.name)
        }
        if not pictures and "txt" not in files:
            continue
        try:
            if len(files) < len(entries) or len(pictures) < sum(is_image_name(member.name) for _, member in entries):
                raise ValueError(f"several samples have this name ({', '.join(member.name for _, member in entries)})")
            values: dict[str, Any] = {field.name: _texts(files, field, config) for field in texts_to_read(fields)}
        except (ValueError, ShardtrainError) as error:
            listing.problems.append(f"{place}: {error}")
            continue
        values |= {field.name: pictures.get(normalized(field.column.header)) for field in picture_fields(fields)}
        listing.samples.append(Sample(place, 0, {**values, IMAGE: values[IMAGE] or pictures.get("")}))
    return listing


def _members(path: Path) -> list[TarMember]:
    """List a shard's files. The list is remembered, since walking a shard takes a seek for each of them."""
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
        with atomic_write(index) as scratch:
            scratch.write_text(json.dumps(entries), encoding="ascii")
    return [TarMember(path, *entry) for entry in entries]


def _texts(files: dict[str, TarMember], field: TextField, config: TrainConfig) -> tuple[str, ...]:
    def lines(member: TarMember) -> list[str]:
        if member.size > MAX_LINE_CHARACTERS:
            raise ValueError(f"{member.name} is longer than the limit of {MAX_LINE_CHARACTERS:,} bytes")
        return read_text(member.tar / member.name, config, member.open())

    # The JSON often keeps the caption that an image was scraped with, and the text file a better one.
    column, header = field.column, field.column.header.lower()
    takes_plain_file = header == "txt" or (field.name == CAPTION and header == TrainConfig.caption_column)
    if member := files.get(f"{header}.txt") or (files.get("txt") if takes_plain_file else None):
        return caption_of_lines(lines(member))
    if "json" not in files:
        return ()
    try:
        record = json.loads("".join(lines(files["json"])), parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{files['json'].name} is not valid JSON ({error})") from error
    keys = matches(record, column) if isinstance(record, dict) else []
    if len(keys) > 1:
        raise ValueError(f"--{column.flag} could mean any of the keys {keys}: name one")
    return as_captions(record[keys[0]]) if keys else ()
