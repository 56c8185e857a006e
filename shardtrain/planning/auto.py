"""This module settles the `auto` settings: the fastest layout that the flags allow and that fits."""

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


def choose_layout(estimator: Estimator, config: TrainConfig, earlier: Layout | None = None) -> tuple[Layout, str]:
    """Return the layout and the reason for it. `earlier` is that of a checkpoint, which is kept if the flags allow."""
    cluster = estimator.cluster
    options = list(candidates(config, estimator.splits, cluster))
    if earlier and (kept := replace(earlier, validation_mode=config.validation_mode)) in options:
        return with_validation_mode(kept, earlier.validation_mode), "as in the checkpoint"
    first, held = options[0], estimator.held(options[0])
    if options == [with_validation_mode(first, "summon")]:
        return first, "as the flags say"
    is_negligible = held.resident + held.summoned < _NEGLIGIBLE_SHARE * cluster.device_bytes
    if is_negligible and first.micro_batch * estimator.bucket.pixels * _MOST_BYTES_A_PIXEL < cluster.budget:
        return with_validation_mode(first, "summon"), "the models are small"
    for prediction in predictions(estimator, config):
        if fits := prediction.fits(cluster):
            break
    verdict = "the fastest that fits" if fits else "the smallest, and it may not fit"
    sizes = f"about {format_bytes(prediction.needed(cluster))} of {format_bytes(cluster.device_bytes)} a rank"
    return prediction.layout, f"{verdict}: {sizes}"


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
