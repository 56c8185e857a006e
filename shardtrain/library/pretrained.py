"""Saving a live model, sharded or not, as its stock `save_pretrained` would."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardtrain.distributed.world import join
from shardtrain.export.lora.adapters import adapter_names, complete_lora_export, component_name
from shardtrain.export.model_files import model_export
from shardtrain.export.writer import (
    ExportOptions,
    is_model_weights,
    parse_size,
    write_export,
)
from shardtrain.sharding.shards import gathered
from shardtrain.sharding.unwrapping import stock_state
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_replace_entries
from shardtrain.utils.tensorfile import Chunk, TensorSpec
from shardtrain.utils.tensors import bytes_of, spec_of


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
    folder = Path(save_directory)

    def on_main(action: Callable[..., Any], *arguments: Any) -> Any:
        def write() -> Any:
            try:
                return action(*arguments)
            except OSError as error:
                raise ShardtrainError(f"could not write to {folder}: {error}") from error

        return world.channel.on_main(write)

    with stock_state(model) as state, ExitStack() as stack:
        component = component_name(model)
        source = _LiveTensors({f"{component}.{name}": tensor for name, tensor in state.items()})
        added = adapter_names(model, state)
        base = {name: tensor for name, tensor in state.items() if name not in added}
        exports = [model_export(model, "", base, f"{component}."), complete_lora_export(model, component, added)]
        scratch = on_main(stack.enter_context, atomic_replace_entries(folder, is_model_weights))
        for export in filter(lambda export: export.keys, exports):
            write_export(export, source, scratch, options, call=on_main)
        on_main(stack.close)


class _LiveTensors(NamedTuple):
    """A source of a model's tensors, which may be sharded."""

    tensors: dict[str, torch.Tensor]

    def spec(self, name: str) -> TensorSpec:
        return spec_of(self.tensors[name])

    def chunks(self, name: str) -> Iterator[Chunk]:
        # Gathered at once, since every rank must take part and only rank 0 iterates.
        return map(bytes_of, [gathered(self.tensors[name])])
