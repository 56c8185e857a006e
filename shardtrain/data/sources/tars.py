"""WebDataset tar shards, indexed and read in place, so that they shuffle and resume like any source."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import (
    CAPTION,
    IMAGE,
    Fields,
    PictureField,
    ReferenceField,
    TextField,
    image_column,
    picture_fields,
    texts_to_read,
)
from shardtrain.data.index.items import each_of
from shardtrain.data.samples import BadPicture, Entry, PassedOver, Sample, is_media_name, name_test
from shardtrain.data.sources.captions import as_captions, caption_of_lines, read_text
from shardtrain.data.sources.columns import matches, normalized
from shardtrain.data.sources.leftovers import HIDDEN, leftover_kind
from shardtrain.data.sources.tar_index import Rewritten, TarMember, members_and_links
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.text import MAX_LINE_CHARACTERS

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")

# A sample's files, each with what follows the key in its name, in lower case.
_Entries = list[tuple[str, TarMember]]


def list_tar(path: Path, config: TrainConfig, fields: Fields, passed_over: PassedOver) -> Iterator[Entry]:
    (members, links), is_picture = members_and_links(path), name_test(fields)
    for name in links:
        passed_over.add("links, which `tar --dereference --hard-dereference` would store as files", name)
    for key, entries in _by_key(members, fields, passed_over).items():
        files, place = dict(entries), f"{path}, sample {key}"
        pictures = {_role(suffix): member for suffix, member in entries if is_picture(member.name)}
        if not pictures and "txt" not in files:
            continue
        try:
            if len(files) < len(entries) or len(pictures) < sum(is_picture(member.name) for _, member in entries):
                raise ValueError(f"several samples have this name ({', '.join(member.name for _, member in entries)})")
            values: dict[str, Any] = {field.name: _texts(files, field, config) for field in texts_to_read(fields)}
        except Rewritten:
            raise
        except BadPicture as error:
            # This is the shard's fault, and may pass. As a sample's it would be remembered until the shard changes.
            raise ShardtrainError(f"{path} {error}") from error
        except (ValueError, ShardtrainError) as error:
            yield f"{place}: {error}"
            continue
        values |= {field.name: _pictures(pictures, field) for field in picture_fields(fields)}
        values[IMAGE] = values[IMAGE] or pictures.get("")
        used = [each for value in values.values() for each in each_of(value)]
        unused = [member.name for member in pictures.values() if member not in used]
        if unused and not values[IMAGE]:
            yield (
                f'{place}: no image. A key ends at its first dot, so "{unused[0]}" is taken for another part of '
                "this sample. Name that part with --image_column, or take the dots out of the keys."
            )
            continue
        for name in unused:
            passed_over.add("other pictures of a sample, whose key ends at the first dot", name)
        yield Sample(place, 0, values)


def _by_key(members: list[TarMember], fields: Fields, passed_over: PassedOver) -> dict[str, _Entries]:
    groups: dict[str, _Entries] = {}
    is_picture = name_test(fields)
    for member in members:
        folder, slash, name = member.name.rpartition("/")
        # WebDataset's rule: a sample's files are alike up to the first dot of their names.
        stem, _, suffix = name.partition(".")
        if kind := leftover_kind(member.name, is_picture):
            passed_over.add(kind, member.name)
        elif stem:
            groups.setdefault(folder + slash + stem, []).append((suffix.lower(), member))
        elif is_picture(name):
            passed_over.add(HIDDEN, member.name)
    by_key: dict[str, _Entries] = {}
    for key, entries in groups.items():
        by_key |= _split_dotted(key, entries, fields)
    return by_key


def _split_dotted(key: str, entries: _Entries, fields: Fields) -> dict[str, _Entries]:
    """Find samples like img.v2.001.jpg among files that have no image by WebDataset's rule."""
    names = {member.name for _, member in entries}
    pictures = [(_role(suffix), member.name) for suffix, member in entries if name_test(fields)(member.name)]
    if any(role in ("", normalized(image_column(fields).header)) for role, _ in pictures):
        return {key: entries}
    roles = {normalized(field.column.header) for field in picture_fields(fields)}
    has_shared_text = f"{key}.txt" in names or f"{key}.json" in names
    stems = set()
    for _, name in pictures:
        stem = name.rpartition(".")[0]
        shorter, _, last = stem.rpartition(".")
        stems.add(shorter if normalized(last) in roles else stem)
    keys: set[str] = set()

    def key_of(name: str) -> str:
        return next((name[:end] for end in range(len(name))[::-1] if name[end] == "." and name[:end] in keys), key)

    for stem in sorted(stems):
        # With neither a text nor a number of its own, a.left.png may be one view of the sample a.
        is_numbered = any(map(str.isdigit, stem[len(key_of(stem)) :])) and not has_shared_text
        if is_numbered or f"{stem}.txt" in names or f"{stem}.json" in names:
            keys.add(stem)
    split: dict[str, _Entries] = {}
    for _, member in entries:
        found = key_of(member.name)
        split.setdefault(found, []).append((member.name[len(found) + 1 :].lower(), member))
    return split


def _role(suffix: str) -> str:
    """Return what is between a picture's key and its extension."""
    return normalized(suffix.rpartition(".")[0])


def _pictures(by_role: dict[str, TarMember], field: PictureField) -> Any:
    """Return a field's picture, or its references, which are numbered as in key.reference_image_0.png."""
    role = normalized(field.column.header)
    if not isinstance(field, ReferenceField):
        return next(filter(None, map(by_role.get, (role, *(field.column.usual if field.follows_clip else ())))), None)
    found = filter(None, (re.fullmatch(rf"{re.escape(role)}_?([0-9]{{0,9}})", name) for name in by_role))
    return [by_role[match[0]] for match in sorted(found, key=lambda match: int(match[1] or -1))]


def _texts(files: dict[str, TarMember], field: TextField, config: TrainConfig) -> tuple[str, ...]:
    def lines(member: TarMember) -> list[str]:
        if member.size > MAX_LINE_CHARACTERS:
            raise ValueError(f"{member.name} is longer than the limit of {MAX_LINE_CHARACTERS:,} bytes")
        return read_text(member.tar / member.name, config, member.read())

    # The JSON often keeps the caption that an image was scraped with, and the text file a better one.
    column, header = field.column, field.column.header.lower()
    takes_plain_file = header == "txt" or (field.name == CAPTION and header == TrainConfig.caption_column)
    if member := files.get(f"{header}.txt") or (files.get("txt") if takes_plain_file else None):
        return caption_of_lines(lines(member))
    if "json" not in files:
        # These are the other names that a caption has in a folder, which may have been packed as it was.
        others = (
            name for name in files if name == "caption" or (name.endswith(".txt") and is_media_name(f".{name[:-4]}"))
        )
        return caption_of_lines(lines(files[name])) if takes_plain_file and (name := next(others, "")) else ()
    try:
        record = json.loads("".join(lines(files["json"])), parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{files['json'].name} is not valid JSON ({error})") from error
    keys = matches(record, column) if isinstance(record, dict) else []
    if len(keys) > 1:
        raise ValueError(f"--{column.flag} could mean any of the keys {keys}: name one")
    return as_captions(record[keys[0]]) if keys else ()
