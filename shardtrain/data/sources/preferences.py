"""Pairs whose order a label gives, as in Pick-a-Pic."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from shardtrain.data.fields import IMAGE, REJECTED, Column, Fields, TextField, image_column, picture_fields
from shardtrain.data.samples import Entry, PassedOver, Sample

# Whether the first picture is the preferred one.
_LABEL = TextField(
    name="label",
    label="label",
    column=Column("rejected_image_column", "label_0", is_named=False, needed_with="jpg_0"),
    default="",
)


def with_label(fields: Fields, *, has_headers: bool = True) -> Fields:
    """Have the label read too, if the samples are pairs. A source with no headers must be told that it has one."""
    if not has_headers and image_column(fields).header != _LABEL.column.needed_with:
        return fields
    is_paired = any(field.name == REJECTED and not field.folder for field in picture_fields(fields))
    return (*fields, _LABEL) if is_paired else fields


def ordered_by_label(entries: Iterable[Entry], passed_over: PassedOver) -> Iterator[Entry]:
    """Make the preferred picture of each labelled pair its image, and leave ties out."""
    for entry in entries:
        if not isinstance(entry, Sample) or _LABEL.name not in entry.values or REJECTED not in entry.values:
            yield entry
            continue
        values, label = entry.values, None
        text = " ".join(values.pop(_LABEL.name))
        with suppress(ValueError):
            label = float(text)
        if label == 0.5:
            passed_over.add("ties, whose label is 0.5", entry.place)
        elif label == 0:
            yield entry._replace(values=values | {IMAGE: values[REJECTED], REJECTED: values[IMAGE]})
        else:
            yield entry if label == 1 else f'{entry.place}: label_0 is "{text[:40]}", and must be 0, 0.5 or 1'
