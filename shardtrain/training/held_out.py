"""The loss on samples that training never sees, always at the same noise and timesteps."""

from contextlib import ExitStack

import torch

from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Precomputed, collate
from shardtrain.data.dataset import Dataset
from shardtrain.data.images import centred
from shardtrain.data.order import shuffled
from shardtrain.data.stream import Visit
from shardtrain.methods.loss import batch_loss
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.seeds import derive_seed
from shardtrain.runtime.world import World
from shardtrain.training.sampling import evaluating
from shardtrain.training.state import TrainState


def hold_out(dataset: Dataset, config: TrainConfig) -> tuple[Dataset, list[Visit]]:
    """The data to train on, and the visits that measure the loss."""
    count, seed = config.validation_samples, config.run_seed
    if not count:
        return dataset, []
    if count >= len(dataset):
        raise ShardtrainError(
            f"--validation_samples {count} would leave none of the {len(dataset)} samples to train on"
        )
    chosen = set(shuffled(len(dataset), derive_seed(seed, "held out"))[:count].tolist())
    kept, visits = Dataset({}, dataset.skipped), []
    for index, (size, item) in enumerate((size, item) for size, items in dataset.buckets.items() for item in items):
        if index in chosen:
            caption = item.captions[0] if item.captions else ""
            visits.append(
                Visit(item, centred(item.image.facts.size, size), caption, derive_seed(seed, "held out", index), 1.0)
            )
        else:
            kept.buckets.setdefault(size, []).append(item)
    return kept, visits


def held_out_loss(state: TrainState, visits: list[Visit], world: World) -> float:
    """A collective."""
    models, total = state.models, 0.0
    with state.averaged(), models.borrowing(models.names), ExitStack() as stack, torch.no_grad():
        for name in models.names:
            stack.enter_context(evaluating(models.loaded[name]))
        # Sharded models need every rank in every pass, so one with no sample left repeats the last.
        for first in range(0, len(visits), world.size):
            index = first + world.rank
            batch = collate(
                [visits[min(index, len(visits) - 1)]], 1, models.family.config.image_interpolation_mode, Precomputed()
            )
            loss = batch_loss(models.family, models.loaded, batch, world.device).item()
            total += loss if index < len(visits) else 0.0
    return sum(world.channel.gather(total)) / len(visits)
