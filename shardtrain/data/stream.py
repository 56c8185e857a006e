"""The global sample stream: what is trained on at each position, decided without touching a file."""

from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import Dataset
from shardtrain.data.images import Frame, Size, centred
from shardtrain.data.items import Item
from shardtrain.data.order import Passes, SampleOrder
from shardtrain.runtime.seeds import derive_seed, uniform


class Visit(NamedTuple):
    """One use of a sample."""

    item: Item
    frame: Frame
    caption: str
    # Seeds its latent sample, noise and timestep.
    seed: int
    loss_weight: float


class SampleStream:
    def __init__(self, dataset: Dataset, class_items: list[Item], config: TrainConfig, global_batch: int) -> None:
        self.config = config
        self.global_batch = global_batch
        self.buckets = list(dataset.buckets.items())
        self.class_items = class_items
        self._order = SampleOrder([len(items) for _, items in self.buckets], global_batch, config.run_seed)
        self._class_order = Passes(len(class_items), derive_seed(config.run_seed, "class order"))

    def visits(self, positions: range) -> list[Visit]:
        """The samples at `positions`, followed by a class image for each under prior preservation."""
        visits = []
        for position in positions:
            bucket, index = self._order[position]
            size, items = self.buckets[bucket]
            visits.append(self._visit(items[index], size, "sample", position, 1.0))
        for position in positions if self.class_items else ():
            item = self.class_items[self._class_order[position]]
            visits.append(self._visit(item, size, "class", position, self.config.prior_loss_weight))
        return visits

    def _visit(self, item: Item, size: Size, role: str, position: int, loss_weight: float) -> Visit:
        config = self.config
        seed = derive_seed(config.run_seed, role, position)
        frame = centred(item.image.facts.size, size, flip=config.random_flip and uniform(seed, "flip") < 0.5)
        if not config.center_crop:
            left, top = (int(uniform(seed, "crop", axis) * (frame.resized[axis] - size[axis] + 1)) for axis in (0, 1))
            frame = frame._replace(corner=(left, top))
        caption = ""
        if item.captions and uniform(seed, "empty caption") >= config.proportion_empty_prompts:
            caption = item.captions[int(uniform(seed, "caption") * len(item.captions))]
        return Visit(item, frame, caption, seed, loss_weight)
