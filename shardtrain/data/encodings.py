"""An encoding is what an encoder returns, as named parts."""

from typing import Any

import torch

# Each part is a tensor. In a batch whose samples differ in length, it is a list of them.
Encoding = dict[str, Any]


def stacked(encodings: list[Encoding]) -> Encoding:
    """Collate encodings that are all of one shape."""
    return {part: torch.stack([encoding[part] for encoding in encodings]) for part in encodings[0]}


def listed(encodings: list[Encoding]) -> Encoding:
    """Collate encodings of different lengths, without padding them."""
    return {part: [encoding[part] for encoding in encodings] for part in encodings[0]}
