"""One rank's part of each update, as tensors."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from shardtrain.data.encodings import Encoding, EncodingStore, caption_key, picture_key
from shardtrain.data.images import Frame, decode, framed
from shardtrain.data.items import CheckedPicture
from shardtrain.data.samples import BadPicture
from shardtrain.data.stream import SampleStream, Visit
from shardtrain.runtime.device import uses_pinned_memory
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.stop import ignore_stop_signals
from shardtrain.runtime.world import World


class Batch(NamedTuple):
    # Either {"pixels": values from 0 to 1}, or the VAE's {"mean", "std"} if they were precomputed.
    images: Encoding
    conditioning: Encoding | None
    captions: list[str]
    # The captions' embeddings, if they were precomputed.
    text: Encoding | None
    # For each image: its original height and width, the crop's top and left, and its height and width.
    geometry: torch.Tensor
    seeds: list[int]
    # Each image's share of the batch's loss.
    loss_weights: torch.Tensor


@dataclass(frozen=True)
class Precomputed:
    images: EncodingStore | None = None
    # Set only for ControlNets that take their conditioning as latents.
    conditioning: EncodingStore | None = None
    captions: EncodingStore | None = None


def load_pixels(picture: CheckedPicture, frame: Frame, interpolation: str) -> torch.Tensor:
    try:
        return torch.from_numpy(framed(decode(picture.picture), frame, interpolation))
    except BadPicture as error:
        raise ShardtrainError(f'image "{picture.picture.name}" {error}, though it was sound at the start') from error


def collate(visits: list[Visit], samples: int, interpolation: str, precomputed: Precomputed) -> Batch:
    """`samples` does not count class images."""

    def pictures(chosen: list[CheckedPicture], store: EncodingStore | None) -> Encoding:
        return _stacked(
            [
                {"pixels": load_pixels(picture, visit.frame, interpolation)}
                if store is None
                else store[picture_key(picture, visit.frame)]
                for picture, visit in zip(chosen, visits, strict=True)
            ]
        )

    conditioning = [visit.item.conditioning for visit in visits if visit.item.conditioning]
    texts = precomputed.captions
    return Batch(
        images=pictures([visit.item.image for visit in visits], precomputed.images),
        conditioning=pictures(conditioning, precomputed.conditioning) if conditioning else None,
        captions=[visit.caption for visit in visits],
        text=None if texts is None else _stacked([texts[caption_key(visit.caption)] for visit in visits]),
        geometry=torch.tensor(
            [[*v.item.image.facts.size[::-1], *v.frame.corner[::-1], *v.frame.size[::-1]] for v in visits],
            dtype=torch.float32,
        ),
        seeds=[visit.seed for visit in visits],
        loss_weights=torch.tensor([visit.loss_weight / samples for visit in visits]),
    )


def _stacked(encodings: list[Encoding]) -> Encoding:
    return {field: torch.stack([encoding[field] for encoding in encodings]) for field in encodings[0]}


class _Batches(Dataset[Batch | ShardtrainError]):
    def __init__(self, stream: SampleStream, precomputed: Precomputed, size: int) -> None:
        self._stream = stream
        self._size = size
        self._precomputed = precomputed

    def __getitem__(self, position: int) -> Batch | ShardtrainError:
        config = self._stream.config
        visits = self._stream.visits(range(position, position + self._size))
        try:
            return collate(visits, self._size, config.image_interpolation_mode, self._precomputed)
        except ShardtrainError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.


def updates(
    stream: SampleStream, precomputed: Precomputed, world: World, size: int, start: int, stop: int
) -> Generator[list[Batch], None, None]:
    """Yield this rank's batches of `size` for each update between two positions. Close it to end the workers."""
    config = stream.config
    loader = DataLoader(
        _Batches(stream, precomputed, size),
        batch_size=None,
        sampler=range(start + world.rank * size, stop, world.size * size),
        num_workers=config.dataloader_num_workers,
        worker_init_fn=ignore_stop_signals,
        pin_memory=uses_pinned_memory(world.device),
        generator=torch.Generator(),
    )
    update = []
    for batch in loader:
        if isinstance(batch, ShardtrainError):
            raise batch
        update.append(batch)
        if len(update) * size * world.size == stream.global_batch:
            yield update
            update = []
