"""Where a chart's ticks, lines and points lie, in per cent of its width and height."""

import math
from collections.abc import Callable, Iterable
from statistics import fmean, median
from typing import NamedTuple

from shardtrain.checkpoint.best import Score

Curve = list[tuple[float, Score]]

# A curve of so few points shows each of them, and is not smoothed.
_FEW_POINTS = 40
# A line is smoothed over about this share of its points.
_WINDOW = 0.05
# A peak this far above the median would flatten the rest of a linear chart.
_SPIKE = 30
_SUPERSCRIPT = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Axis(NamedTuple):
    # Labels by value, from the lowest.
    ticks: dict[float, str]
    # What a reader must know to read the labels, such as "GiB".
    unit: str = ""
    scale: Callable[[float], float] = float

    def place(self, value: float) -> float:
        low, high = min(self.ticks), max(self.ticks)
        start = self.scale(low)
        return round(100 * (self.scale(max(value, low)) - start) / (self.scale(high) - start), 1)


class Line(NamedTuple):
    """One run's curve, as lists of points for SVG."""

    points: str
    unsmoothed: str
    error_band: str
    dots: Curve
    end: Score


def line(curve: Curve, x: Axis, y: Axis, *, is_noisy: bool) -> Line:
    def points(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{x.place(step):g},{100 - y.place(value):.4g}" for step, value in pairs)

    values = [(step, score.value) for step, score in curve]
    above = [(step, score.value + score.error) for step, score in curve if score.error]
    below = [(step, score.value - score.error) for step, score in reversed(curve) if score.error]
    has_few = len(curve) <= _FEW_POINTS
    if has_few or not is_noisy:
        return Line(points(values), "", points(above + below), curve if has_few else [], curve[-1][1])
    # A log scale is there for spikes, which a mean would widen into plateaus.
    smoothed = _smoothed(values, median if y.scale is math.log10 else fmean)
    return Line(points(smoothed), points(values), "", [], Score(smoothed[-1][1]))


def _smoothed(values: list[tuple[float, float]], middle: Callable[[list[float]], float]) -> list[tuple[float, float]]:
    reach = math.ceil(_WINDOW * len(values) / 2)
    return [
        (step, middle([value for _, value in values[max(0, index - reach) : index + reach + 1]]))
        for index, (step, _) in enumerate(values)
    ]


def step_axis(last_step: int) -> Axis:
    ticks = _round_numbers(0, max(5, last_step))
    size, suffix = (1e6, "M") if ticks[-1] >= 1e6 else (1e3, "k") if ticks[-1] >= 1e4 else (1, "")
    return Axis({tick: f"{tick / size:,g}{suffix}" if tick else "0" for tick in ticks})


def value_axis(metric: str, curves: Iterable[Curve]) -> Axis:
    scores = [score for curve in curves for _, score in curve]
    low = min(score.value - (score.error or 0) for score in scores)
    high = max(score.value + (score.error or 0) for score in scores)
    size, unit = _unit(metric, max(abs(low), abs(high)))
    if low > 0 and high > _SPIKE * median(score.value for score in scores) and not metric.endswith("_bytes"):
        return _log_axis(low, high)
    ticks = _round_numbers(low / size, high / size)
    decimals = max(0, -math.floor(math.log10(1.001 * (ticks[1] - ticks[0]))))
    return Axis({tick * size: f"{tick:,.{decimals}f}" for tick in ticks}, unit)


def _unit(metric: str, largest: float) -> tuple[float, str]:
    """Return the unit in which the labels are short, and its name."""
    if metric.endswith("_bytes"):
        return (2**30, "GiB") if largest >= 2**30 else (2**20, "MiB")
    if metric.endswith("_utilization"):
        return 0.01, "%"
    if largest < 1e-100 or 1e-3 <= largest < 1e5:
        return 1, ""
    exponent = math.floor(math.log10(largest))
    return 10.0**exponent, f"\N{MULTIPLICATION SIGN} {_power_of_ten(exponent)}"


def _log_axis(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(max(low, 1e-100))), math.ceil(math.log10(max(high, 1e-99)))
    gap = math.ceil((last - first) / 5)
    exponents = range(first, last + gap, gap)
    labels = {10.0**each: f"{10.0**each:,g}" if -4 <= each <= 4 else _power_of_ten(each) for each in exponents}
    return Axis(labels, "log scale", math.log10)


def _power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(_SUPERSCRIPT)


def _round_numbers(low: float, high: float) -> list[float]:
    """Return a few round numbers that enclose the range."""
    # Means of a constant differ in their last bits, which must not fill the chart.
    if high - low <= max(1e-4 * abs(high), 1e-100):
        margin = 0.1 * abs(high)
        low, high = (low - margin, high + margin) if margin > 1e-100 else (0, 1)
    least = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(least))
    gap = next((power * factor for factor in (1, 2, 5) if power * factor >= least), power * 10)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
