"""The run's own first stages, as far as they go without weights."""

from dataclasses import fields, replace

from shardtrain.config.batch_size import BatchSplit, batch_splits
from shardtrain.config.groups.data import DataSource
from shardtrain.config.groups.model import ModelSource
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig, group_from
from shardtrain.data.fields import Field, PictureField
from shardtrain.data.sampling.buckets import Bucket, usual_bucket
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.distributed.faults.stop import Stopped, StopRequest
from shardtrain.distributed.world import join, leave
from shardtrain.families.loading.base_model import BaseModel, find_base_model
from shardtrain.methods.method import Method
from shardtrain.metrics.chosen import ChosenMetrics
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.planning.job import Cluster, Job
from shardtrain.training.evaluation.cases import largest_sample, sample_size, validation_cases
from shardtrain.training.progress import Duration
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.precompute_plan import AUTO_LEAST_USES, encoders_for_data, encoders_for_settings
from shardtrain.training.setup.settings import allowed_contexts, make_algorithm
from shardtrain.training.setup.sources import checked_sources, load_mixture
from shardtrain.training.setup.startup import complete_settings
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log


def planned_job(given: Settings, cluster: Cluster) -> tuple[Job, TrainConfig]:
    """Take the run's first stages as far as they go without weights or data."""
    base = find_base_model(group_from(ModelSource, given), with_weights=False)
    config = complete_settings(given, base)
    splits, algorithm = splits_on(config, base, cluster), make_algorithm(config, base, seed=0)
    method = algorithm.method
    bucket = largest_bucket(method, config)
    job = Job(algorithm, algorithm.make_blueprints(), OPTIMIZERS[config.optimizer], splits, bucket)
    precomputed = encoders_for_settings(job, config, _sources(method, config))
    sampled, metric_bytes = largest_picture_made(method, config), ChosenMetrics(config, algorithm).memory_bytes()
    return replace(job, precomputed_encoders=precomputed, sampled=sampled, metric_bytes=metric_bytes), config


def splits_on(config: TrainConfig, base: BaseModel, cluster: Cluster) -> list[BatchSplit]:
    if cluster.ranks % (config.shard_group_size or cluster.ranks_on_node):
        raise ShardtrainError(f"{cluster.ranks} devices are not a whole number of nodes, or of shard groups")
    return batch_splits(config, cluster.ranks, allowed_contexts(config, base, cluster.ranks))


def largest_bucket(method: Method, config: TrainConfig) -> Bucket:
    buckets = (usual_bucket(method.fields_for(own), own) for own in _sources(method, config))
    return max(buckets, key=lambda each: each.pixels)


def _sources(method: Method, config: TrainConfig) -> list[TrainConfig]:
    return [own for _, own in checked_sources(config, method)] if config.datasets else [config]


def largest_picture_made(method: Method, config: TrainConfig) -> Bucket | None:
    """Return the shape of the largest validation sample, or else that of the class images."""
    try:
        sampled = largest_sample(validation_cases(config, method.fields), method.fields, config)
    except ShardtrainError as error:
        log.warning(f"the plan is made without the validation images: {error}")
        usual = usual_bucket(method.fields, config)
        return usual._replace(size=sample_size(config)) if config.validation_size else usual
    return sampled or (Bucket((config.resolution, config.resolution)) if config.with_prior_preservation else None)


def with_data_of_size(job: Job, config: TrainConfig, cluster: Cluster, samples: int) -> Job:
    """Leave out of precomputing what the run is too short to use again."""

    def pays(encoder: str) -> bool:
        own = [field for field in job.method.fields if field.encoder == encoder]
        entries = sum(entries_without_data(field, config, samples) for field in own)
        return _visits(job, config, cluster, samples) * len(own) >= AUTO_LEAST_USES * entries

    if config.precompute != "auto":
        return job
    return replace(job, precomputed_encoders=frozenset(filter(pays, job.precomputed_encoders)))


def entries_without_data(field: Field, config: TrainConfig, samples: int) -> int:
    """Count a field's encodings, if no two samples share one."""
    sees_pictures = isinstance(field, PictureField) or bool(field.encoder_also_reads)
    return samples * (2 if config.random_flip and sees_pictures else 1)


def _visits(job: Job, config: TrainConfig, cluster: Cluster, samples: int) -> int:
    batch, epoch = job.splits[0].global_batch(cluster.ranks), max(1, samples - config.validation_samples)
    return batch * Duration.of(config, epoch * config.repeats, batch).total_steps


def with_data(job: Job, config: TrainConfig, cluster: Cluster) -> tuple[Job, Mixture | None]:
    """Take the stages that read the data. A config may name data that only the cluster has, which is no error."""
    if not any(getattr(config, each.name) for each in fields(DataSource)):
        return job, None
    world, method, seed = join(), job.method, config.seed or 0
    try:
        with StopRequest(world.channel, config.stop_path) as stop:
            runtime = Runtime(config, world, stop)
            try:
                mixture = load_mixture(config, method, method.fields_for, seed, runtime.pool, skip_bad=True)
            except ShardtrainError as error:
                log.warning(f"the plan is made without the data: {error}")
                return job, None
            stream = SampleStream(mixture, [], seed, job.splits[0].global_batch(cluster.ranks))
            precomputed = encoders_for_data(runtime, job, stream, _visits(job, config, cluster, len(mixture)))
            return replace(job, bucket=mixture.largest_bucket(), precomputed_encoders=precomputed), mixture
    except Stopped:
        log.warning("the plan is made without the data, since reading it was stopped")
        return job, None
    finally:
        leave()
