"""`shardtrain plan`: memory and traffic for each layout, from configs alone."""

from collections.abc import Iterator
from dataclasses import replace

from shardtrain.config.batch_size import global_batch
from shardtrain.config.parsing import Settings
from shardtrain.methods.recipe import config_for, find_base_model, make_blueprints, make_method
from shardtrain.planning.auto import choose_layout, predictions
from shardtrain.planning.choice import Cluster, likely_absent, next_flag
from shardtrain.planning.estimator import Estimator, Prediction
from shardtrain.runtime.errors import ShardtrainError

_COLUMNS = ("weights", "grads", "optim", "ema", "activ", "peak", "valid", "host", "sent")
_LEGEND = """batch: samples in a pass x passes in an update. The rest is GiB a device. activ: activations and gathered
weights. peak: of an update. valid: the peak of validation. host: host memory for offloading and for saving, which
takes none on the device. sent: traffic an update."""


def estimator_for(settings: Settings, cluster: Cluster) -> Estimator:
    """Build the run's skeletons from configs alone."""
    settings = {**settings, "seed": 0}
    base = find_base_model(settings, with_weights=False)
    config = replace(config_for(settings, base), lora_model_name_or_path=None)
    if cluster.ranks % (config.shard_group_size or cluster.ranks_on_node):
        raise ShardtrainError(f"{cluster.ranks} devices are not a whole number of nodes, or of shard groups")
    method = make_method(config, base)
    blueprints = make_blueprints(method)
    absent = likely_absent(method.family, {name: blueprint.model for name, blueprint in blueprints.items()})
    return Estimator(method.family, blueprints, absent, cluster)


def report(settings: Settings, cluster: Cluster) -> Iterator[str]:
    estimator = estimator_for(settings, cluster)
    config = estimator.family.config
    yield (
        f"{estimator.family.name} {config.method}, {config.resolution} px, "
        f"{global_batch(config, cluster.ranks)} samples an update, "
        f"on {cluster.ranks} x {cluster.device_bytes / 2**30:.1f} GiB ({cluster.ranks_on_node} a node). Predicted:\n"
    )
    yield f"{'layout':<32}{'recompute':<10}{'batch':>7}" + "".join(f"{name:>8}" for name in _COLUMNS)
    for prediction in predictions(estimator):
        yield _row(prediction, cluster)
    yield f"\n{_LEGEND}\n"
    best = estimator.predict(choose_layout(estimator)[0])
    if best.fits(cluster):
        yield f"Recommended: {best.layout.flags()}"
    else:
        in_validation = best.sent_bytes is not None and best.peak <= cluster.budget
        flag = next_flag(config, best.layout, cluster.ranks, in_validation=in_validation)
        yield f"No layout fits with headroom. Plan again with {flag}."


def _row(prediction: Prediction, cluster: Cluster) -> str:
    layout, held, is_traced = prediction.layout, prediction.held, prediction.sent_bytes is not None
    name = f"{layout.strategy}{' deferred' if layout.defer_gradient_sync else ''}"
    name += f", frozen {'sharded' if layout.shard_frozen else 'whole'}"
    sizes = [
        held.weights,
        held.gradients,
        held.optimizer,
        held.ema,
        max(0, prediction.peak - held.resident - held.gradients) if is_traced else None,
        prediction.peak if is_traced else None,
        prediction.validation_peak or None,
        held.host + held.staging,
        prediction.sent_bytes,
    ]
    columns = "".join(f"{'-':>8}" if size is None else f"{size / 2**30:8.2f}" for size in sizes)
    batch, verdict = (
        f"{layout.micro_batch} x {layout.accumulation}",
        "fits" if prediction.fits(cluster) else "too large",
    )
    return f"{name:<32}{layout.recompute:<10}{batch:>7}{columns}  {verdict}"
