"""The state of any torch optimizer as JSON and tensors, with no pickle.

A value in the JSON is a number, a string, null, or an object whose `kind` says what it stands for.
"""

import json
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from shardtrain.checkpoint.manifest import OPTIMIZER
from shardtrain.distributed.world import World
from shardtrain.library.agreement import differs_between_ranks, fingerprint
from shardtrain.library.guards import parameters_of
from shardtrain.sharding.shards import LocalRows, gathered, laid_out_like, local, local_rows
from shardtrain.sharding.weights.lazy import Weights
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.tensors import TORCH_DTYPES
from shardtrain.utils.torch_internals import quantises_its_state

Parameters = Mapping[str, nn.Parameter]

# Settings that only the program can give, and that it gives again when it builds the optimizer.
_FROM_PROGRAM = {"kind": "from_program"}
_SEQUENCES = {"list": list, "tuple": tuple}


def require_storable(optimizer: torch.optim.Optimizer, name: str) -> None:
    try:
        if quantises_its_state(optimizer):
            raise ShardtrainError("its state is quantised")
        if extra := sorted(optimizer.state_dict().keys() - {"state", "param_groups"}):
            raise ShardtrainError(f'it keeps "{extra[0]}" outside `state` and `param_groups`')
        owned = {str(index): parameter for index, parameter in enumerate(parameters_of(optimizer))}
        _Encoder().describe(optimizer, owned, name)
    except ShardtrainError as error:
        raise ShardtrainError(
            f'the {type(optimizer).__name__} of "{name}" cannot be saved, since {error}: '
            "use an optimizer that holds only plain tensors, numbers, strings, and lists or dicts of those"
        ) from error


def capture_optimizer(
    optimizer: torch.optim.Optimizer, parameters: Parameters, name: str, world: World
) -> tuple[dict[str, LocalRows], list[Any]]:
    """Return the tensors to store for `parameters`, and the JSON: one for all ranks, or one for each.

    Every rank must call this.
    """
    encoder = _Encoder()
    description = encoder.describe(optimizer, parameters, name)
    parts = {key: LocalRows.of(tensor) for key, tensor in encoder.rows.items()}
    parts |= {key: LocalRows.of(gathered(tensor)) for key, tensor in encoder.distributed.items()}
    if differs_between_ranks((json.dumps(description), fingerprint(encoder.plain.values())), world):
        parts |= {f"{key}@{world.rank}": LocalRows(t.detach(), 0, t.shape) for key, t in encoder.plain.items()}
        descriptions = world.channel.gather({**description, "local_size": _local_size(parameters)})
    else:
        parts |= {key: LocalRows.of(tensor) for key, tensor in encoder.plain.items()}
        descriptions = [description]
    return {f"{OPTIMIZER}/{key}": part for key, part in parts.items()}, descriptions


def optimizer_restorer(
    optimizer: torch.optim.Optimizer, parameters: Parameters, descriptions: list[Any], stored: Weights, world: World
) -> Callable[[], None]:
    """Check that the stored state fits, and return what puts it in place. Other models' state is left alone."""
    description, is_per_rank = descriptions[world.rank % len(descriptions)], len(descriptions) > 1
    if is_per_rank and (len(descriptions) != world.size or description["local_size"] != _local_size(parameters)):
        raise ShardtrainError(
            "each rank's optimizer kept a state of its own, which cannot be divided anew: "
            f"resume on {len(descriptions)} ranks, sharded as before"
        )
    if len(description["groups"]) != len(optimizer.param_groups):
        raise ShardtrainError(
            f"the optimizer had {len(description['groups'])} parameter groups, and now has "
            f"{len(optimizer.param_groups)}: build it as it was built then"
        )
    groups = _group_numbers(optimizer, parameters)
    for key in description["state"]:
        if key not in groups or groups[key] != description["group_of"].get(key, groups[key]):
            raise ShardtrainError(f"{key} has left its parameter group: build the optimizer as it was built then")
    decoder = _Decoder(stored, f"@{world.rank}" * is_per_rank)

    def restore() -> None:
        first = parameters_of(optimizer)[0]
        for group, settings in zip(optimizer.param_groups, description["groups"], strict=True):
            for key, value in settings.items():
                group[key] = decoder.decode(value, first, group.get(key))
        for parameter in parameters.values():
            optimizer.state.pop(parameter, None)
        for key, fields in description["state"].items():
            parameter, group = parameters[key], optimizer.param_groups[groups[key]]
            state = optimizer.state[parameter] = decoder.decode(fields, parameter)
            # This is torch's rule, which also holds if the state was saved on another kind of device.
            if torch.is_tensor(step := state.get("step")) and (group.get("fused") or group.get("capturable")):
                state["step"] = step.to(parameter.device)
        for key, value in description["shared"].items():
            optimizer.state[key] = decoder.decode(value, first)

    return restore


def describe_legacy_state(groups: list[dict[str, Any]], stored: Weights, parameters: Parameters) -> dict[str, Any]:
    """Describe a state that is stored without JSON, and so is all scalars and tensors like the parameters."""
    fields: dict[str, list[Any]] = {}
    for name, lazy in stored.items():
        key, _, field = name.rpartition(".")
        if lazy.shape and lazy.shape != tuple(parameters[key].shape):
            raise ShardtrainError(f"the release that wrote it could not store {name}: load only the model's folder")
        kind = "rows" if lazy.shape else "plain"
        fields.setdefault(key, []).append([field, {"kind": kind, "name": name, "on_host": field == "step"}])
    return {
        "groups": [
            {key: {"kind": "tuple", "items": v} if isinstance(v, list) else v for key, v in group.items()}
            for group in groups
        ],
        "group_of": {},
        "state": {key: {"kind": "dict", "items": items} for key, items in fields.items()},
        "shared": {},
    }


class _Encoder:
    """An encoder of values as JSON, which collects their tensors by how the ranks hold them."""

    def __init__(self) -> None:
        # These are sharded like their parameter, spread over the ranks in some other way, and not spread at all.
        self.rows: dict[str, torch.Tensor] = {}
        self.distributed: dict[str, torch.Tensor] = {}
        self.plain: dict[str, torch.Tensor] = {}

    def describe(self, optimizer: torch.optim.Optimizer, parameters: Parameters, name: str) -> dict[str, Any]:
        return {
            "groups": [
                {key: self._encode(v, f"{name}:param_groups.{n}.{key}") for key, v in group.items() if key != "params"}
                for n, group in enumerate(optimizer.param_groups)
            ],
            "group_of": _group_numbers(optimizer, parameters),
            "state": {
                key: self._encode(optimizer.state[parameter], key, parameter)
                for key, parameter in parameters.items()
                if optimizer.state.get(parameter)
            },
            "shared": {
                key: self._encode(v, f"{name}:state.{key}")
                for key, v in optimizer.state.items()
                if isinstance(key, str)
            },
        }

    def _encode(self, value: Any, name: str, parameter: torch.Tensor | None = None) -> Any:
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, name, parameter)
        if isinstance(value, np.generic):
            value = value.item()
        if parameter is None and (callable(value) or isinstance(value, torch.dtype | torch.device | Enum)):
            return _FROM_PROGRAM
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [self._encode(item, f"{name}.{index}", parameter) for index, item in enumerate(value)]
            return {"kind": "list" if isinstance(value, list) else "tuple", "items": items}
        if isinstance(value, dict) and all(isinstance(key, int | str) for key in value):
            items = [[key, self._encode(item, f"{name}.{key}", parameter)] for key, item in value.items()]
            return {"kind": "dict", "items": items}
        raise ShardtrainError(f"{name.rpartition('.')[2]} is of type {type(value).__name__}")

    def _encode_tensor(self, tensor: torch.Tensor, name: str, parameter: torch.Tensor | None) -> dict[str, Any]:
        rows = local(tensor)
        if type(rows) is not torch.Tensor or rows.layout != torch.strided or rows.dtype not in TORCH_DTYPES.values():
            raise ShardtrainError(
                f"{name.rpartition('.')[2]} is a {type(rows).__name__} of {rows.dtype}, {rows.layout}"
            )
        if not isinstance(tensor, DTensor):
            self.plain[name] = tensor
            on_host = tensor.is_cpu and (parameter is None or not tensor.ndim or not parameter.is_cpu)
            return {"kind": "plain", "name": name, "on_host": on_host}
        layout = (parameter.shape, parameter.placements) if isinstance(parameter, DTensor) else None
        if layout == (tensor.shape, tensor.placements):
            self.rows[name] = tensor
            return {"kind": "rows", "name": name}
        self.distributed[name] = tensor
        return {"kind": "distributed", "name": name, "dim": getattr(tensor.placements[-1], "dim", None)}


class _Decoder:
    def __init__(self, stored: Weights, rank_suffix: str) -> None:
        self._stored, self._rank_suffix = stored, rank_suffix

    def decode(self, value: Any, parameter: Any, current: Any = None) -> Any:
        """Rebuild a value for `parameter`'s device and mesh. `current` is what the optimizer holds in its place."""
        if not isinstance(value, dict) or "kind" not in value:
            return value
        kind = value["kind"]
        if value == _FROM_PROGRAM:
            return current
        if kind in _SEQUENCES:
            held = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
            return _SEQUENCES[kind](self.decode(item, parameter, held.get(i)) for i, item in enumerate(value["items"]))
        if kind == "dict":
            held = current if isinstance(current, dict) else {}
            return {key: self.decode(item, parameter, held.get(key)) for key, item in value["items"]}
        if kind == "plain":
            whole = self._stored[value["name"] + self._rank_suffix].whole()
            if isinstance(current, torch.Tensor):
                return whole.to(current.device)
            return whole if value["on_host"] else whole.to(parameter.device)
        lazy = self._stored[value["name"]]
        if kind == "rows":
            return laid_out_like(lazy.read(local_rows(parameter)).to(parameter.device), parameter)
        whole = lazy.whole().to(parameter.device)
        if not isinstance(parameter, DTensor):
            return whole
        last = Replicate() if value["dim"] is None else Shard(value["dim"])
        placements = [*[Replicate()] * (parameter.device_mesh.ndim - 1), last]
        return distribute_tensor(whole, parameter.device_mesh, placements, src_data_rank=None).to(parameter.device)


def _group_numbers(optimizer: torch.optim.Optimizer, parameters: Parameters) -> dict[str, int]:
    numbers = {id(p): number for number, group in enumerate(optimizer.param_groups) for p in group["params"]}
    return {key: numbers[id(parameter)] for key, parameter in parameters.items() if id(parameter) in numbers}


def _local_size(parameters: Parameters) -> int:
    return sum(local(parameter).numel() for parameter in parameters.values())
