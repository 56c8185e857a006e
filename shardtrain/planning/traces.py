"""A job's traces. Each takes seconds, so it is made once, and the ranks of a run make several at a time."""

import traceback
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Field
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.planning.job import Job
from shardtrain.planning.layout import Layout
from shardtrain.planning.stretches import Trace
from shardtrain.planning.tracing import Tracer
from shardtrain.planning.units import Units
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.torch_internals import UNTRACEABLE

# The name of a method of `Tracer`, and its arguments.
Request = tuple[Any, ...]


def training_request(layout: Layout, size: int, phase: int | None = 0) -> Request:
    """Ask for a pass of one of the algorithm's distinct phases, or with None for a step of its sampling."""
    if phase is None:
        return ("rollout_step", size, layout.context)
    return ("training_pass", phase, layout.recompute, layout.recompute_blocks, size, layout.context)


def sampling_request(bucket: Bucket) -> Request:
    return ("sampling", bucket)


def forward_request(bucket: Bucket) -> Request:
    return ("forward_pass", bucket)


class Failure(NamedTuple):
    """Why a trace could not be made. It is an error only once the trace is needed."""

    message: str
    # Whether the model merely needs real values, which is no fault of its own.
    needs_values: bool


class Untraceable(ShardtrainError):
    pass


class Traces:
    """A cache of traces. With a `pool`, all ranks must ask for the same ones in the same order.

    `abridged` ones leave out those of a transformer's blocks that are like their neighbours.
    """

    def __init__(self, job: Job, config: TrainConfig, pool: RankPool | None = None, *, abridged: bool = False) -> None:
        self._job, self._config, self._pool, self._abridged = job, config, pool, abridged
        self._results: dict[Request, Any] = {}
        self._shared: dict[Any, Any] = {}

    def of_variant(self, job: Job, config: TrainConfig) -> "Traces":
        """Return those of this job at another size or precision, which reuse what does not depend on that."""
        other = Traces(job, config, self._pool, abridged=self._abridged)
        other._shared = self._shared
        return other

    @cached_property
    def units(self) -> Units:
        return Units(self._job.method.family, self._job.models, self._config)

    def fetch(self, needed: Iterable[Request], likely: Iterable[Request] = ()) -> None:
        """Make the `needed` traces that are missing. Ranks that would only wait for them make `likely` ones."""
        missing = [request for request in dict.fromkeys(needed) if request not in self._results]
        if self._pool and missing:
            others = (each for each in dict.fromkeys(likely) if each not in self._results and each not in missing)
            missing += islice(others, -len(missing) % self._pool.size)
            made = self._pool.map(self._make, missing, "tracing the models", threaded=False, unit="pass")
        else:
            made = list(map(self._make, missing))
        self._results.update(zip(missing, made, strict=True))

    def get(self, request: Request, likely: Iterable[Request] = ()) -> Any:
        if failure := self.failure(request, likely):
            raise self.error(failure, self._job.bucket)
        return self._results[request]

    def failure(self, request: Request, likely: Iterable[Request] = ()) -> Failure | None:
        self.fetch([request], likely)
        return result if isinstance(result := self._results[request], Failure) else None

    def error(self, failure: Failure, bucket: Bucket) -> ShardtrainError:
        model = self._job.method.family.base.root or self._config.model_config_name_or_path
        if failure.needs_values:
            return Untraceable(f"{model} cannot be traced, so give the layout's flags yourself. {failure.message}")
        return Untraceable(f"{model} cannot train at {bucket} with these settings. {failure.message}")

    def encoding_bytes(self, field: Field, frames: int) -> int:
        """Return what the field's encoder makes of one sample. Any pass at that size has measured it on its way."""
        bucket = self._job.bucket._replace(frames=frames)
        for request, result in self._results.items():
            if isinstance(result, Trace) and bucket == self._job.bucket:
                if field.name in result.encoding_bytes:
                    return result.encoding_bytes[field.name]
            elif request == forward_request(bucket) and not isinstance(result, Failure):
                return result[field.name]
        return self.get(("encoding_bytes", field.name, bucket))

    def _make(self, request: Request) -> Any:
        # A plug-in may need a model or a block that was left out, and a real fault must name its own layer.
        if self._abridged and not isinstance(result := self._trace(request, abridged=True), Failure):
            return result
        return self._trace(request, abridged=False)

    def _trace(self, request: Request, *, abridged: bool) -> Any:
        name, *arguments = request
        tracer = Tracer(self._job, self._config, self.units.names, self._shared, abridged=abridged)
        try:
            return getattr(tracer, name)(*arguments)
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
            cause = " ".join(str(error).split())[:400]
            message = f"{_place(error, self._job.models)}: {cause}"
            if line := _line_of_plugin(error, self._job.algorithm):
                message = f"The plug-in fails at {line}, with {type(error).__name__}: {cause}"
            return Failure(message, isinstance(error, UNTRACEABLE))


def _place(error: Exception, models: Mapping[str, Any]) -> str:
    """Name the model, and the layer in it, that the error came from."""
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [caller for caller in callers if isinstance(caller, torch.nn.Module)]
    if not modules:
        return "Its parts do not fit together"
    component = next((name for name, model in models.items() if type(model) is type(modules[0])), "model")
    layer = next((name for name, module in modules[0].named_modules() if module is modules[-1]), "")
    return f"Its {component} fails{f' in {layer}' if layer else ''}"


def _line_of_plugin(error: Exception, algorithm: Algorithm) -> str | None:
    """Return the last line of a plug-in's that the error came through."""
    parts = algorithm, algorithm.method, algorithm.family, algorithm.method.support
    classes = [each for part in parts for each in type(part).__mro__]
    modules = {each.__module__ for each in classes if not each.__module__.startswith("shardtrain.")}
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in modules
    ]
    return f"{frames[-1][0].f_code.co_filename}, line {frames[-1][1]}" if frames else None
