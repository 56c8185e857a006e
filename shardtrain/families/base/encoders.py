"""Encoders, which turn the fields of a batch into the denoiser's inputs, at each step or once beforehand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardtrain.data.batches import Batch
from shardtrain.data.encodings.batching import Encoding, stacked
from shardtrain.data.fields import Fields
from shardtrain.distributed.device import send_all

Models = Mapping[str, Any]


@dataclass(frozen=True)
class Encoder:
    # The components that it runs.
    models: tuple[str, ...]
    # It is called with the models, the device, and a batch of each input: pixels from 0 to 1, or a list of texts.
    encode: Callable[..., Encoding]
    # The other components, and the settings, on which its results depend.
    other_components: tuple[str, ...] = ()
    options: tuple[object, ...] = ()
    # These two take a batch of encodings apart for storing, and put stored ones together.
    split: Callable[[Encoding, int], Encoding] = lambda batch, row: {part: value[row] for part, value in batch.items()}
    collate: Callable[[list[Encoding]], Encoding] = stacked
    # Whether it gets its pixels on the host, for a stock image processor to read.
    reads_on_host: bool = False

    def run(self, models: Models, device: torch.device, inputs: Sequence[Any]) -> Encoding:
        return self.encode(models, device, *(inputs if self.reads_on_host else send_all(inputs, device)))


def encode_batch(
    encoders: Mapping[str, Encoder], fields: Fields, models: Models, batch: Batch, device: torch.device
) -> dict[str, Encoding]:
    """Return each field's encoding, on the device. A field with no encoder has the one part "raw"."""
    encodings = {}
    for field in fields:
        if field.name in batch.encoded:
            encodings[field.name] = send_all(batch.encoded[field.name], device)
        elif field.encoder:
            calls = field.encoder_calls([batch.raw[name] for name in field.encoder_inputs])
            encodings[field.name] = field.joined([encoders[field.encoder].run(models, device, each) for each in calls])
        else:
            encodings[field.name] = {"raw": send_all(batch.raw[field.name], device)}
    return encodings
