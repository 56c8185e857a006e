"""A rank's part of each update is turned into tensors here."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from shardtrain.data.crops import Crop
from shardtrain.data.encodings import Encoding, EncodingStore, encoding_key
from shardtrain.data.fields import Fields
from shardtrain.data.images import decode_source, framed
from shardtrain.data.samples import BadPicture
from shardtrain.data.scan import read_as_scanned
from shardtrain.data.stream import SampleStream, Visit
from shardtrain.data.video import read_frames
from shardtrain.distributed.device import use_in_this_thread, uses_pinned_memory
from shardtrain.distributed.dims import ParallelDims
from shardtrain.distributed.stop import ignore_stop_signals
from shardtrain.distributed.world import World
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.threads import one_ahead


class Batch(NamedTuple):
    # By field: pixels from 0 to 1, a list of such for references, or a list of texts. A field is here unless
    # precomputing has made it needless.
    raw: dict[str, Any]
    # By field: what its encoder would return, if that was precomputed.
    encoded: dict[str, Encoding]
    # For each image: its original height and width, the crop's top and left, and its height and width.
    geometry: torch.Tensor
    seeds: list[int]
    # Each image's share of the batch's loss.
    loss_weights: torch.Tensor


def load_value(value: Crop | list[Crop] | str, interpolation: str) -> Any:
    """Decode each crop into pixels from 0 to 1. A text stays as it is."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return [load_value(crop, interpolation) for crop in value]
    (picture, facts), frame, window = value
    try:
        source = read_as_scanned(picture, facts)
        images = read_frames(source, *window) if window and facts.seconds else [decode_source(source)]
        frames = [framed(image, frame, interpolation) for image in images]
    except BadPicture as error:
        raise ShardtrainError(
            f'{picture.place}: {"video" if facts.seconds else "image"} "{picture.name}" {error}, though it was sound '
            "at the start. Put it back, or start again to check the data as it is now."
        ) from error
    return torch.from_numpy(np.stack(frames, axis=1) if window else frames[0])


def batched(loaded: Sequence[Any]) -> Any:
    """Stack pixels, and list texts. Each sample's first references are stacked together, then the second, and so on."""
    if isinstance(loaded[0], list):
        return [batched(alike) for alike in zip(*loaded, strict=True)]
    return list(loaded) if isinstance(loaded[0], str) else torch.stack(list(loaded))


@dataclass(frozen=True)
class Collator:
    fields: Fields
    interpolation: str
    # The stores of the precomputed encoders, by their names.
    stores: Mapping[str, EncodingStore] = field(default_factory=dict)

    def __call__(self, visits: list[Visit], samples: int) -> Batch:
        """Make a batch of the visits. `samples` does not count class images."""
        raw, encoded = {}, {}
        for each in self.fields:
            if (store := self.stores.get(each.encoder or "")) is not None:
                inputs = (each.apart([visit.values[name] for name in each.encoder_inputs]) for visit in visits)
                calls = zip(*inputs, strict=True)
                encoded[each.name] = each.joined([store.batch(list(map(encoding_key, call))) for call in calls])
                continue
            for name in each.encoder_inputs:
                if name not in raw:
                    raw[name] = batched([load_value(visit.values[name], self.interpolation) for visit in visits])
        images = [visit.image for visit in visits]
        geometry = [[*image.facts.size[::-1], *frame.corner[::-1], *frame.size[::-1]] for image, frame, _ in images]
        return Batch(
            raw,
            encoded,
            torch.tensor(geometry, dtype=torch.float32),
            [visit.seed for visit in visits],
            torch.tensor([visit.loss_weight / samples for visit in visits]),
        )


class _Batches(Dataset[Batch | ShardtrainError]):
    def __init__(self, stream: SampleStream, collate: Collator, size: int) -> None:
        self._stream, self._collate, self._size = stream, collate, size

    def __getitem__(self, position: int) -> Batch | ShardtrainError:
        try:
            return self._collate(self._stream.visits(range(position, position + self._size)), self._size)
        except ShardtrainError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.


def updates(
    stream: SampleStream,
    collate: Collator,
    positions: range,
    micro_batch: int,
    dims: ParallelDims,
    world: World,
    num_workers: int = 0,
) -> Generator[list[Batch], None, None]:
    """Yield this rank's batches for each update within `positions`. Close the generator to end the workers."""
    per_pass = dims.data * micro_batch
    loader = DataLoader(
        _Batches(stream, collate, micro_batch),
        batch_size=None,
        sampler=positions[dims.data_index(world.rank) * micro_batch :: per_pass],
        num_workers=num_workers,
        worker_init_fn=ignore_stop_signals,
        pin_memory=uses_pinned_memory(world.device),
        generator=torch.Generator(),
    )

    def grouped() -> Iterator[list[Batch]]:
        batches = iter(loader)
        for _ in positions[:: stream.global_batch]:
            use_in_this_thread(world.device)
            update = list(islice(batches, stream.global_batch // per_pass))
            if failure := next((batch for batch in update if isinstance(batch, ShardtrainError)), None):
                raise failure
            yield update

    # With no workers, a GPU would otherwise stand idle while images are decoded.
    yield from grouped() if num_workers else one_ahead("data", grouped())
