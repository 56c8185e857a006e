"""What `plan` prints: the answer, what else would fit, and then the details."""

import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress

from shardtrain.commands.plan.forecast import Forecast
from shardtrain.commands.plan.hardware import DEVICE_COUNTS, Hardware, speeds_of
from shardtrain.commands.plan.jobs import planned_job, with_data, with_data_of_size
from shardtrain.commands.plan.remedies import Remedy, remedies
from shardtrain.commands.plan.scenario import Scenario
from shardtrain.commands.plan.storage import describe_disk
from shardtrain.commands.plan.table import layout_table
from shardtrain.config.parsing import Settings
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.estimator import Prediction
from shardtrain.planning.job import USABLE_SHARE
from shardtrain.planning.layout import Layout
from shardtrain.planning.traces import Traces
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import format_bytes, progress_bar, silenced


def report(given: Settings, hardware: Hardware, samples: int | None = None, *, all_layouts: bool = False) -> list[str]:
    """Return the lines of the plan."""
    fewest = math.lcm(given.get("context_parallel_size") or 1, given.get("shard_group_size") or 1)
    cluster = hardware.cluster(hardware.devices or fewest)
    with progress_bar("planning", None, "step") as bar:
        bar.leave, bar.bar_format = False, "{desc} [{elapsed}]"

        def announce(work: str) -> None:
            bar.set_description_str(f"planning: {work}")

        announce("reading the configs")
        job, config = planned_job(given, cluster)
        speeds_of(hardware, config)  # A wrong report is refused before the slow part.
        data: Mixture | int | None = samples
        if samples:
            job = with_data_of_size(job, config, cluster, samples)
        else:
            job, data = with_data(job, config, cluster)
        planned = Scenario(job, config, cluster, Traces(job, config, abridged=True))
        # What the settings deserve to be warned of has been said once.
        with silenced():
            return list(_lines(Forecast(planned, hardware, data), announce, all_layouts=all_layouts))


def _lines(forecast: Forecast, announce: Callable[[str], None], *, all_layouts: bool) -> Iterator[str]:
    planned = forecast.planned
    announce(_devices(planned))
    ways = [] if planned.fits else remedies(planned, announce)
    counts = [planned] if planned.fits else []
    counts += [] if forecast.hardware.devices else _on_more_devices(forecast, announce)
    announce("the layout and the disk")
    answer = counts[0] if counts else ways[0].scenario if ways else planned
    yield from _answer(answer, ways, forecast)

    if not planned.fits:
        yield f"\n{_shortfall(planned)}"
        for remedy in ways:
            yield from _remedy(remedy, forecast, is_answer=remedy.scenario is answer)
        if counts:
            batch = f" The batch grows from {planned.batch} to {answer.batch}." * (answer.batch != planned.batch)
            yield f"- {answer.cluster.ranks} devices: {forecast.time(answer, answer.fastest)}.{batch}"
        elif forecast.hardware.devices:
            yield "- More devices: leave out --devices to find the fewest that fit."

    job, duration = answer.job, forecast.duration(answer)
    length = f"{duration.total_steps:,} updates of" if duration else "updates of"
    data = f", from {forecast.epoch:,} samples" if forecast.epoch else ""
    yield f"\n{job.method.family.name} {answer.config.method} at {job.bucket}: {length} {answer.batch}{data}."
    yield describe_disk(answer, forecast)
    if len(counts) > 1:
        yield ""
        yield from forecast.on_each(counts)
    if answer.fits:
        yield f"\n{forecast.assumptions(answer)}"
    if all_layouts:
        yield from layout_table(answer)


def _on_more_devices(forecast: Forecast, announce: Callable[[str], None]) -> list[Scenario]:
    """List the run on each larger number of devices that can hold it, and that it has samples for."""
    planned, found = forecast.planned, list[Scenario]()
    most = min(forecast.epoch or math.inf, forecast.samples or math.inf)
    for times in DEVICE_COUNTS[1:]:
        if (count := times * planned.cluster.ranks) > DEVICE_COUNTS[-1]:
            break
        # These devices may be unable to share the batch.
        with suppress(ShardtrainError):
            spread = planned.spread_over(forecast.hardware.cluster(count))
            if (found or planned.fits) and spread.batch > max(most, planned.batch):
                break
            announce(_devices(spread))
            found += [spread] if spread.fits else []
    return found


def _answer(answer: Scenario, ways: list[Remedy], forecast: Forecast) -> Iterator[str]:
    planned = forecast.planned
    if not answer.fits:
        more = "" if forecast.hardware.devices else f", nor on up to {DEVICE_COUNTS[-1]} of them"
        yield f"It does not fit on {_devices(planned)}{more}, and no change that was tried makes it fit."
        return
    layout = choose_layout(answer.estimator, answer.config)[0]
    prediction = answer.estimator.predict(layout)
    memory = f"{format_bytes(prediction.needed(answer.cluster))} a device{_and_host(prediction)}"
    takes = f"{memory} and {forecast.time(answer, answer.fastest)}"
    if answer is planned:
        yield f"It fits on {_devices(answer)}, and takes {takes}."
    elif answer.cluster == planned.cluster:
        yield f"It fits on {_devices(answer)} only with {ways[0].name}, and then takes {takes}."
    else:
        line = f"It needs {_devices(answer)}, where it takes {takes}."
        for way in ways[:1]:
            line += f" It fits on {planned.cluster.ranks}{_and_host(way.scenario.recomputing)} with {_flags_of(way)}"
        yield line
    yield f"Recommended: {_flags(answer.changes, layout)}"
    if prediction.layout.tiles_vae:
        yield "Validation decodes its samples in tiles."


def _shortfall(planned: Scenario) -> str:
    smallest, cluster = planned.recomputing, planned.cluster
    phase, needed = max(smallest.phases(cluster).items(), key=lambda item: item[1])
    what = phase if smallest.traffic else "the weights and their state alone"
    return (
        f"As given, {_devices(planned)} is too little: {format_bytes(needed)} a device for {what}, and "
        f"{USABLE_SHARE:.0%} of a device is {format_bytes(cluster.budget)}."
    )


def _remedy(remedy: Remedy, forecast: Forecast, *, is_answer: bool) -> Iterator[str]:
    scenario = remedy.scenario
    # Finding the fastest layout takes three more traces, for a difference that the range of hours dwarfs.
    prediction = scenario.fastest if is_answer else scenario.recomputing
    facts = [forecast.time(scenario, prediction)]
    facts += [f"{format_bytes(host)} of host memory for each device"] if (host := prediction.held.host) else []
    facts += [f"at {scenario.job.bucket}"] if "resolution" in scenario.changes else []
    yield f"- {remedy.name[0].upper()}{remedy.name[1:]}: {_flags_of(remedy)}"
    yield f"    {', '.join(facts)}."
    yield from (f"    {change.cost}" for change in remedy.changes)


def _flags_of(remedy: Remedy) -> str:
    return _flags(remedy.scenario.changes, remedy.scenario.fastest.layout if remedy.changes_layout else None)


def _flags(changes: Settings, layout: Layout | None) -> str:
    """Write the changes as flags. A layout's own stand for those that only left it open."""
    of_layout = layout.flags().split() if layout else []
    words = []
    for name, value in changes.items():
        if f"--{name}" not in of_layout and name != "global_batch_size":
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return shlex.join([*words, *of_layout])


def _and_host(prediction: Prediction) -> str:
    return f" and {format_bytes(host)} of host memory" if (host := prediction.held.host) else ""


def _devices(scenario: Scenario) -> str:
    return f"{scenario.cluster.ranks} x {format_bytes(scenario.cluster.device_bytes)}"
