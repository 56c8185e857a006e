"""This stage loads the models that train, and builds the state that changes with them."""

from shardtrain.checkpoint.manifest import Export
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import is_host
from shardtrain.distributed.dims import ParallelDims
from shardtrain.distributed.world import World
from shardtrain.methods.graphs import GraphedPasses, warn_of_eager
from shardtrain.optim.ema import Ema
from shardtrain.planning.job import Job
from shardtrain.planning.placement import graph_obstacle
from shardtrain.sharding.data_parallel import DataParallel
from shardtrain.sharding.fsdp.shard_group import ShardGroup
from shardtrain.sharding.replicas.replicated import Replicated
from shardtrain.sharding.replicas.share import ReplicaShare
from shardtrain.training.models import ModelSet
from shardtrain.training.progress import Progress
from shardtrain.training.state import TrainState


def build_state(
    job: Job,
    config: TrainConfig,
    models: ModelSet,
    exports: list[Export],
    progress: Progress,
    total_steps: int,
    dims: ParallelDims,
    world: World,
) -> TrainState:
    """Every rank must call this."""
    models.load(name for name in models.names if name not in job.unloaded_models)
    parallel = models.data_parallel()
    share = ReplicaShare(parallel.parameters, dims, world)
    scale = progress.global_batch if config.scale_lr else 1
    learning = {name: job.method.learning_settings(name) for name in models.trained}
    learning = {name: settings._replace(rate=scale * settings.rate) for name, settings in learning.items()}
    optimizer = job.optimizer(config, parallel, share, ShardGroup(dims, world), learning, total_steps)
    ema = Ema(parallel, share, config, world.device) if config.use_ema else None
    return TrainState(
        models, exports, parallel, share, optimizer, progress, ema, _graphs(job, config, models, parallel, world)
    )


def _graphs(
    job: Job, config: TrainConfig, models: ModelSet, parallel: DataParallel, world: World
) -> GraphedPasses | None:
    if not config.wants_cuda_graphs:
        return None
    if obstacle := graph_obstacle(job.method, config, models.layout, on_host=is_host(world.device)):
        warn_of_eager(obstacle)
        return None
    assert isinstance(parallel, Replicated)
    parallel.keep_buckets(accumulates=models.layout.accumulation > 1)
    return GraphedPasses(job.method, models.loaded, parallel, world.device, exact=config.deterministic)
