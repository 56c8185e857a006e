"""The stage that runs frozen encoders once for all of the data, instead of at every step."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardtrain.data.batches import batched, load_value
from shardtrain.data.encodings.batching import encoding_batch
from shardtrain.data.encodings.required import REQUIRED_INPUT
from shardtrain.data.encodings.store import EncodingStore
from shardtrain.data.index.records import as_digest, mapped, write_records
from shardtrain.distributed.device import is_host
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.families.base.family import CAPTIONS
from shardtrain.planning.job import Job
from shardtrain.sharding.fsdp.wrap import is_sharded
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.evaluation.prompts import with_embeddings
from shardtrain.training.models import ModelSet
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.precompute_plan import EncodingPlan
from shardtrain.utils.log import progress_bar
from shardtrain.utils.stamps import require_unchanged
from shardtrain.utils.torch_internals import tree_map_only

# Decoded pictures that wait for the encoder take 12 bytes a pixel, and a clip has tens of millions.
_PIXELS_AHEAD = 2**27


def encode_ahead(
    runtime: Runtime, job: Job, models: ModelSet, plans: dict[str, EncodingPlan], cases: list[Case]
) -> tuple[dict[str, EncodingStore], list[Case]]:
    """Fill the stores and encode the cases' prompts, with one visit of each encoder."""
    captions = {name: plan for name, plan in plans.items() if name == CAPTIONS}
    stores = fill_stores(runtime, models, {name: plans[name] for name in plans if name not in captions})
    visitors = job.prompt_encoders if cases else ()
    models.load(name for name in visitors if name not in job.unloaded_models)
    with models.borrowing(visitors):
        stores |= fill_stores(runtime, models, captions)
        return stores, with_embeddings(cases, job, models, runtime.world.device)


def fill_stores(runtime: Runtime, models: ModelSet, plans: dict[str, EncodingPlan]) -> dict[str, EncodingStore]:
    """Encode what is missing, and return each encoder's store."""
    pool = runtime.pool
    for name, plan in plans.items():
        if plan.missing:
            with models.borrowing(plan.encoder.models), torch.no_grad(), _missing(plan, pool) as missing:
                with pool.together():
                    require_unchanged(plan.weights)
                _encode(runtime, name, plan, missing, models.loaded)
        with pool.together():
            plan.store.flush()
        runtime.stop.raise_if_agreed()
        plan.store.open(pool.on_main(partial(plan.store.await_entries, plan.entries["key"])))
    return {name: plan.store for name, plan in plans.items()}


@contextmanager
def _missing(plan: EncodingPlan, pool: RankPool) -> Iterator[np.ndarray]:
    """Yield the entries to encode, with those of one shape together, and otherwise in the order of the data."""

    def write() -> Path:
        entries = plan.entries[plan.store.lacks(plan.entries["key"])]
        path = plan.required.folder / f"{uuid.uuid4().hex}.missing"
        write_records(path, entries[np.lexsort([entries[name] for name in ("variant", "index", "group", "shape")])])
        return path

    path = pool.on_main(write)
    yield mapped(path, REQUIRED_INPUT)
    pool.on_main(lambda: None)  # No rank still reads it after this.
    path.unlink(missing_ok=True)


def _encode(runtime: Runtime, name: str, plan: EncodingPlan, missing: np.ndarray, models: dict[str, Any]) -> None:
    pool, world, stop = runtime.pool, runtime.world, runtime.stop

    def load(entry: np.void) -> list[Any]:
        return [load_value(value, runtime.config.image_interpolation_mode) for value in plan.required.inputs_of(entry)]

    runs = pool.on_main(lambda: _runs(missing, on_host=is_host(world.device)))

    def mine() -> Iterator[tuple[np.ndarray, int]]:
        """Yield each of this rank's batches, with the size that it is filled up to."""
        starts = ((first, end, size) for start, end, size in runs for first in range(start, end, size))
        return (
            (missing[first : min(end, first + size)], size)
            for first, end, size in islice(starts, world.rank, None, world.size)
        )

    own = [len(batch) for batch, _ in mine()]
    # Each call of a sharded model is a collective. Otherwise the ranks may be hours apart at the end.
    lockstep = any(is_sharded(models[model]) for model in plan.encoder.models)
    idle = max(world.channel.gather(len(own))) - len(own) if lockstep else 0
    largest = max(int(missing["pixels"][start]) for start, _, _ in runs)
    loaded = pool.ahead(load, (entry for batch, _ in mine() for entry in batch), most=_PIXELS_AHEAD // max(1, largest))
    with (
        nullcontext() if lockstep else pool.together(),
        progress_bar(f"encoding {name}", sum(own), "sample", delay=2) as bar,
    ):
        for batch, size in chain(mine(), [(missing[:0], 1)] * idle):
            if stop.agreed() if lockstep else stop.noticed():
                break
            samples = list(islice(loaded, len(batch))) or [load(missing[0])]
            inputs = [batched(values) for values in zip(*samples, *samples[-1:] * (size - len(samples)), strict=True)]
            encoded = tree_map_only(torch.Tensor, lambda t: t.cpu(), plan.encoder.run(models, world.device, inputs))
            for row, key in enumerate(batch["key"]):
                plan.store.add(as_digest(key), plan.encoder.split(encoded, row))
            bar.update(len(batch))
        plan.store.flush()


def _runs(entries: np.ndarray, *, on_host: bool) -> list[tuple[int, int, int]]:
    """Return where the entries of each shape start and end, and how many of them make a batch."""
    starts = np.unique(entries["shape"], return_index=True)[1].tolist()
    sizes = [int(encoding_batch(int(entries["pixels"][at]), on_host=on_host)) for at in starts]
    return list(zip(starts, [*starts[1:], len(entries)], sizes, strict=True))
