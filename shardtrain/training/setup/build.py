"""The stage that loads the models, and builds the state that changes with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shardtrain.data.batches import Collator
from shardtrain.distributed.device import is_host
from shardtrain.methods.graphs import GraphedPasses, warn_of_eager
from shardtrain.optim.ema import Ema
from shardtrain.planning.job import Job
from shardtrain.planning.placement import graph_obstacle
from shardtrain.sharding.data_parallel import DataParallel
from shardtrain.sharding.fsdp.shard_group import ShardGroup
from shardtrain.sharding.replicas.replicated import Replicated
from shardtrain.sharding.replicas.share import ReplicaShare
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.models import ModelSet
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.layout import out_of_memory_advice
from shardtrain.training.setup.precompute import encode_ahead
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.training.state import TrainState


class Loaded(NamedTuple):
    state: TrainState
    # It reads what was precomputed.
    collate: Collator
    # With their prompts encoded, if that could be done.
    cases: list[Case]


@contextmanager
def loading(runtime: Runtime, plan: RunPlan) -> Iterator[Loaded]:
    """Run the encoders that go ahead, and load the rest. Running out of memory in the block gets advice."""
    job, family, layout = plan.job, plan.job.method.family, plan.decision.layout
    varying_shapes = len(plan.data.mixture.buckets) > 1 or family.padding_mask is not None
    models = ModelSet(runtime, family, job.blueprints, layout, varying_shapes=varying_shapes)
    with out_of_memory_advice(runtime, layout, job.splits, lambda: models.is_sampling):
        stores, cases = encode_ahead(runtime, job, models, plan.encodings, plan.start.cases)
        state = build_state(runtime, plan, models)
        with runtime.world.channel.together():
            state.restore(plan.stored)
            models.settle_frozen_weights()
        plan.stored, plan.encodings = None, {}
        runtime.stop.raise_if_agreed()
        yield Loaded(state, Collator(job.method.fields, runtime.config.image_interpolation_mode, stores), cases)


def build_state(runtime: Runtime, plan: RunPlan, models: ModelSet) -> TrainState:
    config, world, job, dims = runtime.config, runtime.world, plan.job, plan.dims
    models.load(name for name in models.names if name not in job.unloaded_models)
    parallel = models.data_parallel()
    share = ReplicaShare(parallel.parameters, dims, world)
    scale = plan.progress.global_batch if config.scale_lr else 1
    learning = {name: job.method.learning_settings(name) for name in models.trained}
    learning = {name: settings._replace(rate=scale * settings.rate) for name, settings in learning.items()}
    optimizer = job.optimizer(config, parallel, share, ShardGroup(dims, world), learning, plan.total_steps)
    ema = Ema(parallel, share, config, world.device) if config.use_ema else None
    graphs = _graphs(runtime, job, models, parallel)
    return TrainState(models, plan.exports, parallel, share, optimizer, plan.progress, ema, graphs)


def _graphs(runtime: Runtime, job: Job, models: ModelSet, parallel: DataParallel) -> GraphedPasses | None:
    config, world = runtime.config, runtime.world
    if not config.wants_cuda_graphs:
        return None
    if obstacle := graph_obstacle(job.method, config, models.layout, on_host=is_host(world.device)):
        warn_of_eager(obstacle)
        return None
    assert isinstance(parallel, Replicated)
    parallel.keep_buckets(accumulates=models.layout.accumulation > 1)
    return GraphedPasses(job.method, models.loaded, parallel, world.device, exact=config.deterministic)
