"""The frozen base of a model with adapters. Saved states leave it out, since the program loads it again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardtrain.distributed.world import World
from shardtrain.export.lora.adapters import adapter_names
from shardtrain.library.agreement import fingerprint
from shardtrain.sharding.shards import local, local_rows
from shardtrain.sharding.unwrapping import stock_tensors
from shardtrain.utils.errors import ShardtrainError, first_few

# How many of each tensor's first values are stored, to recognise the base by.
_SKETCHED = 4
# The base may be loaded in another dtype, and bf16 rounds by up to 2^-8.
_TOLERANCE = 2**-6


class FrozenBase:
    """The base as the program built it. What has changed since then cannot be left out."""

    def __init__(self, model: nn.Module) -> None:
        state = stock_tensors(model)
        added = adapter_names(model, state)
        base = {key: tensor for key, tensor in state.items() if key not in added}
        is_frozen = added and not any(tensor.requires_grad for tensor in base.values())
        self._fingerprints = {key: fingerprint([tensor]) for key, tensor in base.items()} if is_frozen else {}

    def changed(self, state: Mapping[str, torch.Tensor]) -> list[str]:
        """Return the keys of the base of which this rank's rows have changed."""
        return [
            key
            for key, tensor in state.items()
            if key in self._fingerprints and fingerprint([tensor]) != self._fingerprints[key]
        ]

    def unchanged(self, state: Mapping[str, torch.Tensor], world: World) -> list[str]:
        """Return the keys that need no saving. Every rank must call this.

        If any of the base's weights has changed there are none, since the adapter alone would no longer be the model.
        """
        own = self.changed(state)
        base_trains = any(tensor.requires_grad for key, tensor in state.items() if key in self._fingerprints)
        if world.channel.any(base_trains or any(isinstance(state[key], nn.Parameter) for key in own)):
            return []
        changed_buffers = set(world.channel.broadcast(own))
        return [key for key in state if key in self._fingerprints and key not in changed_buffers]


def sketch(tensors: Mapping[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
    """Describe the tensors in a few bytes each, whatever their layout. Only rank 0's result is complete."""
    return {key: {"shape": list(t.shape), "first": _first_values(t).tolist()} for key, t in tensors.items()}


def require_like(sketches: Mapping[str, Mapping[str, Any]], state: Mapping[str, torch.Tensor]) -> None:
    """Refuse another base. Only the ranks that hold a tensor's first row can tell."""
    differing = [
        key
        for key, each in sketches.items()
        if isinstance(state[key], nn.Parameter)
        and local_rows(state[key]).start == 0
        and not torch.allclose(_first_values(state[key]), torch.tensor(each["first"]).float(), _TOLERANCE, 1e-6, True)
    ]
    if differing:
        raise ShardtrainError(
            f"holds only the adapters, which were trained on other base weights ({first_few(differing, 3)}): "
            "load the base model that they were trained on"
        )


def _first_values(tensor: torch.Tensor) -> torch.Tensor:
    rows = local(tensor)
    return (rows[:1] if rows.ndim else rows).flatten()[:_SKETCHED].float().cpu()
