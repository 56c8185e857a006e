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
        return _DerivedDraws(self, f"{name} ", 1)

    def repeated(self, times: int) -> "Draws":
        """Return draws for a batch that has these samples so many times over, each time with the same values."""
        return _DerivedDraws(self, "", times)


class _DerivedDraws(Draws):
    def __init__(self, parent: Draws, prefix: str, times: int) -> None:
        self._parent, self._prefix, self._times, self.device = parent, prefix, times, parent.device

    def each(self, purpose: str, draw: Callable[[torch.Generator], torch.Tensor]) -> torch.Tensor:
        drawn = self._parent.each(self._prefix + purpose, draw)
        return torch.cat([drawn] * self._times) if self._times > 1 else drawn

    def on_host(self, make: Callable[[Draws], T]) -> T:
        return self._parent.on_host(lambda draws: make(_DerivedDraws(draws, self._prefix, self._times)))
