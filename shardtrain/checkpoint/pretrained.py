"""Saving a live model, sharded or not, as its stock `save_pretrained` would."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain.checkpoint.export import ExportOptions, is_model_weights, parse_size, write_export
from shardtrain.checkpoint.manifest import Export
from shardtrain.checkpoint.tensorfile import Chunk, TensorSpec
from shardtrain.checkpoint.tensors import bytes_of, spec_of
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import publishing
from shardtrain.runtime.private import stock_class
from shardtrain.runtime.world import World, join
from shardtrain.sharding.shards import gathered
from shardtrain.sharding.wrap import reshard


def save_pretrained(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "10GB",
) -> None:
    """Write a folder that the stock class's `from_pretrained` loads.

    Every rank calls this. Rank 0 writes, holding one whole tensor at a time; if it fails, all ranks raise.
    """
    world = join()
    reshard(model)
    state = model.state_dict(keep_vars=True)
    export = model_export(model, "", {name: name for name in untied_names(model)})
    code = spec_of(torch.empty(0, dtype=dtype)).dtype if dtype else None
    options = ExportOptions(code, parse_size(max_shard_size))
    source = _LiveSource(state, world)
    if not world.is_main:
        source.serve()
    with world.channel.together():
        if world.is_main:
            try:
                with publishing(Path(save_directory), is_model_weights) as scratch:
                    write_export(export, source, scratch, options)
            except OSError as error:
                raise ShardtrainError(f"could not write to {save_directory}: {error}") from error
            finally:
                source.dismiss()


def untied_names(model: nn.Module) -> list[str]:
    """The state dict's keys, with a tied weight under its first name only, as stock files have it."""
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), name)
    return list(first_names.values())


def model_export(model: Any, folder: str, stored_names: dict[str, str]) -> Export:
    """The export of a diffusers or transformers model, given where each of its keys is stored."""
    class_name = stock_class(model).__name__
    if hasattr(model, "to_json_string"):
        config = {**json.loads(model.to_json_string()), "_class_name": class_name}
        config.pop("_name_or_path", None)
        return Export(folder, "diffusion_pytorch_model.safetensors", stored_names, config)
    config = {**json.loads(model.config.to_json_string()), "architectures": [class_name]}
    config.pop("dtype", None)  # It described the base model's file. Without it, loaders go by the weights.
    keys = {published_name(model, name): stored for name, stored in stored_names.items()}
    return Export(folder, "model.safetensors", keys, config)


def published_name(model: nn.Module, name: str) -> str:
    """transformers 5 dropped a prefix from CLIPTextModel. With it, every version and every tool finds the key."""
    return f"text_model.{name}" if stock_class(model).__name__ == "CLIPTextModel" else name


class _LiveSource:
    """Rank 0 asks for tensors by name, and the other ranks join each gather until they are dismissed."""

    def __init__(self, state: dict[str, torch.Tensor], world: World) -> None:
        self._state = state
        self._channel = world.channel

    def spec(self, name: str) -> TensorSpec:
        return spec_of(self._state[name])

    def chunks(self, name: str) -> Iterator[Chunk]:
        self._channel.broadcast(name)
        yield bytes_of(gathered(self._state[name]))

    def serve(self) -> None:
        while (name := self._channel.broadcast(None)) is not None:
            gathered(self._state[name])

    def dismiss(self) -> None:
        self._channel.broadcast(None)
