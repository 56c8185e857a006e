"""Weights that are read only when asked for, and only the rows asked for."""

import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from shardtrain.utils.errors import ShardtrainError, explain_os_errors, first_few
from shardtrain.utils.files import refuse_lfs_pointer
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import log
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.tensorfile import read_header
from shardtrain.utils.tensors import bytes_of
from shardtrain.utils.torch_internals import current_names, expected_surplus

# The attention layers of early diffusers files, among them SD 1.x's VAE.
_OLD_ATTENTION = {".to_q.": ".query.", ".to_k.": ".key.", ".to_v.": ".value.", ".to_out.0.": ".proj_attn."}
_ROWS_AT_ONCE = 4096

_untied: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    read: Callable[[slice], torch.Tensor]
    # The whole tensor as a view of its file, if it has one. The ranks of a host share such pages.
    mapped: torch.Tensor | None = None

    @staticmethod
    def computed(shape: tuple[int, ...], compute: Callable[[], torch.Tensor]) -> "LazyTensor":
        return LazyTensor(tuple(shape), lambda rows: compute()[rows] if shape else compute())

    @staticmethod
    def of(tensor: torch.Tensor) -> "LazyTensor":
        return LazyTensor.computed(tensor.shape, lambda: tensor)

    def reporting_to(self, on_read: Callable[[], object]) -> "LazyTensor":
        def read(rows: slice) -> torch.Tensor:
            on_read()
            return self.read(rows)

        return replace(self, read=read)

    def whole(self) -> torch.Tensor:
        return self.read(slice(0, self.shape[0] if self.shape else 1))


Weights = dict[str, LazyTensor]


def pretrained_weights(model: nn.Module, location: ModelLocation) -> Weights:
    """Return the weights at `location` under the names that `model` uses. Refuse them unless they fit it.

    Parameters that the config ties, but for which the files hold different values, are untied in `model`.
    """
    state = model.state_dict(keep_vars=True)
    named, unused = _match_keys(model, state, location)
    _untie_what_differs(model, state, named)
    found = {id(state[name]): lazy for name, lazy in named.items()}
    problems = []
    for name, tensor in state.items():
        if id(tensor) not in found:
            # A buffer that the file lacks keeps the value that the constructor computed.
            if isinstance(tensor, nn.Parameter):
                problems.append(f"{name} is missing")
        elif (shape := found[id(tensor)].shape) != tuple(tensor.shape):
            problems.append(f"{name} has shape {list(shape)} instead of {list(tensor.shape)}")
    if problems:
        raise ShardtrainError(
            f"{location}: the weights do not fit the {type(model).__name__} of its config: {first_few(problems)}"
        )
    harmless = re.compile("|".join([r"position_ids$", r"lm_head\.weight$", *expected_surplus(model)]))
    for say, is_harmless in ((log.info, True), (log.warning, False)):
        if keys := [key for key in unused if bool(harmless.search(key)) == is_harmless]:
            say(f"{location}: the {type(model).__name__} of its config has no use for {first_few(keys, 3)}")
    return {name: found[id(tensor)] for name, tensor in state.items() if id(tensor) in found}


def _match_keys(model: nn.Module, state: dict[str, torch.Tensor], location: ModelLocation) -> tuple[Weights, list[str]]:
    """Return the stored tensors by the model's names for them, in its order, and the keys of those left over."""
    stored = [(key, path, lazy) for path in location.weight_files().parts for key, lazy in file_weights(path).items()]
    names = {spelling: name for name in state for spelling in _spellings(name)}
    claims: dict[str, tuple[str, LazyTensor]] = {}
    unused = []
    renamed = current_names(model, [key for key, *_ in stored], state)
    for (key, path, lazy), current in zip(stored, renamed, strict=True):
        if current not in names:
            unused.append(key)
        elif (first := claims.setdefault(names[current], (f"{key} in {path.name}", lazy)))[1] is not lazy:
            if not _are_equal(first[1], lazy):
                raise ShardtrainError(
                    f"{location}: {first[0]} and {key} in {path.name} are both the model's {names[current]}, "
                    "and they differ. Remove the one that is not meant."
                )
            unused.append(f"a second copy of {key}")
    return {name: claims[name][1] for name in state if name in claims}, unused


def _untie_what_differs(model: nn.Module, state: dict[str, torch.Tensor], stored: Weights) -> None:
    """Believe the files over the config, as `from_pretrained` does. A config that omits the key ties by default."""
    first: dict[torch.Tensor, LazyTensor] = {}
    for name, lazy in stored.items():
        tensor = state[name]
        if isinstance(tensor, nn.Parameter) and not _are_equal(first.setdefault(tensor, lazy), lazy):
            owner, _, key = name.rpartition(".")
            state[name] = nn.Parameter(torch.empty_like(tensor), tensor.requires_grad)
            setattr(model.get_submodule(owner), key, state[name])
            _untied.add(model)


def _are_equal(one: LazyTensor, other: LazyTensor) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    starts = range(0, one.shape[0] if one.shape else 1, _ROWS_AT_ONCE)
    chunks = (slice(start, start + _ROWS_AT_ONCE) for start in starts)
    return all(torch.equal(one.read(rows), other.read(rows)) for rows in chunks)


def was_untied(model: nn.Module) -> bool:
    return model in _untied


def _spellings(name: str) -> Iterator[str]:
    # transformers 5 dropped this prefix from CLIPTextModel, but published files have it.
    yield f"text_model.{name}"
    for current, old in _OLD_ATTENTION.items():
        if current in name:
            yield name.replace(current, old)
    yield name


def file_weights(path: Path) -> Weights:
    """Open a file of weights without reading any."""
    refuse_lfs_pointer(path)
    if path.suffix != ".safetensors":
        return {name: LazyTensor.of(tensor) for name, tensor in load_pickled(path).items()}
    try:
        version, mapped, located = _version(path.stat()), load_file(path), read_header(path)
    except (SafetensorError, OSError) as error:
        raise ShardtrainError(f"{path}: damaged or incomplete ({error})") from error
    return {
        name: LazyTensor(
            tuple(tensor.shape), partial(_read_rows, path, version, located[name][1], tensor.to("meta")), tensor
        )
        for name, tensor in mapped.items()
    }


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _read_rows(path: Path, version: tuple[int, int], position: int, whole: torch.Tensor, rows: slice) -> torch.Tensor:
    """Read rows in one go. On Lustre, BeeGFS and NFS, faulting them in page by page is many times slower."""
    note_progress()
    wanted = whole[rows] if whole.ndim else whole
    tensor = torch.empty(wanted.shape, dtype=wanted.dtype)
    with explain_os_errors(path), path.open("rb") as file:
        file.seek(position + int(wanted.storage_offset()) * wanted.itemsize)
        is_short = tensor.numel() and file.readinto(bytes_of(tensor)) != tensor.nbytes
        if is_short or _version(os.fstat(file.fileno())) != version:
            raise ShardtrainError(f"{path}: was {'cut short' if is_short else 'changed'} after it was opened")
    return tensor


def load_pickled(path: Path) -> dict[str, Any]:
    """Map a file of `torch.save`, allowing only tensors and plain data."""
    try:
        # Files from before torch 1.6 are not zip archives, and cannot be mapped.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ShardtrainError(f"{path}: holds more than plain tensors, so it is not safe to load") from error
    except (RuntimeError, EOFError, OSError) as error:
        raise ShardtrainError(f"{path}: damaged or incomplete ({error})") from error
