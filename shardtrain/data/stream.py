"""The global sample stream says what is trained on at each position, without touching a file."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.buckets import Bucket
from shardtrain.data.crops import Crop, crops, windows
from shardtrain.data.dataset import Dataset
from shardtrain.data.fields import IMAGE, Field, Fields, picture_fields, text_fields
from shardtrain.data.images import centred
from shardtrain.data.items import Item
from shardtrain.data.order import Passes, SampleOrder
from shardtrain.data.repeats import without_copies
from shardtrain.utils.seeds import derive_seed, uniform


class Visit(NamedTuple):
    """This is one use of a sample."""

    # By field: a crop, a list of them, or a text.
    values: dict[str, Any]
    # It seeds the latent sample, the noise and the timestep.
    seed: int
    loss_weight: float

    @property
    def image(self) -> Crop:
        return self.values[IMAGE]


class RandomCrops(Exception):
    """Some image is cropped in too many ways to list."""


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
            number, index = self._order[position]
            bucket, items = self._buckets[number]
            visits.append(self._visit(items[index], bucket, "sample", position, 1.0))
        for position in positions if self._class_items else ():
            item = self._class_items[self._class_order[position]]
            visits.append(self._visit(item, bucket, "class", position, self._config.prior_loss_weight))
        return visits

    def possible_inputs(self, field: Field) -> Iterator[tuple[Any, ...]]:
        """Yield all that a visit can give the field's encoder, some of it more than once. May raise RandomCrops."""
        config, names = self._config, field.encoder_inputs
        follows_frame = any(each.shares_crop and each.name in names for each in picture_fields(self._fields))
        # The empty text is kept ready for a later run, unless that would take an entry for each sample.
        empty = {each.name: [""] * (len(names) == 1 or each.dropout > 0) for each in text_fields(self._fields)}
        flips = (False, True) if config.random_flip and follows_frame else (False,)
        for bucket, items in self._buckets:
            for item in (*without_copies(items), *self._class_items):
                for flip, window in product(flips, windows(item, self._fields, bucket) if follows_frame else [None]):
                    frame = centred(item.image.facts.size, bucket.size, flip)
                    if follows_frame and not config.center_crop and frame.resized != bucket.size:
                        raise RandomCrops
                    framed = crops(item, self._fields, bucket, frame, window)
                    for inputs in product(*([framed[n]] if n in framed else [*empty[n], *item[n]] for n in names)):
                        yield from field.apart(inputs)

    def _visit(self, item: Item, bucket: Bucket, role: str, position: int, loss_weight: float) -> Visit:
        config, size = self._config, bucket.size
        seed = derive_seed(self._seed, role, position)
        frame = centred(item.image.facts.size, size, flip=config.random_flip and uniform(seed, "flip") < 0.5)
        if not config.center_crop:
            left, top = (int(uniform(seed, "crop", axis) * (frame.resized[axis] - size[axis] + 1)) for axis in (0, 1))
            frame = frame._replace(corner=(left, top))
        choices = windows(item, self._fields, bucket)
        values = crops(item, self._fields, bucket, frame, choices[int(uniform(seed, "window") * len(choices))])
        for field in text_fields(self._fields):
            texts, is_kept = item[field.name], uniform(seed, f"empty {field.name}") >= field.dropout
            values[field.name] = texts[int(uniform(seed, field.name) * len(texts))] if is_kept else ""
        return Visit(values, seed, loss_weight)
