"""Adafactor (Shazeer and Stern, 2018), as diffusers' scripts set up transformers': a given rate, no momentum.

It keeps a matrix's second moment as the means of its rows and of its columns. The packaged step takes whole tensors.
"""

from typing import Any

import torch

from shardtrain.config.groups.optimizers import WeightDecaySettings
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import constant
from shardtrain.optim.lists import ParameterList, in_lists
from shardtrain.optim.optimizer import Optimizer, StateEntry
from shardtrain.utils import foreach

_EPSILON, _DECAY_EXPONENT = 1e-30, -0.8


class Adafactor(Optimizer):
    name = "adafactor"
    settings_groups = (WeightDecaySettings,)
    is_elementwise = False

    @classmethod
    def state_of(cls, name: str, shape: torch.Size) -> dict[str, StateEntry]:
        if len(shape) < 2:
            return {"step": StateEntry(), "exp_avg_sq": StateEntry(shape, is_sharded=True)}
        # A convolution is a stack of small matrices, none of which spans ranks.
        columns = StateEntry((*shape[:-2], shape[-1]), is_sharded=len(shape) > 2)
        return {"step": StateEntry(), "row_means": StateEntry(shape[:-1], is_sharded=True), "column_means": columns}

    def build(self, groups: list[dict[str, Any]], config: TrainConfig) -> torch.optim.Optimizer:
        return torch.optim.Optimizer(groups, {"weight_decay": config.of(WeightDecaySettings).adam_weight_decay})

    def update(self) -> None:
        parameters = ParameterList(self.parameters())
        foreach.add_(parameters.state("step"), 1)
        weight = parameters[0].state["step"] ** _DECAY_EXPONENT
        for vectors in in_lists([each for each in parameters if each.shard.ndim < 2]):
            _normalize_vectors(vectors, weight)
        lists = in_lists(parameters, by_shape=True)
        if factored := [each for each in lists if each[0].shard.ndim >= 2]:
            self._update_factors(factored, weight)
            for each in factored:
                _normalize_matrices(each)
        self._apply(lists)

    def _update_factors(self, lists: list[ParameterList], weight: torch.Tensor) -> None:
        rows, columns = [], []
        for each in lists:
            squares = torch.stack(each.gradients).square_()
            rows.append(squares.mean(dim=-1))
            columns.append(squares.sum(dim=-2))
        foreach.div_(columns, [each[0].whole_shape[-2] for each in lists])
        if spanning := [means for means, each in zip(columns, lists, strict=True) if each[0].shard.ndim == 2]:
            totals = self.sum_over_shards(torch.cat([means.flatten() for means in spanning]))
            foreach.copy_(spanning, foreach.views_like(totals, spanning))
        averages = [tensor for key in ("row_means", "column_means") for each in lists for tensor in each.state(key)]
        _average(averages, [means for stacked in (*rows, *columns) for means in stacked], weight)

    def _apply(self, lists: list[ParameterList]) -> None:
        """Step along the normalised gradients. One whose root mean square is over one is scaled down to that."""
        parameters = ParameterList(parameter for each in lists for parameter in each)
        squares = torch.stack(foreach.norm(parameters.gradients, 2, torch.float64)).square()
        counts = constant([float(each.whole_shape.numel()) for each in parameters], squares.device)
        sizes = (self.sum_over_shards(squares) / counts).sqrt().clamp(min=1).float()
        foreach.mul_(parameters.shards, [1 - each.group["lr"] * each.group["weight_decay"] for each in parameters])
        for each, size in zip(lists, sizes.split(list(map(len, lists))), strict=True):
            directions = torch.stack(each.gradients).div_(size.view(-1, *[1] * each[0].shard.ndim))
            foreach.add_(each.shards, directions.unbind(), alpha=-each[0].group["lr"])


def _average(averages: list[torch.Tensor], squares: list[torch.Tensor], weight: torch.Tensor) -> None:
    """Move each average towards its squares, which are overwritten. torch's own takes no weight on the device."""
    foreach.add_(squares, _EPSILON)
    foreach.mul_(squares, weight)
    foreach.mul_(averages, 1 - weight)
    foreach.add_(averages, squares)


def _normalize_vectors(vectors: ParameterList, weight: torch.Tensor) -> None:
    """Update the second moments, and divide the gradients by their roots."""
    _average(vectors.state("exp_avg_sq"), foreach.mul(vectors.gradients, vectors.gradients), weight)
    foreach.div_(vectors.gradients, foreach.sqrt(vectors.state("exp_avg_sq")))


def _normalize_matrices(alike: ParameterList) -> None:
    """Divide gradients of one shape by the roots of their second moments."""
    rows, columns = (torch.stack(alike.state(key)) for key in ("row_means", "column_means"))
    # The mean of all squares is that of the column means too, and those are whole on every rank.
    rows /= columns.mean(dim=-1, keepdim=True)
    foreach.sqrt_([rows, columns])
    foreach.div_(alike.gradients, (rows.unsqueeze(-1) * columns.unsqueeze(-2)).unbind())
