"""Samples and items as JSON, written and read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardtrain.data.fields import IMAGE, Field, Fields, ReferenceField, TextField
from shardtrain.data.index.items import CheckedPicture, Item
from shardtrain.data.index.scan import Scanned
from shardtrain.data.samples import Blank, CaptionFiles, Entry, Picture, PictureFile, Sample
from shardtrain.data.sources.tables import TableCell, TableColumn
from shardtrain.data.sources.tar_index import TarMember


@dataclass
class SampleSerializer:
    """A converter to and from JSON rows. It holds what a field's pictures have in common, so that rows need not."""

    fields: Fields
    # What the names of files are relative to. These are learned as samples are written.
    roots: dict[str, tuple[Path, ...]]
    columns: dict[str, TableColumn]
    # The index's own folder.
    folder: Path

    def write_entry(self, entry: Entry) -> Any:
        if isinstance(entry, str):
            return entry
        return [entry.origin, entry.row, *(self._write(f.name, entry.values.get(f.name)) for f in self.fields)]

    def read_entry(self, written: Any) -> Entry:
        if isinstance(written, str):
            return written
        origin, row, *values = written
        return Sample(origin, row, {f.name: self._read(f, v) for f, v in zip(self.fields, values, strict=True)})

    def write_item(self, item: Item) -> Any:
        return [
            None if isinstance(f, TextField) and f.fixed else self._write(f.name, item[f.name]) for f in self.fields
        ]

    def read_item(self, written: Any) -> Item:
        return Item({field.name: self._read(field, value) for field, value in zip(self.fields, written, strict=True)})

    def _write(self, name: str, value: Any) -> Any:
        match value:
            case PictureFile():
                # A mask may lie beside its image, though the others are in a folder of their own.
                return value.name if self.roots.setdefault(name, value.roots) == value.roots else {"beside": value.name}
            case CheckedPicture():
                return {"of": self._write(name, value.picture), "is": value.facts}
            case Blank():
                return {"blank": value}
            case TarMember():
                return {"tar": [str(value.tar), *value[1:]]}
            case TableCell():
                return {"cell": value[1:]} | ({} if value.column is self.columns.get(name) else {"in": value.name})
            case CaptionFiles():
                return {"files": value.names}
            case list():
                return [self._write(name, each) for each in value]
        return value

    def _read(self, field: Field, written: Any) -> Any:
        if isinstance(field, TextField):
            return CaptionFiles(written["files"]) if isinstance(written, dict) else field.fixed or tuple(written or ())
        if isinstance(written, list):
            return [self._read(field, each) for each in written]
        if isinstance(written, dict) and "of" in written:
            size, *facts = written["is"]
            return CheckedPicture(self._picture(field.name, written["of"]), Scanned(tuple(size), *facts), self.folder)
        if written is None:
            return [] if isinstance(field, ReferenceField) else None
        return self._picture(field.name, written)

    def _picture(self, name: str, written: Any) -> Picture:
        if isinstance(written, str):
            return PictureFile(self.roots.get(name) or self.roots[IMAGE], written)
        if "beside" in written:
            return PictureFile(self.roots[IMAGE], written["beside"])
        if "tar" in written:
            return TarMember(Path(written["tar"][0]), *written["tar"][1:])
        if "blank" in written:
            return Blank(tuple(written["blank"][0]), *written["blank"][1:])
        header = written.get("in") or self.columns[name].name
        return TableCell(next(column for column in self.columns.values() if column.name == header), *written["cell"])
