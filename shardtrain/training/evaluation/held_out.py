"""The loss on samples that training never sees, always at the same noise and timesteps."""

from bisect import bisect_right
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.data.batches import Collator, UndecodablePicture, load_value
from shardtrain.data.fields import text_fields
from shardtrain.data.media.images import centred
from shardtrain.data.sampling.crops import crops, crops_among, windows
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.data.sampling.order import ORDER_VERSION, permutation
from shardtrain.data.sampling.stream import Visit
from shardtrain.distributed.world import World
from shardtrain.methods.roles import MODEL
from shardtrain.training.evaluation.sampling import evaluating
from shardtrain.training.state import TrainState
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import PATIENCE_SECONDS, log, progress_bar
from shardtrain.utils.seeds import derive_seed


def hold_out(mixture: Mixture, count: int, seed: int, version: int = ORDER_VERSION) -> tuple[Mixture, list[Visit]]:
    """Return the data to train on, and the visits that measure the loss.

    A sample that is held out takes with it its repeats, and its copies at other resolutions.
    """
    if not count:
        return mixture, []
    groups = [
        (s, bucket, items.distinct())
        for s in mixture.one_of_each_entry()
        for bucket, items in s.dataset.buckets.items()
    ]
    starts = [0, *accumulate(len(items) for *_, items in groups)]
    if count >= starts[-1]:
        raise ShardtrainError(f"--validation_samples {count} would leave none of the {starts[-1]} samples to train on")
    visits, rows = [], defaultdict(list)
    for number in sorted(map(permutation(starts[-1], derive_seed(seed, "held out"), version), range(count))):
        (source, bucket, items), index = groups[at := bisect_right(starts, number) - 1], number - starts[at]
        item, fields = items[index], source.fields
        rows[source.entry].append(items.row(index))
        values = crops(
            item, fields, bucket, centred(item.image.facts.size, bucket.size), windows(item, fields, bucket)[0]
        )
        if item.image.facts.content or _can_be_decoded(values):
            values |= {field.name: item[field.name][0] for field in text_fields(fields)}
            visits.append(Visit(values, derive_seed(seed, "held out", number), 1.0))
    return Mixture([s._replace(dataset=s.dataset.without(rows[s.entry])) for s in mixture.sources]), visits


def _can_be_decoded(values: dict[str, Any]) -> bool:
    try:
        load_value(crops_among(values.values()), "nearest")
    except UndecodablePicture as error:
        log.warning(f"{error}, so one sample fewer is held out")
        return False
    return True


def held_out_metrics(
    state: TrainState, algorithm: Algorithm, visits: list[Visit], collate: Collator, world: World
) -> dict[str, float]:
    """Return the mean loss and metrics of the weights that users would get. Every rank must call this."""
    models, totals = state.models, Counter[str]()
    phase = next(phase for phase in algorithm.phases(0) if phase.role == MODEL)
    with state.averaged(), ExitStack() as stack, torch.no_grad():
        for model in models.loaded.values():
            stack.enter_context(evaluating(model))
        # Sharded models need every rank in every pass, so one with no sample left repeats the last.
        rounds = range(world.rank, len(visits) + -len(visits) % world.size, world.size)
        bar = stack.enter_context(progress_bar("held-out loss", len(rounds), "sample", delay=PATIENCE_SECONDS))
        for index in rounds:
            with world.channel.together():
                batch = collate([visits[min(index, len(visits) - 1)]], 1)
            loss, metrics = algorithm.loss(phase, models.loaded, batch, world.device)
            if index < len(visits):
                totals.update({name: value.item() for name, value in {"loss": loss, **metrics}.items()})
            bar.update()
    every = world.channel.gather(totals)
    return {f"validation_{name}": sum(each[name] for each in every) / len(visits) for name in every[0]}
