"""This is Muon (Jordan et al., 2024), which orthogonalises each matrix's momentum. All else trains with AdamW.

torch's own step takes only whole matrices, so every rank would have to gather and orthogonalise all of them.
"""

from functools import partial
from typing import Any

import torch

from shardtrain.config.optimizer_settings import AdamSettings, WeightDecaySettings
from shardtrain.config.schema import TrainConfig
from shardtrain.optim.adamw import AdamW, adam_options
from shardtrain.optim.optimizer import Optimizer, StateEntry

_MOMENTUM = 0.95
# Each Newton-Schulz iteration applies this odd polynomial to the singular values.
_LINEAR, _CUBIC, _QUINTIC, _ITERATIONS = 3.4445, -4.7750, 2.0315, 5
# Updates are scaled to about the size of AdamW's (Liu et al., 2025), so that one learning rate suits both.
_ADAM_SIZE = 0.2


class Muon(Optimizer):
    name = "muon"
    settings_groups = (WeightDecaySettings, AdamSettings)
    is_elementwise = False

    @classmethod
    def shares_step(cls, config: TrainConfig) -> bool:
        return True

    @classmethod
    def state_of(cls, name: str, shape: torch.Size) -> dict[str, StateEntry]:
        # Muon is for the matrices between hidden layers, and not for embeddings.
        if len(shape) == 2 and "embed" not in name:
            return {"momentum": StateEntry(shape, is_sharded=True)}
        return AdamW.state_of(name, shape)

    def build(self, groups: list[dict[str, Any]], config: TrainConfig) -> torch.optim.Optimizer:
        # The iteration would magnify bf16's rounding until the layouts of an fp32 run differed visibly.
        self._dtype = torch.float32 if config.mixed_precision == "no" else torch.bfloat16
        return torch.optim.AdamW(groups, **adam_options(config), fused=True)

    def update(self) -> None:
        matrices = [each for each in self.parameters() if "momentum" in each.state]
        # Matrices of like size are worked on at the same time, so that no rank waits long.
        matrices.sort(key=lambda each: each.whole_shape.numel())
        for each in matrices:
            each.gradient.lerp_(each.state["momentum"].lerp_(each.gradient, 1 - _MOMENTUM), _MOMENTUM)
            each.shard.grad = None
        self.inner.step()
        directions = self._shard_group.map_whole(
            partial(orthogonalized, dtype=self._dtype),
            [each.gradient for each in matrices],
            [each.whole_shape for each in matrices],
        )
        for (_, shape, shard, _, _, group), direction in zip(matrices, directions, strict=True):
            size = _ADAM_SIZE * max(shape) ** 0.5
            shard.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"] * size)


def orthogonalized(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the matrix with all of its singular values near one, computed in `dtype`."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T, dtype).T
    wide = matrix.to(dtype)
    wide = wide / wide.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = wide.addmm(gram.addmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), wide, beta=_LINEAR)
    return wide.to(matrix.dtype)
