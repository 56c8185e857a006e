"""Weights that are read only when asked for, and only the rows asked for."""

import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from shardtrain.runtime.errors import ShardtrainError, first_few
from shardtrain.runtime.hub import ModelLocation
from shardtrain.runtime.log import log

# The attention layers of early diffusers files, among them SD 1.x's VAE.
_OLD_ATTENTION = {".to_q.": ".query.", ".to_k.": ".key.", ".to_v.": ".value.", ".to_out.0.": ".proj_attn."}


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    read: Callable[[slice], torch.Tensor]

    @staticmethod
    def computed(shape: tuple[int, ...], compute: Callable[[], torch.Tensor]) -> "LazyTensor":
        return LazyTensor(tuple(shape), lambda rows: compute()[rows] if shape else compute())

    @staticmethod
    def of(tensor: torch.Tensor) -> "LazyTensor":
        return LazyTensor.computed(tensor.shape, lambda: tensor)

    def whole(self) -> torch.Tensor:
        return self.read(slice(0, self.shape[0] if self.shape else 1))


Weights = dict[str, LazyTensor]


def pretrained_weights(model: nn.Module, location: ModelLocation) -> Weights:
    """The weights at `location` under the names that `model` uses. Fails unless they fit it."""
    stored: dict[str, torch.Tensor] = {}
    for path in location.weight_files().parts:
        stored.update(_map_file(path))
    state = model.state_dict(keep_vars=True)
    found = {
        id(tensor): stored[spelling]
        for name, tensor in state.items()
        for spelling in _spellings(name)
        if spelling in stored
    }
    problems = []
    for name, tensor in state.items():
        if id(tensor) not in found:
            # A buffer that the file lacks keeps the value that the constructor computed.
            if isinstance(tensor, nn.Parameter):
                problems.append(f"{name} is missing")
        elif (shape := found[id(tensor)].shape) != tensor.shape:
            problems.append(f"{name} has shape {list(shape)} instead of {list(tensor.shape)}")
    if problems:
        raise ShardtrainError(
            f"{location}: the weights do not fit the {type(model).__name__} of its config: {first_few(problems)}"
        )
    known = {spelling for name in state for spelling in _spellings(name)}
    if unused := [key for key in stored if key not in known and not key.endswith("position_ids")]:
        log.warning(f"{location}: the {type(model).__name__} of its config has no use for {first_few(unused, 3)}")
    return {name: LazyTensor.of(found[id(tensor)]) for name, tensor in state.items() if id(tensor) in found}


def _spellings(name: str) -> Iterator[str]:
    # transformers 5 dropped this prefix from CLIPTextModel, but published files have it.
    yield f"text_model.{name}"
    for current, old in _OLD_ATTENTION.items():
        if current in name:
            yield name.replace(current, old)
    yield name


def _map_file(path: Path) -> dict[str, torch.Tensor]:
    """Tensors backed by the file: untouched rows are never read, and ranks on a host share the pages."""
    if path.suffix != ".safetensors":
        return load_pickled(path)
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise ShardtrainError(f"{path}: damaged or incomplete ({error})") from error


def load_pickled(path: Path) -> dict[str, Any]:
    """A file of `torch.save`, mapped, and restricted to tensors and plain data."""
    try:
        # Files from before torch 1.6 are not zip archives, and cannot be mapped.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ShardtrainError(f"{path}: holds more than plain tensors, so it is not safe to load") from error
    except (RuntimeError, EOFError, OSError) as error:
        raise ShardtrainError(f"{path}: damaged or incomplete ({error})") from error
