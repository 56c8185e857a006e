"""`shardtrain plan`: memory and traffic for each layout, from configs alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from shardtrain.config.parsing import Settings
from shardtrain.methods.method import Method
from shardtrain.methods.recipe import config_for, find_base_model, make_blueprints, make_method
from shardtrain.planning.choice import (
    Cluster,
    candidates,
    likely_absent,
    next_flag,
    validates,
    validation_peak,
    with_validation_mode,
)
from shardtrain.planning.footprint import Footprint, footprint
from shardtrain.planning.layout import Layout
from shardtrain.planning.tracing import Trace, Tracer
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.private import fake_process_group

_COLUMNS = ("weights", "grads", "optim", "ema", "activ", "peak", "valid", "host", "sent")
_LEGEND = """GiB a device. activ: activations and gathered weights. peak: of an update. valid: the peak of validation.
host: host memory for offloading and for saving, which takes none on the device. sent: traffic an update."""


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    held: Footprint
    # None if the state alone is too large, since tracing takes a while.
    trace: Trace | None
    peak: int
    validation_peak: int

    def fits(self, cluster: Cluster) -> bool:
        return self.trace is not None and max(self.peak, self.validation_peak) <= cluster.budget


def planned_method(settings: Settings) -> Method:
    settings = {**settings, "seed": 0}
    base = find_base_model(settings, with_weights=False)
    config = config_for(settings, base)
    return make_method(replace(config, lora_model_name_or_path=None), base)


def predictions(method: Method, cluster: Cluster) -> Iterator[Prediction]:
    """For each layout that the settings allow, fastest first."""
    family, config = method.family, method.config
    if cluster.ranks % (config.shard_group_size or cluster.ranks_on_node):
        raise ShardtrainError(f"{cluster.ranks} devices are not a whole number of nodes, or of shard groups")
    models = {name: blueprint.model for name, blueprint in make_blueprints(method).items()}
    absent = likely_absent(family, models)
    tracer = Tracer(config, family.base, absent)
    sampling = cache(tracer.sampling_bytes if validates(family) else lambda: 0)
    with fake_process_group(cluster.ranks):
        for layout in candidates(config, cluster):
            held = footprint(family, models, absent, layout, cluster.ranks)
            layout = with_validation_mode(layout, config, held, cluster, sampling)
            trace, peak = None, held.resident + held.gradients
            if peak <= cluster.device_bytes:
                trace = tracer.update(layout)
                peak = held.resident + trace.peak_bytes
            yield Prediction(
                layout, held, trace, peak, validation_peak(layout, held, sampling()) if validates(family) else 0
            )


def report(settings: Settings, cluster: Cluster) -> Iterator[str]:
    method = planned_method(settings)
    config = method.config
    yield (
        f"{method.family.name} {method.name}, {config.resolution} px, batch {config.train_batch_size} a device, on "
        f"{cluster.ranks} x {cluster.device_bytes / 2**30:.1f} GiB ({cluster.ranks_on_node} a node). Predicted:\n"
    )
    yield f"{'layout':<32}" + "".join(f"{name:>9}" for name in _COLUMNS)
    best = None
    for prediction in predictions(method, cluster):
        yield _row(prediction, cluster)
        best = best or (prediction if prediction.fits(cluster) else None)
    yield f"\n{_LEGEND}\n"
    if best:
        yield f"Recommended: {best.layout.flags()}"
    else:
        in_validation = prediction.trace is not None and prediction.peak <= cluster.budget
        flag = next_flag(config, prediction.layout, cluster.ranks, in_validation=in_validation)
        yield f"No layout fits with headroom. Plan again with {flag}."


def _row(prediction: Prediction, cluster: Cluster) -> str:
    layout, held, trace = prediction.layout, prediction.held, prediction.trace
    name = f"{layout.strategy}{' deferred' if layout.defer_gradient_sync else ''}"
    name += f", frozen {'sharded' if layout.shard_frozen else 'whole'}"
    sizes = [
        held.weights,
        held.gradients,
        held.optimizer,
        held.ema,
        max(0, trace.peak_bytes - held.gradients) if trace else None,
        prediction.peak if trace else None,
        prediction.validation_peak or None,
        held.host + held.staging,
        trace.sent_bytes if trace else None,
    ]
    cells = "".join(f"{'-':>9}" if size is None else f"{size / 2**30:9.2f}" for size in sizes)
    return f"{name:<32}{cells}  {'fits' if prediction.fits(cluster) else 'too large'}"
