"""The stage that loads the models, and builds the state that changes with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, cast

from shardtrain.algorithms.graphs import GraphedPasses, warn_of_eager
from shardtrain.config.options import OPTIONS
from shardtrain.data.batches import Collator
from shardtrain.distributed.device import is_host
from shardtrain.methods.roles import MODEL, TrainedRole, original
from shardtrain.optim.ema import Ema
from shardtrain.optim.optimizer import Optimizer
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
from shardtrain.training.state import RoleState, TrainState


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
    config, world, job = runtime.config, runtime.world, plan.job
    models.load(name for name in models.names if name not in job.unloaded_models)
    parallel, roles = models.data_parallel(), {}
    for role in (TrainedRole(MODEL), *job.algorithm.roles()):
        if weights := parallel.get(role.name):
            share = ReplicaShare(weights.parameters, plan.dims, world)
            optimizer = _optimizer(runtime, plan, role, weights, share) if isinstance(role, TrainedRole) else None
            roles[role.name] = RoleState(role, weights, share, optimizer)
    ema = Ema(parallel[MODEL], roles[MODEL].share, config, world.device) if config.use_ema else None
    return TrainState(models, plan.exports, roles, plan.progress, ema, _graphs(runtime, job, models, roles))


def _optimizer(
    runtime: Runtime, plan: RunPlan, role: TrainedRole, weights: DataParallel, share: ReplicaShare
) -> Optimizer:
    schedule = OPTIONS["lr_scheduler"].parse(role.lr_scheduler or runtime.config.lr_scheduler)
    config = replace(runtime.config, lr_scheduler=schedule)
    scale, learning = plan.progress.global_batch if config.scale_lr else 1, {}
    for component in dict.fromkeys(name.partition(".")[0] for name in weights.parameters):
        settings = plan.job.method.learning_settings(original(component))
        rate = settings.rate if role.learning_rate is None else role.learning_rate
        learning[component] = settings._replace(rate=scale * rate)
    return plan.job.optimizer(config, weights, share, ShardGroup(plan.dims, runtime.world), learning, plan.total_steps)


def _graphs(runtime: Runtime, job: Job, models: ModelSet, roles: dict[str, RoleState]) -> GraphedPasses | None:
    config, world = runtime.config, runtime.world
    if not config.wants_cuda_graphs:
        return None
    if obstacle := graph_obstacle(job.method, config, models.layout, on_host=is_host(world.device)):
        warn_of_eager(obstacle)
        return None
    trained = {name: cast(Replicated, role.parallel) for name, role in roles.items() if role.optimizer}
    for parallel in trained.values():
        parallel.keep_buckets(accumulates=models.layout.accumulation * job.algorithm.passes_per_batch > 1)
    return GraphedPasses(job.algorithm, models.loaded, trained, world.device, exact=config.deterministic)
