"""Scoring samples. The ranks share the pictures out, and each is measured alone, so the layout does not matter."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
from PIL import Image

from shardtrain.algorithms.rewards import Media, Reward
from shardtrain.checkpoint.best import Score
from shardtrain.data.batches import load_value
from shardtrain.data.fields import IMAGE, video_among
from shardtrain.data.index.items import each_of
from shardtrain.data.media.images import to_image
from shardtrain.data.media.video import read_frames
from shardtrain.data.sampling.crops import Crop
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.data.sampling.stream import Visit
from shardtrain.methods.method import Method
from shardtrain.metrics.chosen import ChosenMetrics
from shardtrain.metrics.metric import Estimate, Metric, mean_with_error
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.evaluation.held_out import draw_visits
from shardtrain.training.evaluation.sampling import Request
from shardtrain.training.runtime import Runtime
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import PATIENCE_SECONDS, log, progress_bar

T = TypeVar("T")

_MOST_TRAINING_PICTURES = 2000
_MATCH_SIZE = (256, 256)


class Scored(NamedTuple):
    scores: dict[str, Score]
    # By metric: the closest picture of the data to each sample.
    closest: dict[str, list[Crop]]


class Scorer:
    """The chosen metrics, with their models loaded. Every rank must call each method."""

    def __init__(self, runtime: Runtime, method: Method, metrics: ChosenMetrics) -> None:
        self._runtime, self._metrics, self._video = runtime, metrics, video_among(method.fields)
        self._references: dict[str, list[Crop]] = {}
        self._measured: dict[str, list[Any]] = {}
        metrics.load(runtime.world)

    def compare_with(self, training: Mixture, held_out: list[Visit]) -> None:
        """Choose the pictures of the data that each metric needs. They are measured once, at their first use."""
        for name, metric in self._metrics.by_name.items():
            if isinstance(metric, Metric) and metric.compares_with:
                visits = held_out if metric.compares_with == "held_out" else self._some_of(training, name)
                self._references[name] = [visit.values[IMAGE] for visit in visits]

    def __call__(self, by_case: list[list[Request]]) -> Scored:
        """Score the samples that these requests have written."""
        measurers, scored = self._metrics.measurers, Scored({}, {})
        measures: dict[object, list[Any]] = {}
        for name, metric in self._metrics.by_name.items():
            if (measurer := measurers[name]) not in measures:
                # A reward may compare a prompt's samples with each other.
                jobs = by_case if isinstance(measurer, Reward) else [[each] for case in by_case for each in case]
                results = self._shared_out(name, partial(self._measure, measurer), jobs)
                measures[measurer] = [measure for result in results for measure in result]
            if isinstance(metric, Reward):
                scored.scores[name] = _score(name, partial(mean_with_error, measures[measurer]), higher_is_better=True)
            else:
                self._summarize(metric, measures[measurer], scored)
        return scored

    def thumbnail(self, crop: Crop) -> Image.Image:
        picture = each_of(self._of_data(crop))[0]
        picture.thumbnail(_MATCH_SIZE)
        return picture

    def _summarize(self, metric: Metric, measures: list[Any], scored: Scored) -> None:
        name, crops = metric.name, self._references.get(metric.name, [])
        if name not in self._measured:
            self._measured[name] = self._shared_out(name, partial(self._measure_data, name), crops)

        def summarize() -> tuple[Score, list[tuple[int, float]]]:
            estimate = partial(metric.summarize, measures, self._measured[name])
            return _score(name, estimate, metric.higher_is_better), metric.closest(measures, self._measured[name])

        # On one rank, so that all agree to the bit on whether this is the best.
        scored.scores[name], closest = self._runtime.world.channel.on_main(summarize)
        if closest:
            scored.scores[f"{name}_closest"] = Score(*mean_with_error([closeness for _, closeness in closest]))
            scored.closest[name] = [crops[place] for place, _ in closest]

    def _measure(self, measurer: Metric | Reward, requests: list[Request]) -> list[Any]:
        case, samples = requests[0].case, [self._read(request.path) for request in requests]
        if isinstance(measurer, Metric):
            return [measurer.measure(sample, case) for sample in samples]
        if len(scores := [*map(float, measurer.score(samples, case.prompt))]) != len(samples):
            raise ValueError(f"{len(scores)} numbers for {len(samples)} samples")
        return scores

    def _measure_data(self, name: str, crop: Crop) -> Any:
        measurer = cast(Metric, self._metrics.measurers[name])
        return measurer.measure(self._of_data(crop), Case("", {}, crop.frame.size))

    def _shared_out(self, name: str, work: Callable[[T], Any], jobs: Sequence[T]) -> list[Any]:
        """Return the result of each job, in order."""
        world, stop, results = self._runtime.world, self._runtime.stop, []
        mine = jobs[world.rank :: world.size]
        bar = progress_bar(f"measuring {name}", len(mine), "sample", delay=PATIENCE_SECONDS)
        with world.channel.sharing_failure(), _naming(name), torch.no_grad(), bar:
            for job in mine:
                if stop.noticed():
                    break
                results.append(work(job))
                bar.update()
        stop.raise_if_agreed()
        every = world.channel.gather(results)
        return [every[place % world.size][place // world.size] for place in range(len(jobs))]

    def _read(self, path: Path) -> Media:
        if video := self._video:
            return list(read_frames(path.read_bytes(), 0, max(video.lengths), video.fps))
        return Image.open(path).convert("RGB")

    def _of_data(self, crop: Crop) -> Media:
        pixels = load_value(crop, self._runtime.config.image_interpolation_mode)
        return [to_image(frame.numpy()) for frame in pixels.unbind(1)] if crop.window else to_image(pixels.numpy())

    def _some_of(self, training: Mixture, name: str) -> list[Visit]:
        with self._runtime.pool.together():
            visits, _ = draw_visits(training, _MOST_TRAINING_PICTURES, seed=0)
        if len(visits) == _MOST_TRAINING_PICTURES:
            log.info(f"{name} compares with {len(visits):,} of the training pictures.")
        return visits


def _score(name: str, estimate: Callable[[], Estimate], higher_is_better: bool) -> Score:
    with _naming(name):
        value, error = estimate()
        if not (math.isfinite(value) and math.isfinite(error or 0)):
            raise ValueError(f"the score {value} is not finite")
        return Score(float(value), None if error is None else float(error), higher_is_better)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ShardtrainError:
        raise
    except Exception as error:
        raise ShardtrainError(f"--validation_metrics {name} failed with {type(error).__name__}: {error}") from error
