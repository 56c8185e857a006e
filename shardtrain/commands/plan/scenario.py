"""A run on some devices, as the user gave it or with a few settings changed."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardtrain.commands.plan.jobs import largest_bucket, largest_picture_made, planned_job, splits_on
from shardtrain.config.parsing import Settings, overridden
from shardtrain.config.schema import TrainConfig
from shardtrain.planning.auto import predictions
from shardtrain.planning.estimator import Estimator, Prediction
from shardtrain.planning.job import Cluster, Job
from shardtrain.planning.traces import Traces
from shardtrain.training.setup.settings import resolve_config


@dataclass(frozen=True)
class Scenario:
    job: Job
    config: TrainConfig
    cluster: Cluster
    traces: Traces
    # The settings that differ from the user's.
    changes: Settings = field(default_factory=dict)
    # Skeletons and traces take seconds to make, so all scenarios of a plan keep theirs here.
    made: dict[Any, Any] = field(default_factory=dict)

    def but(self, changes: Settings, cluster: Cluster | None = None) -> "Scenario":
        """Return the scenario with these settings added to its command line, or raise if a run would refuse them."""
        cluster, base = cluster or self.cluster, self.job.method.family.base
        given = overridden(dict(self.config.given), changes)
        config = resolve_config(given, type(self.job.method.family), base)
        job = replace(self.job, splits=splits_on(config, base, cluster))
        if (precision := _precision(config)) != _precision(self.config):
            if precision not in self.made:
                self.made[precision] = planned_job(given, cluster)[0]
            job = replace(job, algorithm=self.made[precision].algorithm, blueprints=self.made[precision].blueprints)
        if "resolution" in changes:
            size = largest_bucket(job.method, config).size
            job = replace(job, bucket=job.bucket._replace(size=size, references=(size,) * len(job.bucket.references)))
        if changes.keys() & {"resolution", "num_validation_images"}:
            job = replace(job, sampled=largest_picture_made(job.method, config))
        traces = self.traces
        if (key := (precision, job.bucket)) != (_precision(self.config), self.job.bucket):
            traces = self.made.setdefault(key, traces.of_variant(job, config))
        return Scenario(job, config, cluster, traces, self.changes | changes, self.made)

    def spread_over(self, cluster: Cluster) -> "Scenario":
        """Return the run on more devices, with the same samples. Its batch grows only once nothing accumulates."""
        config, passes = self.config, self.job.splits[0].accumulation
        fewer = math.ceil(passes * self.cluster.ranks / cluster.ranks)
        is_fixed = config.global_batch_size or fewer == passes
        spread = self.but({} if is_fixed else {"gradient_accumulation_steps": fewer}, cluster)
        if config.max_train_steps and spread.batch != self.batch:
            return spread.but({"max_train_steps": math.ceil(config.max_train_steps * self.batch / spread.batch)})
        return spread

    @property
    def batch(self) -> int:
        return self.job.splits[0].global_batch(self.cluster.ranks)

    @cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.job, self.config, self.cluster, self.traces)

    @cached_property
    def recomputing(self) -> Prediction:
        """The first layout that fits with everything recomputed, or else the smallest. This takes few traces."""
        config, cluster = self.config, self.cluster
        config = replace(config, recompute="full") if config.recompute == "auto" else config
        # Validation is slow to trace, so that waits until the rest fits.
        unvalidated, tried = self.estimator.without_validation(), []
        for prediction in predictions(unvalidated, config):
            if prediction.fits(cluster):
                prediction = self.estimator.predict(replace(prediction.layout, validation_mode=config.validation_mode))
                if prediction.fits(cluster):
                    return prediction
            tried.append(prediction)
        # Of an untraced layout only a part is known.
        return min(tried, key=lambda each: (each.traffic is None, each.needed(cluster)))

    @property
    def fits(self) -> bool:
        return self.recomputing.fits(self.cluster)

    @cached_property
    def fastest(self) -> Prediction:
        """The first layout that fits, as `auto` tries them."""
        fitting = (each for each in predictions(self.estimator, self.config) if each.fits(self.cluster))
        return next(fitting, None) or self.recomputing


def _precision(config: TrainConfig) -> tuple[str, str]:
    return config.mixed_precision, config.quantize_frozen
