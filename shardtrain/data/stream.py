"""The global sample stream says what is trained on at each position, without touching a file."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import Dataset
from shardtrain.data.fields import IMAGE, Field, Fields, picture_fields, text_fields
from shardtrain.data.images import Frame, Size, centred
from shardtrain.data.items import CheckedPicture, Item
from shardtrain.data.order import Passes, SampleOrder
from shardtrain.data.repeats import without_copies
from shardtrain.utils.seeds import derive_seed, uniform


class Crop(NamedTuple):
    """This is a picture as one visit sees it."""

    picture: CheckedPicture
    frame: Frame


class Visit(NamedTuple):
    """This is one use of a sample."""

    # By field: a crop, or a text.
    values: dict[str, Any]
    # It seeds the latent sample, the noise and the timestep.
    seed: int
    loss_weight: float

    @property
    def image(self) -> Crop:
        return self.values[IMAGE]


class RandomCrops(Exception):
    """Some image is cropped in too many ways to list."""


def crops(item: Item, fields: Fields, frame: Frame) -> dict[str, Any]:
    """Frame each of the item's pictures, given the image's frame."""
    return {
        field.name: Crop(
            item[field.name], frame if field.shares_crop else centred(item[field.name].facts.size, frame.size)
        )
        for field in picture_fields(fields)
    }


class SampleStream:
    def __init__(
        self,
        dataset: Dataset,
        class_items: list[Item],
        fields: Fields,
        config: TrainConfig,
        seed: int,
        global_batch: int,
    ) -> None:
        self.global_batch = global_batch
        self.visits_per_position = 2 if class_items else 1
        self._buckets, self._class_items = list(dataset.buckets.items()), class_items
        self._fields, self._config, self._seed = fields, config, seed
        self._order = SampleOrder([len(items) for _, items in self._buckets], global_batch, seed)
        self._class_order = Passes(len(class_items), derive_seed(seed, "class order"))

    def visits(self, positions: range) -> list[Visit]:
        """Return the samples at `positions`, followed by a class image for each under prior preservation."""
        visits = []
        for position in positions:
            bucket, index = self._order[position]
            size, items = self._buckets[bucket]
            visits.append(self._visit(items[index], size, "sample", position, 1.0))
        for position in positions if self._class_items else ():
            item = self._class_items[self._class_order[position]]
            visits.append(self._visit(item, size, "class", position, self._config.prior_loss_weight))
        return visits

    def possible_inputs(self, field: Field) -> Iterator[tuple[Any, ...]]:
        """Yield all that a visit can give the field's encoder, some of it more than once. May raise RandomCrops."""
        config, names = self._config, field.encoder_inputs
        follows_frame = any(each.shares_crop and each.name in names for each in picture_fields(self._fields))
        for size, items in self._buckets:
            for item in (*without_copies(items), *self._class_items):
                for flip in (False, True) if config.random_flip and follows_frame else (False,):
                    frame = centred(item.image.facts.size, size, flip)
                    if follows_frame and not config.center_crop and frame.resized != size:
                        raise RandomCrops
                    framed = crops(item, self._fields, frame)
                    yield from product(*([framed[name]] if name in framed else ["", *item[name]] for name in names))

    def _visit(self, item: Item, size: Size, role: str, position: int, loss_weight: float) -> Visit:
        config = self._config
        seed = derive_seed(self._seed, role, position)
        frame = centred(item.image.facts.size, size, flip=config.random_flip and uniform(seed, "flip") < 0.5)
        if not config.center_crop:
            left, top = (int(uniform(seed, "crop", axis) * (frame.resized[axis] - size[axis] + 1)) for axis in (0, 1))
            frame = frame._replace(corner=(left, top))
        values = crops(item, self._fields, frame)
        for field in text_fields(self._fields):
            texts, is_kept = item[field.name], uniform(seed, f"empty {field.name}") >= field.dropout
            values[field.name] = texts[int(uniform(seed, field.name) * len(texts))] if is_kept else ""
        return Visit(values, seed, loss_weight)
