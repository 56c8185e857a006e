"""The page's charts: which there are, under which heading, and with which runs' curves."""

import re
from typing import NamedTuple

from shardtrain.checkpoint.best import Score
from shardtrain.commands.status.chart import Axis, Curve, Line, line, step_axis, value_axis
from shardtrain.commands.status.metrics import VALIDATED, curves, is_drawable
from shardtrain.commands.status.runs import Run
from shardtrain.commands.status.summary import direction
from shardtrain.training.output.records import METRICS
from shardtrain.utils.errors import explain_os_errors
from shardtrain.utils.log import format_bytes
from shardtrain.utils.terminal import printable

_LOSS, _SCORES, _NOISE, _TRAINING = _SECTIONS = ("Loss", "Scores", "Loss by noise level", "Optimizer and speed")
# The headings that come before the samples.
LEADING = (_LOSS, _SCORES)
_NOISE_LEVEL = re.compile(r"validation_denoising_loss_at_([0-9]+)")
_HELD_OUT = ("validation_loss", "validation_denoising_loss")
_TITLES = {
    "loss": "Training loss",
    "validation_loss": "Held-out loss",
    "validation_denoising_loss": "Held-out denoising loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "step_seconds": "Seconds an update",
    "samples_per_second": "Samples a second",
    "peak_memory_bytes": "Peak memory",
    "model_flops_utilization": "Share of peak arithmetic",
    "step_data_seconds": "Seconds idle for data",
    "step_compute_seconds": "Seconds computing",
    "step_wait_seconds": "Seconds waiting for other ranks",
    "data_wait_seconds": "Host's seconds waiting for data",
}


class Series(NamedTuple):
    run: int
    line: Line
    # The step and the score of the run's best checkpoint, if this metric chose it.
    best: tuple[int, Score] | None


class Figure(NamedTuple):
    metric: str
    title: str
    note: str
    x: Axis
    y: Axis
    series: list[Series]


def figures(runs: list[Run]) -> dict[str, list[Figure]]:
    """Return the charts by heading."""
    by_metric: dict[str, dict[int, Curve]] = {metric: {} for metric in _TITLES}
    for number, run in enumerate(runs):
        for metric, curve in _curves(run).items():
            by_metric.setdefault(metric, {})[number] = curve
    # Without a plug-in's terms the two are one, and the second is only drawn if it has a best checkpoint to show.
    whole, denoising = _HELD_OUT
    deciding = {_logged_name(run.best.metric) for run in runs if run.best}
    if by_metric[denoising].items() <= by_metric[whole].items() and denoising not in deciding:
        del by_metric[denoising]
    x = step_axis(max(run.step for run in runs))
    sections: dict[str, list[Figure]] = {section: [] for section in _SECTIONS}
    for metric, drawn in by_metric.items():
        if drawn:
            sections[_section(metric)].append(_figure(metric, drawn, runs, x))
    return {section: found for section, found in sections.items() if found}


def _curves(run: Run) -> dict[str, Curve]:
    path = run.folder / METRICS
    with explain_os_errors(printable(str(path))):
        logged = curves(path, run.step) if path.is_file() else {}
    found = {metric: [(step, Score(value)) for step, value in points] for metric, points in logged.items()}
    # The log repeats the scores, but the records have their errors and directions.
    scored: dict[str, Curve] = {}
    for step, record in run.records.items():
        for name, score in record.scores.items():
            if (metric := _logged_name(name)) not in _HELD_OUT and is_drawable(abs(score.value) + (score.error or 0)):
                scored.setdefault(metric, []).append((step, score))
                found.pop(f"{metric}_error", None)
    return found | scored


def _logged_name(score: str) -> str:
    return VALIDATED + score.removeprefix(VALIDATED)


def _section(metric: str) -> str:
    if _NOISE_LEVEL.fullmatch(metric):
        return _NOISE
    if metric.endswith("loss"):
        return _LOSS
    return _SCORES if metric.startswith((VALIDATED, "reward")) else _TRAINING


def _title(metric: str) -> str:
    if level := _NOISE_LEVEL.fullmatch(metric):
        return f"Held out, at {level[1]}% noise"
    return _TITLES.get(metric, metric.removeprefix(VALIDATED))


def _figure(metric: str, drawn: dict[int, Curve], runs: list[Run], x: Axis) -> Figure:
    y, series = value_axis(metric, drawn.values()), []
    is_noisy = not (metric.startswith(VALIDATED) or metric.endswith(("lr", "_bytes")))
    for number, curve in drawn.items():
        best, step = runs[number].best, runs[number].best_step
        marked = (step, best.score) if best and step is not None and _logged_name(best.metric) == metric else None
        series.append(Series(number, line(curve, x, y, is_noisy=is_noisy), marked))
    last = next(iter(drawn.values()))[-1][1]
    return Figure(metric, _title(metric), ", ".join(filter(None, (y.unit, direction(last)))), x, y, series)


def written(metric: str, score: Score) -> str:
    if metric.endswith("_bytes"):
        return format_bytes(score.value)
    return f"{score.value:.1%}" if metric.endswith("_utilization") else str(score)
