"""Random tensors that belong to a sample, whichever rank and batch it is in."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from shardtrain.distributed.device import send_all
from shardtrain.utils.seeds import derive_seed

T = TypeVar("T")


class Draws:
    """Draws on the CPU, whose generator gives the same numbers on every machine."""

    def __init__(self, seeds: list[int], device: torch.device) -> None:
        self._seeds = seeds
        self.device = device

    def each(self, purpose: str, draw: Callable[[torch.Generator], torch.Tensor]) -> torch.Tensor:
        """Draw once for each sample, and stack the draws on the CPU."""
        return torch.stack([draw(torch.Generator().manual_seed(derive_seed(seed, purpose))) for seed in self._seeds])

    def on_host(self, make: Callable[["Draws"], T]) -> T:
        """Return on the device the tensors that `make` computes on the CPU, from the draws that it is given.

        A CUDA graph keeps `make` and calls it for every batch, so it must not refer to any tensor of this batch.
        """
        return send_all(make(self), self.device)

    def normal(self, purpose: str, shape: Sequence[int]) -> torch.Tensor:
        size = tuple(shape)
        return self.on_host(lambda draws: draws.each(purpose, lambda generator: torch.randn(size, generator=generator)))

    def named(self, name: str) -> "Draws":
        """Return draws for the same samples that are independent of these."""
        return _NamedDraws(self, name)


class _NamedDraws(Draws):
    def __init__(self, parent: Draws, name: str) -> None:
        self._parent, self._name, self.device = parent, name, parent.device

    def each(self, purpose: str, draw: Callable[[torch.Generator], torch.Tensor]) -> torch.Tensor:
        return self._parent.each(f"{self._name} {purpose}", draw)

    def on_host(self, make: Callable[[Draws], T]) -> T:
        return self._parent.on_host(lambda draws: make(draws.named(self._name)))
