"""The metrics by name. Every reward is one too."""

from collections.abc import Iterable

from shardtrain.algorithms.rewards import REWARDS, Reward
from shardtrain.config.registry import Registry
from shardtrain.metrics.control import Control
from shardtrain.metrics.features import Kid, Similarity
from shardtrain.metrics.metric import Metric

METRICS: Registry[type[Metric]] = Registry("--validation_metrics", Kid, Similarity, Control)


def metric_kinds(names: Iterable[str]) -> list[type[Metric] | type[Reward]]:
    """Return the class of each name, once. A metric hides a reward of its name."""
    rewards = [kind for kind in REWARDS if all(kind.name != metric.name for metric in METRICS)]
    both: Registry[type[Metric] | type[Reward]] = Registry(METRICS.label, *METRICS, *rewards)
    return list(dict.fromkeys(both[name] for name in names))
