"""The `plan` command, which predicts each layout's memory and traffic from configs alone."""

from collections.abc import Iterator
from dataclasses import fields, replace
from math import inf

from shardtrain.commands.forecast import DEVICE_COUNTS, Hardware, fitting, forecast, speeds_of
from shardtrain.config.batch_size import batch_splits
from shardtrain.config.groups.data import DataSource
from shardtrain.config.groups.model import ModelSource
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig, group_from
from shardtrain.data.sampling.buckets import Bucket, usual_bucket
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.distributed.faults.stop import Stopped, StopRequest
from shardtrain.distributed.world import join, leave
from shardtrain.families.loading.base_model import find_base_model
from shardtrain.methods.method import Method
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.planning.auto import choose_layout, predictions
from shardtrain.planning.candidates import advice_for, next_flag
from shardtrain.planning.estimator import Estimator, Prediction
from shardtrain.planning.job import Cluster, Job
from shardtrain.training.evaluation.cases import largest_sample, sample_size, validation_cases
from shardtrain.training.progress import Duration
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.precompute_plan import encoders_for_data, encoders_for_settings
from shardtrain.training.setup.settings import allowed_contexts, make_algorithm
from shardtrain.training.setup.sources import checked_sources, load_mixture
from shardtrain.training.setup.startup import complete_settings
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log

_COLUMNS = ("weights", "grads", "optim", "ema", "activ", "peak", "encode", "valid", "host", "sent")
_LEGEND = """batch: samples in a pass x passes in an update. The rest is GiB a device. activ: activations and gathered
weights. peak: of an update. encode and valid: the peaks of precomputing and of validation. host: host memory for
offloading and for saving, which takes none on the device. sent: traffic an update."""


def planned_job(given: Settings, cluster: Cluster) -> tuple[Job, TrainConfig]:
    """Take the run's first stages as far as they go without weights or data."""
    base = find_base_model(group_from(ModelSource, given), with_weights=False)
    config = complete_settings(given, base)
    if cluster.ranks % (config.shard_group_size or cluster.ranks_on_node):
        raise ShardtrainError(f"{cluster.ranks} devices are not a whole number of nodes, or of shard groups")
    algorithm = make_algorithm(config, base, seed=0)
    method = algorithm.method
    splits = batch_splits(config, cluster.ranks, allowed_contexts(config, base, cluster.ranks))
    sources = [own for _, own in checked_sources(config, method)] if config.datasets else [config]
    bucket = max((usual_bucket(method.fields_for(own), own) for own in sources), key=lambda each: each.pixels)
    job = Job(algorithm, algorithm.make_blueprints(), OPTIMIZERS[config.optimizer], splits, bucket)
    precomputed = encoders_for_settings(job, config, sources)
    return replace(job, precomputed_encoders=precomputed, sampled=_largest_sample(method, config)), config


def _largest_sample(method: Method, config: TrainConfig) -> Bucket | None:
    """Return the shape of the largest validation sample, or else that of the class images."""
    try:
        sampled = largest_sample(validation_cases(config, method.fields), method.fields, config)
    except ShardtrainError as error:
        log.warning(f"the plan is made without the validation images: {error}")
        usual = usual_bucket(method.fields, config)
        return usual._replace(size=sample_size(config)) if config.validation_size else usual
    return sampled or (Bucket((config.resolution, config.resolution)) if config.with_prior_preservation else None)


def report(given: Settings, hardware: Hardware, samples: int | None = None) -> Iterator[str]:
    """Yield the lines of the plan, by default for the fewest devices that fit."""
    cluster = hardware.cluster(hardware.devices or given.get("context_parallel_size") or 1)
    job, config = planned_job(given, cluster)
    speeds_of(hardware, config)  # A wrong report is refused before the slow part.
    job, data = (job, samples) if samples else _with_data(job, config, hardware.devices)
    estimator = Estimator(job, config, cluster)
    if not hardware.devices:
        found = (fitting(estimator, job, config, hardware.cluster(count)) for count in DEVICE_COUNTS)
        estimator, _ = next(filter(None, found), (estimator, None))
    yield from _layouts(estimator, job, config)
    if data:
        yield from forecast(estimator, job, config, hardware, data)
    else:
        yield "\nFor the hours and the disk that it takes, pass the data or --num_samples."


def _with_data(job: Job, config: TrainConfig, devices: int | None) -> tuple[Job, Mixture | None]:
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
            # How many samples the run visits depends on the number of devices.
            batch = job.splits[0].global_batch(devices) if devices else 1
            visits = batch * Duration.of(config, len(mixture) * config.repeats, batch).total_steps if devices else inf
            precomputed = encoders_for_data(runtime, job, SampleStream(mixture, [], seed, batch), visits)
            return replace(job, bucket=mixture.largest_bucket(), precomputed_encoders=precomputed), mixture
    except Stopped:
        log.warning("the plan is made without the data, since reading it was stopped")
        return job, None
    finally:
        leave()


def _layouts(estimator: Estimator, job: Job, config: TrainConfig) -> Iterator[str]:
    cluster = estimator.cluster
    yield (
        f"{job.method.family.name} {config.method}, {job.bucket}, "
        f"{estimator.splits[0].global_batch(cluster.ranks)} samples an update, "
        f"on {cluster.ranks} x {cluster.device_bytes / 2**30:.1f} GiB ({cluster.ranks_on_node} a node). Predicted:\n"
    )
    yield f"{'layout':<44}{'recompute':<23}{'batch':>7}" + "".join(f"{name:>8}" for name in _COLUMNS)
    for prediction in predictions(estimator, config):
        yield _row(prediction, cluster)
    yield f"\n{_LEGEND}\n"
    best = estimator.predict(choose_layout(estimator, config)[0])
    if best.fits(cluster):
        yield f"Recommended: {best.layout.flags()}"
    elif best.update_fits(cluster):
        phase, needed = max(best.phases(cluster).items(), key=lambda item: item[1])
        advice = advice_for(phase, config, best.layout, cluster.ranks)
        yield f"No layout fits with headroom: {phase} needs {needed / 2**30:.2f} GiB. Plan again with {advice}."
    else:
        flag = next_flag(config, best.layout, cluster.ranks, estimator.splits)
        yield f"No layout fits with headroom. Plan again with {flag}."
    if best.layout.tiles_vae:
        yield "Validation decodes its samples in tiles."


def _row(prediction: Prediction, cluster: Cluster) -> str:
    layout, held, is_traced = prediction.layout, prediction.held, prediction.sent_bytes is not None
    name = f"{layout.strategy}{' deferred' if layout.defer_gradient_sync else ''}"
    name += f", frozen {'sharded' if layout.shard_frozen else 'whole'}"
    name += f", context {layout.context}" if layout.context > 1 else ""
    sizes = [
        held.weights,
        held.gradients,
        held.optimizer,
        held.ema,
        max(0, prediction.peak - held.resident - held.gradients) if is_traced else None,
        prediction.peak if is_traced else None,
        prediction.encoding_peak or None,
        prediction.validation_peak or None,
        held.host + held.staging,
        prediction.sent_bytes,
    ]
    columns = "".join(f"{'-':>8}" if size is None else f"{size / 2**30:8.2f}" for size in sizes)
    batch = f"{layout.micro_batch} x {layout.accumulation}"
    verdict = "fits" if prediction.fits(cluster) else "too large"
    return f"{name:<44}{layout.recomputation:<23}{batch:>7}{columns}  {verdict}"
