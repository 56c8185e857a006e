"""Encodings, which are an encoder's named outputs, and their batches."""

from typing import Any

import torch

# Each part is a tensor. In a batch whose samples differ in length, it is a list of them.
Encoding = dict[str, Any]

# Batches are always filled up, since kernels round differently at other sizes, and a restart should give the same bits.
_SAMPLES_AT_ONCE = 8
# Large images go fewer at a time, so that the encoder's activations stay within a few GiB.
_PIXELS_AT_ONCE = 2**21


def encoding_batch(pixels: int, *, on_host: bool) -> float:
    """Return how many inputs of this size are precomputed at once, before rounding down.

    A CPU gains nothing from a batch, and would keep the other ranks waiting for seconds.
    """
    return 1 if on_host else max(1, min(_SAMPLES_AT_ONCE, _PIXELS_AT_ONCE / max(1, pixels)))


def stacked(encodings: list[Encoding]) -> Encoding:
    """Collate encodings that are all of one shape."""
    return {part: torch.stack([encoding[part] for encoding in encodings]) for part in encodings[0]}


def listed(encodings: list[Encoding]) -> Encoding:
    """Collate encodings of different lengths, without padding them."""
    return {part: [encoding[part] for encoding in encodings] for part in encodings[0]}
