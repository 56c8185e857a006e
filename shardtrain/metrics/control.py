"""The metric of how well a sample follows its condition."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from shardtrain.algorithms.rewards import Media
from shardtrain.data.index.items import each_of
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.metrics.metric import Asked, Estimate, Metric, mean_with_error
from shardtrain.utils.errors import ShardtrainError

# Without it, an edge that is one pixel off would count as absent.
_TOLERANCE = ImageFilter.GaussianBlur(1)


class Control(Metric):
    """The correlation between a condition and the one that its transform makes of the sample."""

    name = "control"
    higher_is_better = True

    def check_cases(self, cases: Sequence[Asked]) -> None:
        if not any(case.transform for case in cases):
            raise ShardtrainError(
                "--validation_metrics control makes each condition again, and so needs --conditioning_transform"
            )

    def measure(self, sample: Media, case: Asked) -> float | None:
        if case.transform is None:
            return None
        wanted, transform = each_of(case.pictures[case.transform[0]]), TRANSFORMS[case.transform[1]]
        return fmean(
            _correlation(transform.apply(frame.resize(condition.size), transform.usual_strength()), condition)
            for frame, condition in zip(each_of(sample), wanted, strict=False)
        )

    def summarize(self, measures: Sequence[Any], references: Sequence[Any]) -> Estimate:
        return mean_with_error([measure for measure in measures if measure is not None])


def _correlation(found: Image.Image, wanted: Image.Image) -> float:
    """Return Pearson's coefficient, or 0 if either picture is blank."""
    pixels = np.array([np.asarray(picture.convert("RGB").filter(_TOLERANCE)).ravel() for picture in (found, wanted)])
    return float(np.corrcoef(pixels)[0, 1]) if pixels.std(axis=1).all() else 0.0
