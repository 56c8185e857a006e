"""The table of every layout's memory and traffic, for --all_layouts."""

from collections.abc import Iterator

from shardtrain.commands.plan.scenario import Scenario
from shardtrain.planning.auto import predictions
from shardtrain.planning.estimator import Prediction
from shardtrain.planning.job import Cluster

_COLUMNS = ("weights", "grads", "optim", "ema", "activ", "peak", "encode", "valid", "host", "sent")
_LEGEND = """batch: samples in a pass x passes in an update. The rest is GiB a device. activ: activations and gathered
weights. peak: of an update. encode and valid: the peaks of precomputing and of validation. host: host memory for
offloading and for saving, which takes none on the device. sent: traffic an update."""


def layout_table(scenario: Scenario) -> Iterator[str]:
    cluster = scenario.cluster
    yield f"\nThe layouts, fastest first. Devices: {cluster.ranks}, and {cluster.ranks_on_node} to a node."
    yield f"{'layout':<44}{'recompute':<23}{'batch':>7}" + "".join(f"{name:>8}" for name in _COLUMNS)
    for prediction in predictions(scenario.estimator, scenario.config):
        yield _row(prediction, cluster)
    yield f"\n{_LEGEND}"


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
