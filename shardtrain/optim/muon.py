"""Muon (Jordan et al., 2024), which orthogonalises each matrix's momentum. All else trains with AdamW.

torch's own step takes only whole matrices, so every rank would have to gather and orthogonalise all of them.
"""

from typing import Any

import torch

from shardtrain.config.groups.optimizers import AdamSettings, WeightDecaySettings
from shardtrain.config.schema import TrainConfig
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.lists import ParameterList, in_lists
from shardtrain.optim.optimizer import Optimizer, StateEntry
from shardtrain.utils import foreach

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
        return torch.optim.AdamW(groups, **AdamW.options(config), fused=True)

    def update(self) -> None:
        matrices = ParameterList(each for each in self.parameters() if "momentum" in each.state)
        for each in matrices:
            each.shard.grad = None
        self.inner.step()
        if not matrices:
            return
        foreach.lerp_(matrices.state("momentum"), matrices.gradients, 1 - _MOMENTUM)
        foreach.lerp_(matrices.gradients, matrices.state("momentum"), _MOMENTUM)
        foreach.mul_(matrices.shards, [1 - each.group["lr"] * each.group["weight_decay"] for each in matrices])
        # Stacks of like size are worked on at the same time, so that no rank waits long.
        lists = in_lists(matrices, by_shape=True, whole_on=self._shard_group.size)
        lists.sort(key=lambda each: len(each) * each[0].whole_shape.numel())
        # The rows come first in a stack, since they are what the ranks share out.
        directions = self._shard_group.map_whole(
            lambda stack: orthogonalized(stack.transpose(0, 1), self._dtype).transpose(0, 1),
            (torch.stack(each.gradients, dim=1) for each in lists),
            [torch.Size([each[0].whole_shape[0], len(each), each[0].whole_shape[1]]) for each in lists],
        )
        for alike, stack in zip(lists, directions, strict=True):
            size = _ADAM_SIZE * max(alike[0].whole_shape) ** 0.5
            foreach.add_(alike.shards, stack.transpose(0, 1).contiguous().unbind(), alpha=-alike[0].group["lr"] * size)


def orthogonalized(matrices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a stack of matrices with all of their singular values near one, computed in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT, dtype).mT
    wide = matrices.to(dtype)
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = wide.bmm(wide.mT)
        wide = wide.baddbmm(gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), wide, beta=_LINEAR)
    return wide.to(matrices.dtype)
