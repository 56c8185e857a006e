"""The files that go with an image, matched by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from shardtrain.data.fields import PictureField, ReferenceField
from shardtrain.data.samples import Entry, PictureFile, Sample
from shardtrain.utils.log import log

_NUMBERED = re.compile(r"(.+)_([0-9]{1,9})\.[^.]+")


def stem_of(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0])


class Names:
    """Files by their path without the extension. Case counts only where it tells two apart."""

    def __init__(self, names: Iterable[str], stem: Callable[[str], str] = stem_of) -> None:
        self._stem = stem
        self._by_folded: dict[str, list[str]] = {}
        for name in names:
            self._by_folded.setdefault(stem(name).casefold(), []).append(name)

    def with_stem(self, stem: str) -> list[str]:
        stem = unicodedata.normalize("NFC", stem)
        found = self._by_folded.get(stem.casefold(), [])
        return [name for name in found if self._stem(name) == stem] or found

    def like(self, name: str) -> list[str]:
        """Return those whose path is the longest ending of `name`, since metadata starts its paths higher up."""
        stem = stem_of(name)
        while stem and not self.with_stem(stem):
            stem = stem.partition("/")[2]
        return self.with_stem(stem)


def paired(entries: Iterable[Entry], field: PictureField, folder: Path, files: list[str]) -> Iterator[Entry]:
    """Give each sample the file with its image's name, whatever the extension. References may also be numbered."""
    samples: list[Sample] = []
    for entry in entries:
        if isinstance(entry, str):
            yield entry
        else:
            samples.append(entry)
    names = [sample.image.name.replace("\\", "/") if sample.image else "" for sample in samples]
    candidates = Names(files)
    partners = {name: _preferring_extension(name, candidates.like(name)) for name in names}
    ambiguous = {name for name, found in partners.items() if len(found) > 1}
    if several := isinstance(field, ReferenceField):
        # a_1.png belongs to the image a_1 if there is one, and otherwise to the image a.
        taken = {stem_of(file) for found in partners.values() for file in found}
        numbers = {f: int(match[2]) for f in files if stem_of(f) not in taken and (match := _NUMBERED.fullmatch(f))}
        numbered = Names(numbers, lambda file: stem_of(file).rpartition("_")[0])
        for name in partners:
            more = sorted(numbered.like(name), key=numbers.__getitem__)
            partners[name] = partners[name] + more
            ambiguous |= {name} if len({numbers[file] for file in more}) < len(more) else set()
    claims = Counter(file for name, found in partners.items() if name not in ambiguous for file in found)
    # Where a sample may lack its picture, nothing else would show that one is misnamed.
    if field.is_optional and (unused := sorted(set(files).difference(*partners.values()))):
        log.warning(f'{folder}: "{unused[0]}" is named like no image, and is not used ({len(unused):,} like it in all)')

    roots = (folder,)
    for sample, name in zip(samples, names, strict=True):
        found = partners[name]
        if name in ambiguous:
            fault = f"has several {field.label}s{' of one name' * several} ({', '.join(found)})"
        elif not found and field.is_optional:
            yield sample._replace(values={**sample.values, field.name: None})
            continue
        elif not found:
            fault = f"has no {field.label}"
        elif shared := [file for file in found if claims[file] > 1]:
            fault = f'shares the {field.label} "{shared[0]}" with another image of that name'
        else:
            pictures = [PictureFile(roots, file) for file in found]
            value = pictures if several else pictures[0]
            yield sample._replace(values={**sample.values, field.name: value})
            continue
        yield f'{sample.place}: image "{name}" {fault}, in {folder}'


def _preferring_extension(name: str, found: list[str]) -> list[str]:
    return [other for other in found if other.rpartition(".")[2] == name.rpartition(".")[2]] or found
