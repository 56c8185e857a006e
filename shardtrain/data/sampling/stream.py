"""The global sample stream, which says what is trained on at each position without touching a file."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import (
    CAPTION,
    HOLE,
    IMAGE,
    DropoutField,
    Fields,
    HoleField,
    has_dropout,
    picture_fields,
    text_fields,
)
from shardtrain.data.index.items import Item
from shardtrain.data.media.holes import WHOLE
from shardtrain.data.media.images import centred, covering
from shardtrain.data.media.transforms import TRANSFORMS, Transform
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.data.sampling.crops import Crop, crops, windows
from shardtrain.data.sampling.mixture import Mixture, SampleGroup
from shardtrain.data.sampling.order import ORDER_VERSION, Passes, SampleOrder
from shardtrain.utils.seeds import derive_seed, uniform


class Visit(NamedTuple):
    """One use of a sample."""

    # By field: a crop, a list of them, a text or a number.
    values: dict[str, Any]
    # It seeds the latent sample, the noise and the timestep.
    seed: int
    loss_weight: float

    @property
    def image(self) -> Crop:
        return self.values[IMAGE]


class Unlistable(Exception):
    """The reason why an encoder's inputs cannot be listed beforehand."""


class DrawnAnew(Unlistable):
    """The reason for which no flag could make them listable."""


class SampleStream:
    def __init__(
        self, mixture: Mixture, class_items: Sequence[Item], seed: int, global_batch: int, version: int = ORDER_VERSION
    ) -> None:
        self.mixture, self.class_items, self.global_batch, self._seed = mixture, class_items, global_batch, seed
        self.visits_per_position = 2 if class_items else 1
        self._groups = groups = mixture.groups
        buckets = [list(alike) for _, alike in groupby(range(len(groups)), lambda number: groups[number].bucket)]
        sizes = [len(group.items) for group in groups]
        self._order = SampleOrder(sizes, global_batch, seed, buckets=buckets, weights=mixture.weights, version=version)
        self._class_order = Passes(len(class_items), derive_seed(seed, "class order"), version)

    def visits(self, positions: range) -> list[Visit]:
        """Return the samples at `positions`, followed by a class image for each under prior preservation."""
        places = [(self._groups[group], index) for group, index in map(self._order.__getitem__, positions)]
        visits = [self._visit(group, index, "sample", at) for (group, index), at in zip(places, positions, strict=True)]
        for (group, _), at in zip(places, positions, strict=True) if self.class_items else ():
            visit = self._visit(self._class_group(group), self._class_order[at], "class", at)
            visits.append(visit._replace(loss_weight=group.source.config.prior_loss_weight))
        return visits

    def replacement(self, position: int, attempt: int, *, anywhere: bool = False) -> Visit:
        """Return another sample of the same source and bucket, for one that has turned out to be bad.

        With `anywhere`, it may be of any source and bucket whose samples can be cut to the shapes of this one.
        """
        group = self._groups[self._order[position][0]]
        others = [each for each in self._groups if each is not group and _is_like(each.bucket, group.bucket)]
        if anywhere and others:
            other = others[int(uniform(self._seed, "group", position, attempt) * len(others))]
            group = other._replace(bucket=group.bucket)
        index = int(uniform(self._seed, "replacement", position, attempt) * len(group.items))
        return self._visit(group, index, "sample", position)

    def distinct_groups(self) -> list[SampleGroup]:
        """Return groups that have all that can be visited, without repeats."""
        own = [group._replace(items=group.source.dataset.buckets[group.bucket].distinct()) for group in self._groups]
        by_bucket = {group.bucket: group for group in self._groups} if self.class_items else {}
        return own + [self._class_group(group) for group in by_bucket.values()]

    def transforms(self, names: Collection[str]) -> list[type[Transform]]:
        """List the transforms that make the named fields in any source."""
        fields = (field for source in self.mixture.sources for field in picture_fields(source.fields))
        return [*dict.fromkeys(TRANSFORMS[f.transform] for f in fields if f.transform and f.name in names)]

    def _class_group(self, group: SampleGroup) -> SampleGroup:
        return group._replace(source=self.mixture.sources[0], items=self.class_items)

    def _visit(self, group: SampleGroup, index: int, role: str, position: int) -> Visit:
        item, config, fields, size = group.items[index], group.source.config, group.source.fields, group.bucket.size
        seed = derive_seed(self._seed, role, position)
        frame = centred(item.image.facts.size, size, flip=config.random_flip and uniform(seed, "flip") < 0.5)
        if not config.center_crop:
            left, top = (int(uniform(seed, "crop", axis) * (frame.resized[axis] - size[axis] + 1)) for axis in (0, 1))
            frame = frame._replace(corner=(left, top))
        choices = windows(item, fields, group.bucket)
        window = choices[int(uniform(seed, "window") * len(choices))]
        spans = (field.span for field in fields if isinstance(field, DropoutField))
        is_kept = not any(start <= uniform(seed, f"empty {CAPTION}") < end for start, end in spans)
        values = crops(item, fields, group.bucket, frame, window, uniform(seed, "strength"), seed=seed, is_kept=is_kept)
        for field in text_fields(fields):
            texts, is_kept = item[field.name], uniform(seed, f"empty {field.name}") >= field.dropout
            text = texts[int(uniform(seed, field.name) * len(texts))] if is_kept else ""
            values[field.name] = field.tags.applied(text, seed) if field.tags else text
        return Visit(values, seed, 1.0)


def _is_like(one: Bucket, other: Bucket) -> bool:
    """Say whether both have as many frames, and references that share the image's crop in the same places."""
    first, second = ([each.frames, *(size == each.size for size in each.references)] for each in (one, other))
    return first == second


def require_listable(
    fields: Fields, name: str, config: TrainConfig, *, is_hashed: bool, is_cropped: bool, has_mask: bool = False
) -> None:
    """Raise Unlistable if visits can give a field's encoder too many inputs, or ones that have no key.

    `is_cropped` says that the image is of another shape than its bucket, and `has_mask` that the sample has a mask
    of its hole even if it need not.
    """
    read = _read_for(fields, name)
    pictures = [field for field in picture_fields(read) if not field.is_blank]
    holes = (f for f in fields if isinstance(f, HoleField) and f.is_optional and not has_mask)
    if any(field.erases for field in pictures) and any({*hole.kinds} != {WHOLE.kind} for hole in holes):
        raise DrawnAnew("their holes are drawn anew at each use")
    if any(field.tags for field in text_fields(read)):
        raise Unlistable("their tags are shuffled or dropped at each use")
    if pictures and not is_hashed:
        raise Unlistable("--lazy_scan has not hashed the images")
    if is_cropped and not config.center_crop and any(field.shares_crop for field in pictures):
        raise Unlistable("crops are random; --center_crop would fix them")


def possible_inputs(group: SampleGroup, index: int, name: str) -> Iterator[tuple[Any, ...]]:
    """Yield all that visits of one sample can give a field's encoder, or raise Unlistable."""
    item, config, fields, size = group.items[index], group.source.config, group.source.fields, group.bucket.size
    facts, read = item.image.facts, _read_for(fields, name)
    is_cropped, has_mask = covering(facts.size, size) != size, bool(item.get(HOLE))
    require_listable(fields, name, config, is_hashed=bool(facts.content), is_cropped=is_cropped, has_mask=has_mask)
    pictures = picture_fields(read)
    # The empty text is kept ready for a later run, unless that would take an entry for each sample.
    texts = {each.name: [*[""] * (not pictures or each.dropout > 0), *item[each.name]] for each in text_fields(read)}
    if not pictures:
        yield from product(*texts.values())
        return
    levels = max(len(TRANSFORMS[each.transform].strengths) if each.transform else 1 for each in pictures)
    flips = (False, True) if config.random_flip and any(each.shares_crop for each in pictures) else (False,)
    kept = (True, False) if has_dropout(fields) and any(each.fill is not None for each in pictures) else (True,)
    for flip, window, level, is_kept in product(flips, windows(item, fields, group.bucket), range(levels), kept):
        frame = centred(facts.size, size, flip)
        framed = crops(item, fields, group.bucket, frame, window, (level + 0.5) / levels, is_kept=is_kept)
        for inputs in product(*(texts.get(field.name) or [framed[field.name]] for field in read)):
            yield from read[0].encoder_calls(inputs)


def _read_for(fields: Fields, name: str) -> Fields:
    """Return the fields that the named one's encoder reads, starting with itself."""
    by_name = {field.name: field for field in fields}
    return tuple(by_name[each] for each in by_name[name].encoder_inputs)
