"""These random tensors belong to a sample, whichever rank and batch it is in."""

from collections.abc import Callable, Sequence

import torch

from shardtrain.distributed.device import send
from shardtrain.utils.seeds import derive_seed


class Draws:
    """This draws on the CPU, whose generator gives the same numbers on every machine."""

    def __init__(self, seeds: list[int], device: torch.device) -> None:
        self._seeds = seeds
        self.device = device

    def each(self, purpose: str, draw: Callable[[torch.Generator], torch.Tensor]) -> torch.Tensor:
        """Draw once for each sample, and stack the draws on the CPU."""
        return torch.stack([draw(torch.Generator().manual_seed(derive_seed(seed, purpose))) for seed in self._seeds])

    def normal(self, purpose: str, shape: Sequence[int]) -> torch.Tensor:
        return send(self.each(purpose, lambda generator: torch.randn(tuple(shape), generator=generator)), self.device)
