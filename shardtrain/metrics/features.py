"""Metrics on the features of --metric_model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from shardtrain.algorithms.rewards import Media, some_frames
from shardtrain.metrics.metric import Asked, Estimate, Metric, mean_with_error
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation


class FeatureMetric(Metric):
    """A metric that measures a picture by its class token, and a clip by the mean of some frames'."""

    @cached_property
    def _skeleton(self) -> Any:
        config = self._pretrained(transformers.AutoConfig)
        if not config.model_type.startswith("dino"):
            raise ShardtrainError(f"--metric_model: {self._config.metric_model} is a {config.model_type}, not a DINOv2")
        with torch.device("meta"):
            return transformers.AutoModel.from_config(config)

    def memory_bytes(self) -> int:
        return 4 * sum(parameter.numel() for parameter in self._skeleton.parameters())

    def check_files(self) -> None:
        self.memory_bytes()
        ModelLocation(self._config.metric_model, cache_dir=self._config.cache_dir).weight_files()
        self._pretrained(transformers.AutoImageProcessor)

    def load(self, device: torch.device) -> None:
        self._model = self._pretrained(transformers.AutoModel, dtype=torch.float32).to(device)
        self._processor, self._device = self._pretrained(transformers.AutoImageProcessor), device

    def measure(self, sample: Media, case: Asked) -> np.ndarray:
        pixels = self._processor(some_frames(sample), return_tensors="pt").to(self._device)
        return self._model(**pixels).pooler_output.mean(dim=0).cpu().numpy()

    def _pretrained(self, kind: Any, **options: Any) -> Any:
        source = self._config.metric_model
        try:
            return kind.from_pretrained(source, cache_dir=self._config.cache_dir, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise ShardtrainError(f"--metric_model: {source} cannot be loaded: {error}") from error


class Kid(FeatureMetric):
    """The kernel distance (Bińkowski et al., 2018) between the samples and the held-out pictures.

    It is the unbiased estimate over all pairs, and its error is the jackknife's. The usual implementations draw subsets
    of equal size instead, and the spread of those is no standard error.
    """

    name = "kid"
    higher_is_better = False
    compares_with = "held_out"
    fewest = 3

    def summarize(self, measures: Sequence[Any], references: Sequence[Any]) -> Estimate:
        made, real = np.array(measures, np.float64), np.array(references, np.float64)
        across, value, variance = _kernel(made, real), 0.0, 0.0
        for features, to_others in ((made, across.mean(axis=1)), (real, across.mean(axis=0))):
            count, within = len(features), _kernel(features, features)
            to_own = within.sum(axis=1) - within.diagonal()
            value += to_own.sum() / (count * (count - 1)) - to_others.mean()
            # The estimate without each picture in turn, up to a term that all share.
            left_out = 2 * to_others / (count - 1) - 2 * to_own / ((count - 1) * (count - 2))
            variance += (count - 1) * left_out.var()
        return value, variance**0.5


class Similarity(FeatureMetric):
    """The mean cosine between the samples and the training pictures, which is DreamBooth's DINO score."""

    name = "similarity"
    higher_is_better = True
    compares_with = "training"

    def summarize(self, measures: Sequence[Any], references: Sequence[Any]) -> Estimate:
        return mean_with_error(_cosines(measures, references).mean(axis=1))

    def closest(self, measures: Sequence[Any], references: Sequence[Any]) -> list[tuple[int, float]]:
        return [(int(row.argmax()), float(row.max())) for row in _cosines(measures, references)]


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first @ second.T / first.shape[1] + 1) ** 3


def _cosines(measures: Sequence[Any], references: Sequence[Any]) -> np.ndarray:
    made, real = np.array(measures, np.float64), np.array(references, np.float64)
    return made @ real.T / np.outer(np.linalg.norm(made, axis=1), np.linalg.norm(real, axis=1))
