"""The metrics that a run has chosen, and the models behind them."""

from collections.abc import Sequence
from functools import partial

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.algorithms.on_policy import OnPolicy
from shardtrain.algorithms.rewards import Reward
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.world import World
from shardtrain.metrics.features import FeatureMetric
from shardtrain.metrics.metric import Asked, Metric
from shardtrain.metrics.registry import metric_kinds
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import grace_period


class ChosenMetrics:
    """The metrics of --validation_metrics. Making this reads only configs."""

    def __init__(self, config: TrainConfig, algorithm: Algorithm) -> None:
        self._config = config
        self.by_name: dict[str, Metric | Reward] = {}
        # What measures for each. Those on the features of --metric_model have one between them.
        self.measurers: dict[str, Metric | Reward] = {}
        # A reward that trains is loaded, and counted, as that.
        self._trained_on = {type(each): each for each in algorithm.rewards} if isinstance(algorithm, OnPolicy) else {}
        features: Metric | None = None
        for kind in metric_kinds(config.validation_metrics):
            if issubclass(kind, Reward):
                self.by_name[kind.name] = self.measurers[kind.name] = self._trained_on.get(kind) or kind(config)
                continue
            self.by_name[kind.name] = self.measurers[kind.name] = metric = kind(config)
            if isinstance(metric, FeatureMetric):
                self.measurers[kind.name] = features = features or metric
            if metric.compares_with and algorithm.generates:
                raise ShardtrainError(
                    f"--validation_metrics {kind.name} compares with the data's pictures, and --algorithm "
                    f"{algorithm.name} reads none"
                )

    @property
    def _owners(self) -> list[Metric | Reward]:
        return [each for each in dict.fromkeys(self.measurers.values()) if each not in self._trained_on.values()]

    @property
    def needs_data(self) -> bool:
        return any(isinstance(metric, Metric) and metric.compares_with for metric in self.by_name.values())

    def memory_bytes(self) -> int:
        return sum(owner.memory_bytes() for owner in self._owners)

    def check(self, cases: Sequence[Asked]) -> None:
        """Raise if a metric could not score the samples of these cases, or lacks a file."""
        config = self._config
        for name, metric in self.by_name.items():
            subject, fewest = f"--validation_metrics {name}", metric.fewest if isinstance(metric, Metric) else 1
            if (samples := len(cases) * config.num_validation_images) < fewest:
                raise ShardtrainError(
                    f"{subject} needs {fewest} or more samples, and there would be {samples}. "
                    "See --validation_prompt and --num_validation_images."
                )
            if isinstance(metric, Metric):
                if metric.compares_with == "held_out" and config.validation_samples < fewest:
                    raise ShardtrainError(
                        f"{subject} needs {fewest} or more held-out pictures: see --validation_samples"
                    )
                metric.check_cases(cases)
        for owner in self._owners:
            owner.check_files()

    def load(self, world: World) -> None:
        """Load the models onto this rank's device. Every rank must call this."""
        for owner in self._owners:
            with grace_period():  # A download may take long.
                world.node_by_node(partial(owner.load, world.device))
