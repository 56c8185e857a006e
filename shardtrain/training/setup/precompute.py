"""Frozen encoders run here once for all of the data, instead of at every step."""

from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch

from shardtrain.data.batches import batched, load_value
from shardtrain.data.crops import crops_among
from shardtrain.data.encodings import EncodingStore
from shardtrain.data.stamps import require_unchanged
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.stop import StopRequest
from shardtrain.distributed.world import World
from shardtrain.sharding.wrap import is_sharded
from shardtrain.training.models import ModelSet
from shardtrain.training.setup.precompute_plan import EncodingPlan
from shardtrain.utils.log import progress_bar
from shardtrain.utils.torch_internals import tree_map_only

# Batches are always filled up, since kernels round differently at other sizes, and a restart should give the same bits.
_SAMPLES_AT_ONCE = 8
# Large images go fewer at a time, so that the encoder's activations stay within a few GiB.
_PIXELS_AT_ONCE = 2**21
# Decoded pictures that wait for the encoder take 12 bytes a pixel, and a clip has tens of millions.
_PIXELS_AHEAD = 2**27


def fill_stores(
    plans: dict[str, EncodingPlan],
    models: ModelSet,
    interpolation: str,
    pool: RankPool,
    world: World,
    stop: StopRequest,
) -> dict[str, EncodingStore]:
    """Encode what is missing, and return each encoder's store. Every rank must call this."""
    for name, plan in plans.items():
        if plan.missing:
            with models.borrowing(plan.encoder.models), torch.no_grad():
                with pool.together():
                    require_unchanged(plan.weights)
                _encode(name, plan, models.loaded, interpolation, pool, world, stop)
        with pool.together():
            plan.store.flush()
        stop.raise_if_agreed()
        with pool.together():
            plan.store.await_entries(plan.inputs)
    return {name: plan.store for name, plan in plans.items()}


def _encode(
    name: str,
    plan: EncodingPlan,
    models: dict[str, Any],
    interpolation: str,
    pool: RankPool,
    world: World,
    stop: StopRequest,
) -> None:
    def load(key: str) -> list[Any]:
        return [load_value(value, interpolation) for value in plan.inputs[key]]

    mine = _batches(plan, plan.missing[world.rank :: world.size])
    # Each call of a sharded model is a collective. Otherwise the ranks may be hours apart at the end.
    lockstep = any(is_sharded(models[model]) for model in plan.encoder.models)
    rounds = max(world.channel.gather(len(mine))) if lockstep else len(mine)
    own = [key for keys, _ in mine for key in keys]
    largest = max((crop.shape.pixels for key in own for crop in crops_among(plan.inputs[key])), default=1)
    loaded = pool.ahead(load, own, most=_PIXELS_AHEAD // largest)
    with (
        nullcontext() if lockstep else pool.together(),
        progress_bar(f"encoding {name}", sum(len(keys) for keys, _ in mine), "sample", delay=2) as bar,
    ):
        for keys, size in mine + [([], 1)] * (rounds - len(mine)):
            if stop.agreed() if lockstep else stop.noticed():
                break
            samples = list(islice(loaded, len(keys))) or [load(plan.missing[0])]
            inputs = [batched(values) for values in zip(*samples, *samples[-1:] * (size - len(samples)), strict=True)]
            encoded = tree_map_only(torch.Tensor, lambda t: t.cpu(), plan.encoder.run(models, world.device, inputs))
            for row, key in enumerate(keys):
                plan.store.add(key, plan.encoder.split(encoded, row))
            bar.update(len(keys))
        plan.store.flush()


def _batches(plan: EncodingPlan, keys: list[str]) -> list[tuple[list[str], int]]:
    """Group the keys by the sizes of their pictures. Return each batch with the size that it is filled up to."""
    by_sizes: dict[tuple[Any, ...], list[str]] = {}
    for key in keys:
        sizes = tuple(crop.shape for crop in crops_among(plan.inputs[key]))
        by_sizes.setdefault(sizes, []).append(key)
    batches = []
    for sizes, alike in by_sizes.items():
        pixels = sum(size.pixels for size in sizes)
        size = max(1, min(_SAMPLES_AT_ONCE, _PIXELS_AT_ONCE // max(1, pixels)))
        batches += [(alike[first : first + size], size) for first in range(0, len(alike), size)]
    return batches
