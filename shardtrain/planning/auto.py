"""This module settles the `auto` settings: the fastest layout that the flags allow and that fits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from shardtrain.config.schema import TrainConfig
from shardtrain.planning.candidates import candidates
from shardtrain.planning.estimator import Estimator, Prediction, with_validation_mode
from shardtrain.planning.layout import Layout
from shardtrain.utils.log import format_bytes

# A run is not traced if its state is this small a share of a device, and its activations fit even at this many bytes
# for each pixel, which is four times what Flux keeps.
_NEGLIGIBLE_SHARE = 0.02
_MOST_BYTES_A_PIXEL = 256 << 10
_MOST_TRIES = 3


def choose_layout(estimator: Estimator, config: TrainConfig, earlier: Layout | None = None) -> tuple[Layout, str]:
    """Return the layout and the reason for it. `earlier` is that of a checkpoint, which is kept if the flags allow."""
    cluster = estimator.cluster
    if settled := layout_without_tracing(estimator, config, earlier):
        return settled
    for prediction in predictions(estimator, config):
        if fits := prediction.fits(cluster):
            prediction = _with_fewest_blocks(estimator, config, _keeping_float8(estimator, prediction))
            break
    verdict = "the fastest that fits" if fits else "the smallest, and it may not fit"
    sizes = f"about {format_bytes(prediction.needed(cluster))} of {format_bytes(cluster.device_bytes)} a rank"
    return prediction.layout, f"{verdict}: {sizes}"


def layout_without_tracing(
    estimator: Estimator, config: TrainConfig, earlier: Layout | None
) -> tuple[Layout, str] | None:
    """Return what `choose_layout` does, if that needs no prediction."""
    cluster = estimator.cluster
    options = list(candidates(config, estimator.splits, cluster))
    if earlier:
        blocks = None if _chooses_blocks(config) else earlier.recompute_blocks
        if (
            replace(earlier, validation_mode=config.validation_mode, recompute_blocks=blocks, keeps_float8=False)
            in options
        ):
            mode = earlier.validation_mode if config.validation_mode == "auto" else config.validation_mode
            return replace(earlier, validation_mode=mode), "as in the checkpoint"
    first, held = with_validation_mode(options[0], "summon"), estimator.held(options[0])
    if options == [first] and not _could_keep_float8(estimator, first):
        return first, "as the flags say"
    is_negligible = held.resident + held.summoned < _NEGLIGIBLE_SHARE * cluster.device_bytes
    if is_negligible and first.micro_batch * estimator.bucket.pixels * _MOST_BYTES_A_PIXEL < cluster.budget:
        return replace(first, keeps_float8=_could_keep_float8(estimator, first)), "the models are small"
    return None


def _could_keep_float8(estimator: Estimator, layout: Layout) -> bool:
    """A whole copy of a sharded weight would undo its sharding."""
    return not layout.shard_frozen and estimator.has_frozen_float8


def _keeping_float8(estimator: Estimator, fitting: Prediction) -> Prediction:
    if not _could_keep_float8(estimator, fitting.layout):
        return fitting
    keeping = estimator.predict(replace(fitting.layout, keeps_float8=True))
    return keeping if keeping.fits(estimator.cluster) else fitting


def _chooses_blocks(config: TrainConfig) -> bool:
    return config.recompute == "auto" and config.recompute_blocks is None


def _with_fewest_blocks(estimator: Estimator, config: TrainConfig, fitting: Prediction) -> Prediction:
    """Recompute only as many blocks as the memory demands.

    Each try is a trace, so the number comes from a line between the last that did not fit and all of them.
    """
    layout, cluster, total = fitting.layout, estimator.cluster, estimator.blocks
    # `selective` repeats too little arithmetic to be worth a trace.
    if not _chooses_blocks(config) or layout.recompute in ("off", "selective"):
        return fitting
    blocks, tried = 0, estimator.predict(replace(layout, recompute="off"))
    for _ in range(_MOST_TRIES):
        excess, saving = tried.needed(cluster) - cluster.budget, tried.needed(cluster) - fitting.needed(cluster)
        blocks += max(1, math.ceil((total - blocks) * excess / max(saving, 1)))
        if blocks >= total:
            break
        if (tried := estimator.predict(replace(layout, recompute_blocks=blocks))).fits(cluster):
            return tried
    return fitting


def predictions(estimator: Estimator, config: TrainConfig) -> Iterator[Prediction]:
    """Predict each way of sharding, fastest first, with the largest micro-batch that fits it.

    More recomputation, and then a larger context group, is tried only if none of them fits.
    """
    cluster = estimator.cluster
    for _, layouts in groupby(
        candidates(config, estimator.splits, cluster), lambda layout: (layout.context, layout.recompute)
    ):
        any_fits = False
        for _, alike in groupby(layouts, lambda layout: (layout.strategy, layout.shard_frozen)):
            for layout in alike:
                if (prediction := estimator.predict(layout)).fits(cluster):
                    any_fits = True
                    break
            yield prediction
        if any_fits:
            return
