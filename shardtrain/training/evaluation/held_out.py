"""The loss on samples that training never sees, always at the same noise and timesteps."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.data.batches import Batch, Collator, UndecodablePicture, load_value
from shardtrain.data.fields import ModeField, text_fields
from shardtrain.data.media.images import centred
from shardtrain.data.sampling.crops import crops, crops_among, windows
from shardtrain.data.sampling.mixture import Mixture, Source
from shardtrain.data.sampling.order import ORDER_VERSION, permutation
from shardtrain.data.sampling.stream import Visit
from shardtrain.data.sources import source_name
from shardtrain.distributed.world import World
from shardtrain.families.base.draws import Draws
from shardtrain.methods.context import Context
from shardtrain.methods.roles import MODEL
from shardtrain.training.evaluation.sampling import evaluating
from shardtrain.training.state import TrainState
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import PATIENCE_SECONDS, log, progress_bar
from shardtrain.utils.seeds import derive_seed

DENOISING_LOSS = "denoising_loss"
# In per cent of the way from clean latents to pure noise.
_LEVELS = (20, 40, 60, 80)
# Each takes a pass for each level.
_MOST_BY_NOISE = 32


def hold_out(mixture: Mixture, count: int, seed: int, version: int = ORDER_VERSION) -> tuple[Mixture, list[Visit]]:
    """Return the data to train on, and the visits that measure the loss.

    A sample that is held out takes with it its repeats, and its copies at other resolutions or in other modes.
    """
    if not count:
        return mixture, []
    total = sum(source.dataset.distinct_count() for source in mixture.one_of_each_entry())
    too_many = ShardtrainError(f"--validation_samples {count} would leave none of the {total} samples to train on")
    if count >= total:
        raise too_many
    visits, rows = draw_visits(mixture, count, seed, version)
    held = defaultdict(set)
    for source in mixture.sources:
        held[_pictures_of(source)].update(rows[source.entry])
    kept = [source._replace(dataset=source.dataset.without(held[_pictures_of(source)])) for source in mixture.sources]
    if not any(source.dataset for source in kept):
        raise too_many
    return Mixture(kept), visits


def _pictures_of(source: Source) -> object:
    """Return what is equal for sources that have the same pictures in the same rows."""
    if not any(isinstance(field, ModeField) for field in source.fields):
        return source.entry
    config = source.config
    return source_name(config), config.dataset_config_name, config.dataset_split_name, source.dataset.distinct_count()


def draw_visits(
    mixture: Mixture, count: int, seed: int, version: int = ORDER_VERSION
) -> tuple[list[Visit], dict[int, list[int]]]:
    """Draw up to so many distinct samples, each cut from its centre. Return them, and their rows in each entry."""
    groups = [
        (s, bucket, items.distinct())
        for s in mixture.one_of_each_entry()
        for bucket, items in s.dataset.buckets.items()
    ]
    starts = [0, *accumulate(len(items) for *_, items in groups)]
    visits, rows, order = [], defaultdict(list), permutation(starts[-1], derive_seed(seed, "held out"), version)
    for number in sorted(map(order, range(min(count, starts[-1])))):
        (source, bucket, items), index = groups[at := bisect_right(starts, number) - 1], number - starts[at]
        item, fields = items[index], source.fields
        rows[source.entry].append(items.row(index))
        values = crops(
            item, fields, bucket, centred(item.image.facts.size, bucket.size), windows(item, fields, bucket)[0]
        )
        if item.image.facts.content or _can_be_decoded(values):
            values |= {field.name: item[field.name][0] for field in text_fields(fields)}
            visits.append(Visit(values, derive_seed(seed, "held out", number), 1.0))
    return visits, rows


def _can_be_decoded(values: dict[str, Any]) -> bool:
    try:
        load_value(crops_among(values.values()), "nearest")
    except UndecodablePicture as error:
        log.warning(f"{error}, so validation has one sample fewer")
        return False
    return True


class HeldOutLosses(NamedTuple):
    # The algorithm's loss as "loss", its metrics, and the denoising loss alone.
    means: dict[str, float]
    by_noise: dict[str, float]

    def flat(self) -> dict[str, float]:
        """Return the numbers under their names in metrics.jsonl."""
        levels = {f"{DENOISING_LOSS}_at_{level}": loss for level, loss in self.by_noise.items()}
        return {f"validation_{name}": value for name, value in (self.means | levels).items()}


def held_out_losses(
    state: TrainState, algorithm: Algorithm, visits: list[Visit], collate: Collator, world: World
) -> HeldOutLosses:
    """Return the mean losses of the weights that users would get. Every rank must call this."""
    models, device = state.models.loaded, world.device
    phase = next(phase for phase in algorithm.phases(0) if phase.role == MODEL)

    def context_of(batch: Batch) -> Context:
        sent = algorithm.method.to_device(models, batch, device)
        return algorithm.context(None, models, sent, Draws(batch.seeds, device))

    def overall(batch: Batch) -> dict[str, torch.Tensor]:
        loss, metrics = algorithm.loss(phase, models, batch, device)
        return {"loss": loss, **metrics, DENOISING_LOSS: _denoising_loss(context_of(batch))}

    def by_noise(batch: Batch) -> dict[str, torch.Tensor]:
        every = (context := context_of(batch)).timesteps()
        return {str(level): _denoising_loss(context, every[len(every) * (100 - level) // 100]) for level in _LEVELS}

    with state.averaged(), ExitStack() as stack, torch.no_grad():
        for model in models.values():
            stack.enter_context(evaluating(model))
        some = visits[:: -(-len(visits) // _MOST_BY_NOISE)]
        return HeldOutLosses(_means(overall, visits, collate, world), _means(by_noise, some, collate, world))


def _denoising_loss(context: Context, timestep: float | None = None) -> torch.Tensor:
    """Return the loss as training draws and weights it, or else the plain error at one timestep."""
    noised = context.noise(context.encode(), timesteps=None if timestep is None else [timestep])
    return context.mean(context.errors(context.denoise(MODEL, noised), noised.target) * noised.loss_weights)


def _means(
    losses: Callable[[Batch], dict[str, torch.Tensor]], visits: list[Visit], collate: Collator, world: World
) -> dict[str, float]:
    totals = Counter[str]()
    # Sharded models need every rank in every pass, so one with no sample left repeats the last.
    rounds = range(world.rank, len(visits) + -len(visits) % world.size, world.size)
    with progress_bar("held-out loss", len(rounds), "sample", delay=PATIENCE_SECONDS) as bar:
        for index in rounds:
            with world.channel.together():
                batch = collate([visits[min(index, len(visits) - 1)]], 1)
            values = losses(batch)
            if index < len(visits):
                totals.update({name: value.item() for name, value in values.items()})
            bar.update()
    every = world.channel.gather(totals)
    return {name: sum(each[name] for each in every) / len(visits) for name in every[0]}
