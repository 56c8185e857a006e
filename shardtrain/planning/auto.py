"""Settling the `auto` settings as a run starts: from exact sums, and one traced pass for the activations."""

from dataclasses import replace
from functools import cache
from typing import Any

from shardtrain.families.family import Family
from shardtrain.planning.choice import (
    Cluster,
    candidates,
    gathered_at_once,
    validates,
    validation_peak,
    with_validation_mode,
)
from shardtrain.planning.footprint import Footprint, footprint
from shardtrain.planning.layout import Layout
from shardtrain.planning.tracing import Tracer
from shardtrain.runtime.log import format_bytes

# Sharding a state this small could free no memory worth the traffic, so nothing needs tracing.
_NEGLIGIBLE_SHARE = 0.02


def choose_layout(family: Family, absent: set[str], cluster: Cluster, earlier: dict[str, Any]) -> tuple[Layout, str]:
    """The fastest layout that the flags allow and that fits, and why. `earlier` is that of a checkpoint, if any."""
    config = family.config
    options = list(candidates(config, cluster))
    for layout in options:
        if all(earlier.get(name, "") == value for name, value in vars(layout).items() if name != "validation_mode"):
            mode = earlier["validation_mode"] if config.validation_mode == "auto" else config.validation_mode
            return replace(layout, validation_mode=mode), "as in the checkpoint"

    tracer = Tracer(config, family.base, absent)
    models = tracer.empty_models()[1]
    activations = cache(lambda: tracer.unsharded_pass().peak_bytes)
    held = footprint(family, models, absent, options[0], cluster.ranks)
    negligible = held.resident + held.summoned < _NEGLIGIBLE_SHARE * cluster.device_bytes
    sampling = cache(tracer.sampling_bytes if validates(family) and not negligible else lambda: 0)
    if len(options) == 1 or negligible:
        reason = "as the flags say" if len(options) == 1 else "the models are small"
        return with_validation_mode(options[0], config, held, cluster, sampling), reason
    for option in options:
        held = footprint(family, models, absent, option, cluster.ranks)
        layout = with_validation_mode(option, config, held, cluster, sampling)
        validating = validation_peak(layout, held, sampling()) if validates(family) else 0
        peak = max(_estimated_peak(layout, held, activations()), validating) + cluster.held_on_host(held)
        if peak <= cluster.budget:
            break
    verdict = "the fastest that fits" if peak <= cluster.budget else "the smallest, and it may not fit"
    return layout, f"{verdict}: about {format_bytes(peak)} of {format_bytes(cluster.device_bytes)} a rank"


def _estimated_peak(layout: Layout, held: Footprint, activations: int) -> int:
    """An upper bound: gradients really grow only as activations shrink."""
    deferred = held.unsharded_gradients if layout.defer_gradient_sync else 0
    return held.resident + held.gradients + deferred + gathered_at_once(layout, held) + activations
