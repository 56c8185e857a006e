"""This module measures the loss on samples that training never sees, always at the same noise and timesteps."""

from contextlib import ExitStack
from itertools import groupby

import torch

from shardtrain.data.batches import Collator
from shardtrain.data.crops import crops, windows
from shardtrain.data.dataset import Dataset
from shardtrain.data.fields import Fields, text_fields
from shardtrain.data.images import centred
from shardtrain.data.order import shuffled
from shardtrain.data.stream import Visit
from shardtrain.distributed.world import World
from shardtrain.methods.method import Method
from shardtrain.training.evaluation.sampling import evaluating
from shardtrain.training.state import TrainState
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import PATIENCE_SECONDS, progress_bar
from shardtrain.utils.seeds import derive_seed


def hold_out(dataset: Dataset, fields: Fields, count: int, seed: int) -> tuple[Dataset, list[Visit]]:
    """Return the data to train on, and the visits that measure the loss."""
    if not count:
        return dataset, []
    if count >= (total := dataset.distinct_count()):
        raise ShardtrainError(f"--validation_samples {count} would leave none of the {total} samples to train on")
    chosen = set(shuffled(total, derive_seed(seed, "held out"))[:count].tolist())
    kept, visits = Dataset({}, dataset.skipped), []
    # A sample that is held out takes with it the copies that --folder_repeats made.
    samples = ((bucket, list(copies)) for bucket, items in dataset.buckets.items() for _, copies in groupby(items, id))
    for index, (bucket, copies) in enumerate(samples):
        if index in chosen:
            item = copies[0]
            values = crops(
                item, fields, bucket, centred(item.image.facts.size, bucket.size), windows(item, fields, bucket)[0]
            )
            values |= {field.name: item[field.name][0] for field in text_fields(fields)}
            visits.append(Visit(values, derive_seed(seed, "held out", index), 1.0))
        else:
            kept.buckets.setdefault(bucket, []).extend(copies)
    return kept, visits


def held_out_loss(state: TrainState, method: Method, visits: list[Visit], collate: Collator, world: World) -> float:
    """Return the mean loss of the weights that users would get. Every rank must call this."""
    models, total = state.models, 0.0
    names = [name for name in models.names if name not in method.family.sampling_models]
    with state.averaged(), models.borrowing(names), ExitStack() as stack, torch.no_grad():
        for name in names:
            stack.enter_context(evaluating(models.loaded[name]))
        # Sharded models need every rank in every pass, so one with no sample left repeats the last.
        rounds = range(world.rank, len(visits) + -len(visits) % world.size, world.size)
        bar = stack.enter_context(progress_bar("held-out loss", len(rounds), "sample", delay=PATIENCE_SECONDS))
        for index in rounds:
            with world.channel.together():
                batch = collate([visits[min(index, len(visits) - 1)]], 1)
            loss = method.loss(models.loaded, batch, world.device).value.item()
            total += loss if index < len(visits) else 0.0
            bar.update()
    return sum(world.channel.gather(total)) / len(visits)
