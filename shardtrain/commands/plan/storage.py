"""The disk that a planned run takes: checkpoints, the result, and precomputed encodings."""

import math
from contextlib import suppress
from statistics import fmean

from shardtrain.commands.plan.forecast import Forecast
from shardtrain.commands.plan.jobs import entries_without_data
from shardtrain.commands.plan.scenario import Scenario
from shardtrain.data.encodings.required import RequiredInputs
from shardtrain.data.fields import Field, PictureField, TextField
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.data.sampling.stream import SampleStream, Unlistable
from shardtrain.training.progress import Duration
from shardtrain.training.setup.disk import disk_use
from shardtrain.utils.log import format_bytes

_TEXTS_MEASURED = 32


def describe_disk(scenario: Scenario, forecast: Forecast) -> str:
    if not (duration := forecast.duration(scenario)):
        return "For the disk that it takes, pass the data, --num_samples or --max_train_steps."
    job, data = scenario.job, forecast.data
    disk = disk_use(job, scenario.config, duration.total_steps, _unscheduled_saves(scenario, forecast, duration))
    parts = [
        f"{disk.checkpoints:,} x {format_bytes(disk.checkpoint_bytes)} of checkpoints",
        f"{format_bytes(disk.result_bytes)} for the result",
    ]
    fields = [field for field in job.method.fields if field.encoder in job.precomputed_encoders]
    stored = sum(_encoding_bytes(field, scenario, forecast) for field in fields)
    if stored:
        # Without the data, each caption is taken to be as long as it may be.
        parts.append(f"{'about' if isinstance(data, Mixture) else 'up to'} {format_bytes(stored)} of encodings")
    unknown = " For the encodings, pass the data or --num_samples." if fields and not data else ""
    return f"Disk: {format_bytes(disk.total_bytes + stored)} at its fullest: {', '.join(parts)}.{unknown}"


def _unscheduled_saves(scenario: Scenario, forecast: Forecast, duration: Duration) -> int:
    """Count the most that --keep_best and --checkpointing_minutes could add."""
    config, steps, saves = scenario.config, duration.total_steps, 0
    if config.keep_best:
        epochs = config.validation_epochs
        interval = epochs * duration.steps_per_epoch if epochs else config.validation_steps
        saves += (steps - 1) // interval - (steps - 1) // math.lcm(interval, config.checkpointing_steps)
    if config.checkpointing_minutes and scenario.fits:
        _, seconds = forecast.seconds_a_sample(scenario, scenario.fastest)
        saves += int(seconds * scenario.batch * steps / 60 / config.checkpointing_minutes)
    return saves


def _encoding_bytes(field: Field, scenario: Scenario, forecast: Forecast) -> float:
    data, bucket = forecast.data, scenario.job.bucket
    if data is None:
        return 0
    # The example has all of a sample's references, and the data's are counted one by one.
    calls = len(field.encoder_calls([bucket.references]))
    if isinstance(data, int):
        largest = scenario.traces.encoding_bytes(field, bucket.frames) / calls
        return entries_without_data(field, scenario.config, data) * largest
    if isinstance(field, TextField):
        usual = scenario.traces.get(("mean_text_bytes", field.name, _some_texts(data, field.name)))
    else:
        usual = scenario.traces.encoding_bytes(field, bucket.frames) / calls
    if isinstance(field, PictureField) and not field.side:
        pixels = fmean([each.pixels for each in data.buckets], list(data.buckets.values()))
        usual *= pixels / forecast.planned.job.bucket.pixels
    with suppress(Unlistable):
        return RequiredInputs(SampleStream(data, [], 0, 1), [field.name]).estimated_count() * usual
    return 0


def _some_texts(data: Mixture, name: str) -> tuple[str, ...]:
    """Take texts at even steps through the data."""
    step, texts, passed = -(-sum(data.buckets.values()) // _TEXTS_MEASURED), [], 0
    for group in data.groups:
        texts += [group.items[index][name][0] for index in range(-passed % step, len(group.items), step)]
        passed += len(group.items)
    return tuple(texts)
