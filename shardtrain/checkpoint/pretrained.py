"""Saving a live model, sharded or not, as its stock `save_pretrained` would."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from shardtrain.checkpoint.adapters import lora_export
from shardtrain.checkpoint.export import ExportOptions, is_model_weights, parse_size, write_export
from shardtrain.checkpoint.manifest import Export
from shardtrain.checkpoint.model_files import model_export
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import publishing
from shardtrain.runtime.private import unwrapped
from shardtrain.runtime.tensorfile import Chunk, TensorSpec
from shardtrain.runtime.tensors import bytes_of, spec_of
from shardtrain.runtime.world import World, join
from shardtrain.sharding.shards import gathered
from shardtrain.sharding.unwrapping import stock_state


def save_pretrained(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "10GB",
) -> None:
    """Write a folder that the stock class's `from_pretrained` loads.

    Every rank calls this. Rank 0 writes, holding one whole tensor at a time; if it fails, all ranks raise.
    `model` may be wrapped in any way that `summon_full_params` takes. A LoRA adapter in it is written beside the
    base weights, in the file that `load_lora_weights` reads.
    """
    world = join()
    options = ExportOptions(spec_of(torch.empty(0, dtype=dtype)).dtype if dtype else None, parse_size(max_shard_size))
    with stock_state(model) as state:
        component = _component_name(model)
        exports = [model_export(model, "", state, f"{component}."), lora_export({component: model})]
        source = _LiveSource({f"{component}.{name}": tensor for name, tensor in state.items()}, world)
        if not world.is_main:
            source.serve()
        with world.channel.together():
            if world.is_main:
                _write([export for export in exports if export.keys], source, Path(save_directory), options)


def _write(exports: list[Export], source: "_LiveSource", folder: Path, options: ExportOptions) -> None:
    try:
        with publishing(folder, is_model_weights) as scratch:
            for export in exports:
                write_export(export, source, scratch, options)
    except OSError as error:
        raise ShardtrainError(f"could not write to {folder}: {error}") from error
    finally:
        source.dismiss()


def _component_name(model: nn.Module) -> str:
    """What a pipeline calls such a model, which is how a LoRA file's keys begin."""
    stock = unwrapped(model)
    if not hasattr(stock, "to_json_string"):
        return "text_encoder"
    return "unet" if "UNet" in type(stock).__name__ else "transformer"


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
