"""A checkpoint's tensors as lazy weights, of which each rank reads its own rows."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardtrain.checkpoint.group import Group, Outline
from shardtrain.checkpoint.manifest import EMA, MODEL, OPTIMIZER, DamagedCheckpoint
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.distributed.world import World
from shardtrain.sharding.weights.lazy import LazyTensor, Weights
from shardtrain.utils.log import PATIENCE_SECONDS, progress_bar
from shardtrain.utils.tensors import TORCH_DTYPES, bytes_of


@dataclass(frozen=True)
class CheckpointTensors:
    """The tensors that training resumes from."""

    weights: Weights
    optimizer: Weights
    # Empty if there is no EMA.
    averages: Weights
    ema_steps: int

    @staticmethod
    def of(checkpoint: Checkpoint) -> "CheckpointTensors":
        weights, averages = (stored_weights(checkpoint.group(name)) for name in (MODEL, EMA))
        ema_steps = (checkpoint.manifest.ema or {}).get("optimization_step", 0)
        return CheckpointTensors(weights, _OptimizerState(checkpoint.group(OPTIMIZER)), averages, ema_steps)


class _OptimizerState(dict[str, LazyTensor]):
    """Optimizer tensors whose block scales are found on request, and not listed, as each rank names its own."""

    def __init__(self, group: Group) -> None:
        super().__init__(stored_weights(group))
        self._group = group

    def __missing__(self, name: str) -> LazyTensor:
        if (scales := self._group.scales(f"{OPTIMIZER}/{name}")) is None:
            raise KeyError(name)
        return stored_weights(scales)[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def stored_weights(group: Group) -> Weights:
    return {name: LazyTensor(group.spec(name).shape, partial(_read, group, name)) for name in group.pieces}


def open_verified(path: Path, world: World) -> Checkpoint:
    """Check every byte, sharing the files out among the ranks. Damage raises on all of them."""
    try:
        checkpoint = Checkpoint(path)
        mine = checkpoint.files.names[world.rank :: world.size]
        total = sum(checkpoint.manifest.files[name].size for name in mine)
        with progress_bar(f"verifying {path.name}", total, "B", delay=PATIENCE_SECONDS) as bar:
            outline, problem = checkpoint.verify(mine, bar.update), None
    except (DamagedCheckpoint, OSError) as error:
        outline, problem = Outline(), str(error)
    outline, problem = world.channel.reduce((outline, problem), lambda a, b: (a[0].merge(b[0]), a[1] or b[1]))
    if problem:
        raise DamagedCheckpoint(problem)
    checkpoint.outline = outline
    return checkpoint


def _read(group: Group, name: str, rows: slice) -> torch.Tensor:
    spec = group.spec(name)
    shape = (rows.stop - rows.start, *spec.shape[1:]) if spec.shape else ()
    tensor = torch.empty(shape, dtype=TORCH_DTYPES[spec.dtype])
    if tensor.numel():
        group.read_rows(name, rows, bytes_of(tensor))
    return tensor
