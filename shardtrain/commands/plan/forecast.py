"""How long a run takes, on its own devices and on more."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardtrain.commands.plan.hardware import Hardware, speeds_of
from shardtrain.commands.plan.scenario import Scenario
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.planning.estimator import Prediction, Traffic, Work
from shardtrain.planning.timing import update_seconds
from shardtrain.training.progress import Duration
from shardtrain.utils.errors import ShardtrainError

# What hours are given for, if the run's length is not known.
_SOME_SAMPLES = 1000


class Forecast(NamedTuple):
    """The times of a plan's scenarios, all for the samples that the `planned` one trains on."""

    planned: Scenario
    hardware: Hardware
    # The data, or just its size.
    data: Mixture | int | None

    @property
    def epoch(self) -> int | None:
        """The samples in an epoch, without --repeats."""
        if self.data is None:
            return None
        held_out = self.planned.config.validation_samples
        if (samples := (self.data if isinstance(self.data, int) else len(self.data)) - held_out) < 1:
            raise ShardtrainError(f"--validation_samples {held_out} would leave no samples to train on")
        return samples

    @property
    def samples(self) -> int | None:
        """The samples that the whole run trains on, if that is known."""
        duration = self.duration(self.planned)
        return duration.total_steps * self.planned.batch if duration else None

    def duration(self, scenario: Scenario) -> Duration | None:
        config = scenario.config
        if not (self.epoch or config.max_train_steps):
            return None
        return Duration.of(config, (self.epoch or 1) * config.repeats, scenario.batch)

    def seconds_a_sample(self, scenario: Scenario, prediction: Prediction) -> list[float]:
        """Return the least and the most."""
        layout, traffic = prediction.layout, prediction.traffic or Traffic(0, 0, 0)
        # Only the largest bucket is traced, and the others are taken to cost in proportion to their pixels.
        groups = self.data.groups if isinstance(self.data, Mixture) else []
        share = float(sum(group.bucket.pixels * group.share for group in groups) / self.planned.job.bucket.pixels) or 1
        work = scenario.estimator.work(layout)
        work = Work(work.model_flops * share, work.repeated_flops * share, work.operations)
        traffic, speeds = traffic._replace(context=traffic.context * share), speeds_of(self.hardware, scenario.config)
        return [each / scenario.batch for each in update_seconds(work, traffic, layout, scenario.cluster, speeds)]

    def time(self, scenario: Scenario, prediction: Prediction) -> str:
        hours = _range(self.seconds_a_sample(scenario, prediction), (self.samples or _SOME_SAMPLES) / 3600)
        return f"{hours} hours" + ("" if self.samples else f" for each {_SOME_SAMPLES:,} samples")

    def on_each(self, scenarios: Sequence[Scenario]) -> Iterator[str]:
        """Yield a table of the run on ever more devices."""
        samples = self.samples or _SOME_SAMPLES
        times = [self.seconds_a_sample(scenario, scenario.fastest) for scenario in scenarios]
        first = [each * scenarios[0].cluster.ranks for each in times[0]]
        yield f"Hours for the same {samples:,} samples. Efficiency is a device's speed against the first row's."
        yield f"{'devices':>7}{'batch':>7}{'updates':>12}{'hours':>22}{'efficiency':>14}  layout"
        for scenario, seconds in zip(scenarios, times, strict=True):
            layout, devices = scenario.fastest.layout, scenario.cluster.ranks
            low, high = sorted(alone / each / devices for alone, each in zip(first, seconds, strict=True))
            duration = self.duration(scenario)
            updates = duration.total_steps if duration else -(-samples // scenario.batch)
            hours, efficiency = _range(seconds, samples / 3600), f"{low:.0%} to {high:.0%}"
            name = f"{layout.strategy}, recompute {layout.recomputation}"
            name += f", context {layout.context}" * (layout.context > 1)
            yield f"{devices:>7}{scenario.batch:>7}{updates:>12,}{hours:>22}{efficiency:>14}  {name}"

    def assumptions(self, scenario: Scenario) -> str:
        speeds = speeds_of(self.hardware, scenario.config)
        links = f", {speeds.within_node:.3g} GB/s within a node and {speeds.across_nodes:.3g} across nodes"
        return (
            f"Hours assume {speeds.tflops:.3g} TFLOP/s in matrix products{links * (self.hardware.devices != 1)}."
            " See --peak_tflops and --doctor_report.\nThey leave out start-up, precompute and validation."
        )


def _range(values: list[float], factor: float) -> str:
    """Write two digits of each, which is more than is known."""
    return " to ".join(f"{float(f'{value * factor:.2g}'):,.12f}".rstrip("0").rstrip(".") for value in values)
