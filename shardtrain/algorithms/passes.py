"""The forward and backward passes of one phase, which training runs and the planner traces."""

from collections.abc import Callable
from functools import partial

import torch

from shardtrain.data.batches import Batch
from shardtrain.distributed.device import seed_global_generators
from shardtrain.methods.context import Loss
from shardtrain.sharding.data_parallel import DataParallel
from shardtrain.utils.seeds import derive_seed


def run_passes(
    loss_of: Callable[[Batch], Loss],
    batches: list[Batch],
    parallel: DataParallel,
    device: torch.device,
    scale: float = 1.0,
) -> dict[str, torch.Tensor]:
    """Leave the gradients, times `scale`, with `parallel`. Return this rank's "loss" and the loss's metrics."""
    totals: dict[str, torch.Tensor] = {}

    def forward(batch: Batch) -> torch.Tensor:
        seed_dropout(batch, device)
        loss, metrics = loss_of(batch)
        for name, value in {"loss": loss, **metrics}.items():
            totals[name] = totals.get(name, 0) + value.detach() / len(batches)
        return loss / len(batches) * scale

    parallel.accumulate_gradients([partial(forward, batch) for batch in batches])
    return totals


def seed_dropout(batch: Batch, device: torch.device) -> None:
    """Seed the global generators, which dropout draws from. They then need no place in a checkpoint."""
    seed_global_generators(derive_seed(batch.seeds[0], "dropout"), device)


def reseeded(batch: Batch, purpose: str, number: int) -> Batch:
    """Return the same samples with other draws."""
    return batch._replace(seeds=[derive_seed(seed, purpose, number) for seed in batch.seeds])
