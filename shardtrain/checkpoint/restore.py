"""This module opens a checkpoint's tensors as lazy weights, of which each rank reads its own rows."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from shardtrain.checkpoint.manifest import EMA, MODEL, OPTIMIZER, DamagedCheckpoint
from shardtrain.checkpoint.reader import Checkpoint, Group
from shardtrain.distributed.world import World
from shardtrain.sharding.lazy_weights import LazyTensor, Weights
from shardtrain.utils.log import PATIENCE_SECONDS, progress_bar
from shardtrain.utils.tensors import TORCH_DTYPES, bytes_of


@dataclass(frozen=True)
class CheckpointTensors:
    """This is what training resumes from."""

    weights: Weights
    optimizer: Weights
    # Empty if there is no EMA.
    averages: Weights
    ema_steps: int

    @staticmethod
    def of(checkpoint: Checkpoint) -> "CheckpointTensors":
        weights, optimizer, averages = (stored_weights(checkpoint.group(name)) for name in (MODEL, OPTIMIZER, EMA))
        return CheckpointTensors(
            weights, optimizer, averages, (checkpoint.manifest.ema or {}).get("optimization_step", 0)
        )


def stored_weights(group: Group) -> Weights:
    return {name: LazyTensor(group.spec(name).shape, partial(_read, group, name)) for name in group.pieces}


def open_verified(path: Path, world: World) -> Checkpoint:
    """Check every byte, sharing the files out among the ranks. Damage raises on all of them."""
    problem = None
    try:
        checkpoint = Checkpoint(path)
        mine = sorted(checkpoint.manifest.files)[world.rank :: world.size]
        total = sum(checkpoint.manifest.files[name].size for name in mine)
        with progress_bar(f"verifying {path.name}", total, "B", delay=PATIENCE_SECONDS) as bar:
            checkpoint.verify(mine, bar.update)
    except (DamagedCheckpoint, OSError) as error:
        problem = str(error)
    if problems := [found for found in world.channel.gather(problem) if found]:
        raise DamagedCheckpoint(problems[0])
    return checkpoint


def _read(group: Group, name: str, rows: slice) -> torch.Tensor:
    spec = group.spec(name)
    shape = (rows.stop - rows.start, *spec.shape[1:]) if spec.shape else ()
    tensor = torch.empty(shape, dtype=TORCH_DTYPES[spec.dtype])
    if tensor.numel():
        group.read_rows(name, rows, bytes_of(tensor))
    return tensor
