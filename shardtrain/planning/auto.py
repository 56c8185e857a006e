"""The `auto` settings: the fastest layout that the flags allow and that fits."""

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
    tried = []
    for prediction in predictions(estimator, config):
        tried.append(prediction)
        if prediction.fits(cluster):
            break
    # If only another phase is too large, more recomputation would cost time and save nothing.
    best = min(
        [each for each in tried if each.update_fits(cluster)] or tried[-1:], key=lambda each: each.needed(cluster)
    )
    if best.update_fits(cluster):
        best = _with_fewest_blocks(estimator, config, _keeping_float8(estimator, best))
    verdict = "the fastest that fits" if best.fits(cluster) else "the smallest, and it may not fit"
    phase, needed = max(best.phases(cluster).items(), key=lambda item: item[1])
    return (
        best.layout,
        f"{verdict}: about {format_bytes(needed)} of {format_bytes(cluster.device_bytes)} a rank, in {phase}",
    )


def layout_without_tracing(
    estimator: Estimator, config: TrainConfig, earlier: Layout | None
) -> tuple[Layout, str] | None:
    """Return what `choose_layout` does, if that needs no prediction."""
    cluster = estimator.cluster
    options = list(candidates(config, estimator.splits, cluster))
    if earlier:
        blocks = None if _chooses_blocks(config) else earlier.recompute_blocks
        plain = replace(earlier, recompute_blocks=blocks, keeps_float8=False, tiles_vae=False)
        if replace(plain, validation_mode=config.validation_mode) in options:
            mode = earlier.validation_mode if config.validation_mode == "auto" else config.validation_mode
            return replace(earlier, validation_mode=mode), "as in the checkpoint"
    first = with_validation_mode(options[0], "summon")
    if options == [first] and not _could_keep_float8(estimator, first):
        return first, "as the flags say"
    if is_negligible(estimator, first):
        return replace(first, keeps_float8=_could_keep_float8(estimator, first)), "the models are small"
    return None


def is_negligible(estimator: Estimator, layout: Layout) -> bool:
    """Say whether a run is so small beside the device that it needs no trace."""
    cluster, held = estimator.cluster, estimator.held(layout)
    state = max(held.resident + held.unloaded + held.summoned, *held.models.values())
    activations = layout.micro_batch * estimator.bucket.pixels * _MOST_BYTES_A_PIXEL
    return state < _NEGLIGIBLE_SHARE * cluster.device_bytes and activations < cluster.budget


def _could_keep_float8(estimator: Estimator, layout: Layout) -> bool:
    """Say whether frozen weights could stay in float8. A whole copy of a sharded one would undo its sharding."""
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
    # CUDA graphs keep a pass's memory during validation, so that phase may decide too.
    room = max(cluster.budget, fitting.needed(cluster))
    for _ in range(_MOST_TRIES):
        excess, saving = tried.phases(cluster)["an update"] - cluster.budget, tried.peak - fitting.peak
        blocks += max(1, math.ceil((total - blocks) * excess / max(saving, 1)))
        if blocks >= total:
            break
        tried = estimator.predict(replace(layout, recompute_blocks=blocks))
        if tried.update_fits(cluster) and tried.needed(cluster) <= room:
            return tried
    return fitting


def predictions(estimator: Estimator, config: TrainConfig) -> Iterator[Prediction]:
    """Predict each way of sharding, fastest first, with the largest micro-batch that fits it.

    More recomputation, and then a larger context group, is tried only if no update fits.
    """
    cluster = estimator.cluster
    for _, layouts in groupby(
        candidates(config, estimator.splits, cluster), lambda layout: (layout.context, layout.recompute)
    ):
        any_fits = False
        for _, alike in groupby(layouts, lambda layout: (layout.strategy, layout.shard_frozen)):
            for layout in alike:
                if (prediction := estimator.predict(layout)).update_fits(cluster):
                    any_fits = True
                    break
            yield prediction
        if any_fits:
            return
