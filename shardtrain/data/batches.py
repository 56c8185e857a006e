"""The data loader, which turns a rank's part of each update into tensors."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset

from shardtrain.data.digests import digest
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.encodings.store import EncodingStore, encoding_key
from shardtrain.data.fields import CAPTION, Fields, ModeField
from shardtrain.data.index.items import CheckedPicture
from shardtrain.data.index.scan import invalidate_scan
from shardtrain.data.media.images import Frame, centred, decode_source, framed, from_image, to_image
from shardtrain.data.media.masks import decode_mask, moving_hole
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.media.video import read_frames
from shardtrain.data.samples import BadPicture, short_of_memory
from shardtrain.data.sampling.crops import Crop, crops_among
from shardtrain.data.sampling.stream import SampleStream, Visit
from shardtrain.data.sources.tar_index import Rewritten
from shardtrain.distributed.device import use_in_this_thread, uses_pinned_memory
from shardtrain.distributed.dims import ParallelDims
from shardtrain.distributed.faults.stop import ignore_stop_signals
from shardtrain.distributed.world import World
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.threads import one_ahead

# So many are drawn from the bad sample's bucket, and then as many from others.
_MOST_REPLACEMENTS = 20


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
    # What was wrong with each sample that another has replaced, by its position.
    replaced: Mapping[int, str] = {}
    # As text, also where they are precomputed.
    captions: Sequence[str] = ()


class UndecodablePicture(ShardtrainError):
    """A bad picture that --lazy_scan let through. Every rank would find it bad."""

    def __init__(self, message: str, picture: CheckedPicture) -> None:
        super().__init__(message)
        self.picture = picture


def load_value(value: Crop | list[Crop] | str | float, interpolation: str) -> Any:
    """Decode each crop into pixels from 0 to 1, or into truths if it is a hole. A text stays as it is."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return torch.tensor(value)
    if isinstance(value, list):
        return [load_value(crop, interpolation) for crop in value]
    shape = (*([value.shape.frames] if value.window else []), *value.frame.size[::-1])
    if value.is_blank:
        return torch.full((3, *shape), value.fill)
    if value.drawn:
        return torch.from_numpy(np.asarray(value.drawn.mask(value.frame.size)) > 0).expand(1, *shape)
    if value.erased:
        mask, erased = value.erased
        pixels = load_value(value._replace(erased=None), interpolation)
        return pixels.masked_fill(load_value(mask, interpolation) == erased, value.fill)
    if value.reading == "alpha" and not value.picture.facts.has_alpha:
        return torch.ones(1, *value.frame.size[::-1])
    with short_of_memory(value.picture.picture):
        frames = [
            _letterboxed(image, value.frame, value.letterbox)
            if value.letterbox
            else framed(image, value.frame, value.interpolation or interpolation)
            for image in _decoded(value)
        ]
    if value.transform:
        name, strength = value.transform
        frames = [from_image(TRANSFORMS[name].apply(to_image(frame), strength)) for frame in frames]
    pixels = torch.from_numpy(np.stack(frames * value.window.held, axis=1) if value.window else frames[0])
    if value.is_hole and value.picture.facts.seconds:
        return torch.from_numpy(moving_hole(pixels.numpy()))
    if value.is_hole:
        return pixels.mean(dim=0, keepdim=True) >= 0.5
    return pixels.mean(dim=0, keepdim=True) if value.is_mask else pixels


def _letterboxed(image: Image.Image, frame: Frame, multiple: int) -> np.ndarray:
    """Scale a picture to fit on a white canvas, with the roundings and the filters of WanVACEPipeline."""
    rounded = max(multiple, image.width - image.width % multiple), max(multiple, image.height - image.height % multiple)
    pixels = torch.from_numpy(framed(image, centred(rounded, rounded, frame.flip), "lanczos"))
    scale = min(frame.size[0] / rounded[0], frame.size[1] / rounded[1])
    width, height = (max(1, int(side * scale)) for side in rounded)
    left, top = (frame.size[0] - width) // 2, (frame.size[1] - height) // 2
    canvas = torch.ones(3, *frame.size[::-1])
    canvas[:, top : top + height, left : left + width] = interpolate(pixels[None], (height, width), mode="bilinear")[0]
    return canvas.numpy()


def _decoded(crop: Crop) -> Iterator[Image.Image]:
    picture, facts, index_folder = crop.picture
    subject, source = f'{picture.place}: {"video" if facts.seconds else "image"} "{picture.name}"', None
    try:
        source = picture.read()
        if facts.content and digest(source) != facts.content:
            raise BadPicture("has changed")
        if crop.window and facts.seconds:
            yield from read_frames(source, *crop.window[:3])
            return
        image = decode_mask(source) if crop.reading == "mask" else decode_source(source, crop.reading)
        if image.size != facts.size:
            raise BadPicture("is not of the size that its header gave")
        yield image
    except (BadPicture, Rewritten) as error:
        if source is not None and not facts.content:
            raise UndecodablePicture(f"{subject} {error}", crop.picture) from error
        if index_folder:
            invalidate_scan(index_folder, picture)
        if isinstance(error, Rewritten):
            raise
        raise ShardtrainError(
            f"{subject} {error}, though it was sound at the start. Put it back, or start again to check the data as it "
            "is now."
        ) from error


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
                inputs = (each.encoder_calls([visit.values[name] for name in each.encoder_inputs]) for visit in visits)
                calls = zip(*inputs, strict=True)
                encoded[each.name] = each.joined([store.batch(list(map(encoding_key, call))) for call in calls])
                continue
            if isinstance(each, ModeField):
                raw[each.name] = torch.tensor([each.names.index(visit.values[each.name]) for visit in visits])
            for name in each.encoder_inputs:
                if name not in raw:
                    raw[name] = batched([load_value(visit.values[name], self.interpolation) for visit in visits])
        return Batch(
            raw,
            encoded,
            torch.tensor([visit.image.geometry for visit in visits], dtype=torch.float32),
            [visit.seed for visit in visits],
            torch.tensor([visit.loss_weight / samples for visit in visits]),
            captions=[visit.values.get(CAPTION, "") for visit in visits],
        )


class _Batches(Dataset[Batch | ShardtrainError]):
    def __init__(self, stream: SampleStream, collate: Collator, size: int) -> None:
        self._stream, self._collate, self._size = stream, collate, size

    def __getitem__(self, position: int) -> Batch | ShardtrainError:
        try:
            return self._sound_batch(position)
        except ShardtrainError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.

    def _sound_batch(self, position: int) -> Batch:
        """Make a batch, replacing each bad sample by one that depends on its position and not on the layout."""
        visits = self._stream.visits(range(position, position + self._size))
        faults: list[list[str]] = [[] for _ in visits]
        while True:
            try:
                replaced = {position + row: own[0] for row, own in enumerate(faults) if own}
                return self._collate(visits, self._size)._replace(replaced=replaced)
            except UndecodablePicture as error:
                seen = ([crop.picture for crop in crops_among(visit.values.values())] for visit in visits)
                row = next(row for row, pictures in enumerate(seen) if error.picture in pictures)
                faults[row].append(str(error))
                if (attempt := len(faults[row])) > 2 * _MOST_REPLACEMENTS:
                    raise ShardtrainError(
                        f"{faults[row][0]}, and so are {attempt - 1} others that were drawn to replace it. "
                        "Start again without --lazy_scan."
                    ) from error
                visits[row] = self._stream.replacement(position + row, attempt, anywhere=attempt > _MOST_REPLACEMENTS)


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
        # Workers inherit the plug-ins and the mapped indexes. From Python 3.14 on, forking is not the default.
        multiprocessing_context="fork" if num_workers else None,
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
