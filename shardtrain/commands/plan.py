"""`shardtrain plan` predicts memory and traffic for each layout, from configs alone."""

from collections.abc import Iterator
from dataclasses import fields, replace

from shardtrain.commands.forecast import DEVICE_COUNTS, Hardware, fitting, forecast, speeds_of
from shardtrain.config.batch_size import batch_splits
from shardtrain.config.groups.data import DataSource
from shardtrain.config.groups.model import ModelSource
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig, group_from
from shardtrain.data.fields import picture_fields
from shardtrain.data.sampling.buckets import Bucket, usual_bucket
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.distributed.faults.stop import Stopped, StopRequest
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.world import join, leave
from shardtrain.families.loading.base_model import find_base_model
from shardtrain.methods.method import Blueprints, Method
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.planning.auto import choose_layout, predictions
from shardtrain.planning.candidates import advice_for, next_flag
from shardtrain.planning.estimator import Estimator, Prediction
from shardtrain.planning.job import Cluster, Job
from shardtrain.sharding.shards import trains
from shardtrain.training.evaluation.cases import sample_size
from shardtrain.training.setup.settings import allowed_contexts, family_of, make_method, resolve_config
from shardtrain.training.setup.sources import checked_sources, load_mixture
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log

_COLUMNS = ("weights", "grads", "optim", "ema", "activ", "peak", "encode", "valid", "host", "sent")
_LEGEND = """batch: samples in a pass x passes in an update. The rest is GiB a device. activ: activations and gathered
weights. peak: of an update. encode and valid: the peaks of precomputing and of validation. host: host memory for
offloading and for saving, which takes none on the device. sent: traffic an update."""


def planned_job(given: Settings, cluster: Cluster) -> tuple[Job, TrainConfig]:
    """Build the run's skeletons from configs alone."""
    base = find_base_model(group_from(ModelSource, given), with_weights=False)
    config = resolve_config(given, family_of(base), base)
    if cluster.ranks % (config.shard_group_size or cluster.ranks_on_node):
        raise ShardtrainError(f"{cluster.ranks} devices are not a whole number of nodes, or of shard groups")
    method = make_method(config, base, seed=0)
    blueprints, splits = (
        method.make_blueprints(),
        batch_splits(config, cluster.ranks, allowed_contexts(config, base, cluster.ranks)),
    )
    precomputed = _likely_precomputed(method, blueprints, config)
    configs = [own for _, own in checked_sources(config, method)] if config.datasets else [config]
    bucket = max((usual_bucket(method.fields_for(own), own) for own in configs), key=lambda each: each.pixels)
    job = Job(method, blueprints, OPTIMIZERS[config.optimizer], splits, bucket, precomputed)
    return replace(job, sampled=_likely_sample(method, config)), config


def _likely_sample(method: Method, config: TrainConfig) -> Bucket | None:
    """Judge without the validation images what the largest sample will be."""
    usual = usual_bucket(method.fields, config)
    if config.num_validation_images and (config.validation_prompt or not method.family.tokenizers):
        return usual._replace(size=sample_size(config) if config.validation_size else usual.size)
    return Bucket((config.resolution, config.resolution)) if config.with_prior_preservation else None


def _likely_precomputed(method: Method, blueprints: Blueprints, config: TrainConfig) -> frozenset[str]:
    """Judge without the data which encoders --precompute will replace."""
    has_fixed_crops = config.center_crop or config.precompute == "on"
    varying = set() if has_fixed_crops else {field.name for field in picture_fields(method.fields) if field.shares_crop}
    return frozenset(
        name
        for name, encoder in method.family.encoders.items()
        if config.precompute != "off"
        and not any(trains(blueprints[model].model) for model in encoder.models)
        and not any(varying.intersection(field.encoder_inputs) for field in method.fields if field.encoder == name)
    )


def report(given: Settings, hardware: Hardware, samples: int | None = None) -> Iterator[str]:
    """Without a number of devices, this plans for the fewest that fit."""
    cluster = hardware.cluster(hardware.devices or given.get("context_parallel_size") or 1)
    job, config = planned_job(given, cluster)
    speeds_of(hardware, config)  # A wrong report is refused before the slow part.
    if isinstance(data := samples or _mixture(job, config), Mixture):
        job = replace(job, bucket=data.largest_bucket())
    estimator = Estimator(job, config, cluster)
    if not hardware.devices:
        found = (fitting(estimator, job, config, hardware.cluster(count)) for count in DEVICE_COUNTS)
        estimator, _ = next(filter(None, found), (estimator, None))
    yield from _layouts(estimator, job, config)
    if data:
        yield from forecast(estimator, job, config, hardware, data)
    else:
        yield "\nFor the hours and the disk that it takes, pass the data or --num_samples."


def _mixture(job: Job, config: TrainConfig) -> Mixture | None:
    """A config may name data that only the cluster has, which is no reason to make no plan."""
    if not any(getattr(config, each.name) for each in fields(DataSource)):
        return None
    world = join()
    try:
        with StopRequest(world.channel, config.stop_path) as stop:
            method, pool = job.method, RankPool(world, stop)
            return load_mixture(config, method, method.fields_for, config.seed or 0, pool, skip_bad=True)
    except (ShardtrainError, Stopped) as error:
        log.warning(f"the plan is made without the data: {error}")
        return None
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
    batch, verdict = (
        f"{layout.micro_batch} x {layout.accumulation}",
        "fits" if prediction.fits(cluster) else "too large",
    )
    return f"{name:<44}{layout.recomputation:<23}{batch:>7}{columns}  {verdict}"
