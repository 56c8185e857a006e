"""The stages of `shardtrain sample`. It takes no lock, and writes nothing in a run's checkpoints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.checkpoint.folder import locate
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import is_out_of_memory
from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.distributed.launch.shared_folders import ranks_not_sharing
from shardtrain.distributed.world import World, join
from shardtrain.metrics.chosen import ChosenMetrics
from shardtrain.training.comparison.models import SampledModels
from shardtrain.training.comparison.report import Column, write_report
from shardtrain.training.comparison.settings import SHARED, inherited_settings, sampling_config
from shardtrain.training.evaluation.cases import validation_cases
from shardtrain.training.evaluation.held_out import hold_out
from shardtrain.training.evaluation.record import Record
from shardtrain.training.evaluation.samples import requests_by_case, write_companions
from shardtrain.training.evaluation.sampling import Sampler
from shardtrain.training.evaluation.scores import Scorer
from shardtrain.training.models import ModelSet
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.preflight import check_same_job
from shardtrain.training.setup.settings import make_algorithm
from shardtrain.training.setup.sources import load_mixture
from shardtrain.training.setup.startup import checked_metrics, configure_device
from shardtrain.utils.errors import ShardtrainError, explain_os_errors, first_few
from shardtrain.utils.log import log, show_messages

BASE = "base"


@dataclass(frozen=True)
class _Series:
    """Checkpoints that were trained with the same settings, and so share their frozen models."""

    runtime: Runtime
    algorithm: Algorithm
    metrics: ChosenMetrics
    models: SampledModels
    checkpoints: list[Checkpoint]


def sample(paths: list[Path], flags: Settings, output_dir: Path, *, with_base: bool) -> list[str]:
    """Sample each checkpoint into a new folder of `output_dir`, and return what to print. Every rank must call this."""
    world = join(flags.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    check_same_job(flags, world)
    located = world.channel.on_main(lambda: _located(paths))
    with world.channel.together():
        checkpoints = list(map(Checkpoint, located))
    flags, seed = dict(flags), flags.get("seed", checkpoints[0].manifest.run_config["seed"])
    flags.pop("seed", None)  # The run's own still decides how it began, and what it held out.
    waiting = _checked_series(checkpoints, flags, world)
    labels = _labels(located)
    folder, columns = _new_folder(output_dir, world), list[Column]()
    while waiting:
        series = waiting.pop(0)
        wanted: dict[str, Checkpoint | None] = {BASE: None} if with_base and not columns else {}
        with _memory_advice(world):
            columns += _sample(series, wanted | {labels[each.path]: each for each in series.checkpoints}, folder, seed)
    if not columns:
        raise ShardtrainError("no checkpoint was left to sample")
    lines = world.channel.on_main(lambda: write_report(columns, folder, seed))
    return lines if world.is_main else []


def _located(paths: list[Path]) -> list[Path]:
    """Return each checkpoint once. Those of a run go by step, whatever order a shell has given them."""
    found = {(path := locate(given)).resolve(): path for given in paths}
    runs = [path.parent for path in found]
    return [found[p] for p in sorted(found, key=lambda p: (runs.index(p.parent), Checkpoint(p).manifest.step))]


def _labels(paths: list[Path]) -> dict[Path, str]:
    """Name each checkpoint by as little of its path as tells it from the others."""
    whole = [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    labels = ["-".join(path.relative_to(shared).parts) for path in whole]
    if len({BASE, *labels}) <= len(labels) or max(map(len, labels)) > 100:
        labels = [f"{number}-{path.name}" for number, path in enumerate(whole, start=1)]
    return dict(zip(paths, labels, strict=True))


def _checked_series(checkpoints: list[Checkpoint], flags: Settings, world: World) -> list[_Series]:
    """Check all of the checkpoints, on skeletons, before the first is sampled."""
    found, shared = [], None
    for _, alike in groupby(checkpoints, lambda checkpoint: checkpoint.manifest.run_config):
        members = list(alike)
        with _naming(members[0], flags):
            inherited = inherited_settings(members[0])
            shared = {name: inherited[name] for name in SHARED if inherited.get(name)} if shared is None else shared
            found.append(_series(members, inherited | shared, flags, world))
    if len({(tuple(c.prompt for c in s.models.cases), s.runtime.config.num_validation_images) for s in found}) > 1:
        raise ShardtrainError(
            "these checkpoints would make different samples: pass --validation_prompt and --num_validation_images"
        )
    return found


def _series(checkpoints: list[Checkpoint], inherited: Settings, flags: Settings, world: World) -> _Series:
    config, base = sampling_config(inherited, flags, checkpoints[0], world)
    # Never entered, and with a file that cannot exist: there is nothing to save, and a live run's STOP is its own.
    runtime = Runtime(config, world, StopRequest(world.channel, Path(os.devnull, "STOP")))
    algorithm = world.node_by_node(lambda: make_algorithm(config, base, config.seed or 0))
    with world.channel.together():
        if not (cases := validation_cases(config, algorithm.method.fields)):
            raise ShardtrainError("there is nothing to sample: pass --validation_prompt or --prompt_file")
        algorithm.family.check_sampling(config.validation_inference_steps)
    metrics = checked_metrics(config, algorithm, cases, world)
    models = SampledModels(runtime, algorithm, cases)
    for checkpoint in checkpoints:
        models.check(checkpoint)
        if flags.get("use_ema") and checkpoint.manifest.ema is None:
            raise ShardtrainError(f"--use_ema: {checkpoint.path} has no EMA, since it was trained without one")
    return _Series(runtime, algorithm, metrics, models, checkpoints)


def _new_folder(output_dir: Path, world: World) -> Path:
    """Make the next numbered folder. Of two commands that start together, only one can make each."""

    def make() -> Path:
        with explain_os_errors(f"--output_dir {output_dir}"):
            numbers = [int(path.name) for path in output_dir.iterdir() if path.name.isdecimal()]
            for number in count(max(numbers, default=0) + 1):
                with suppress(FileExistsError):
                    (folder := output_dir / f"{number:03d}").mkdir()
                    break
            return folder

    if hosts := ranks_not_sharing(output_dir, world.channel):
        raise ShardtrainError(f"--output_dir {output_dir} is not the same folder for rank 0 and for {first_few(hosts)}")
    return world.channel.on_main(make)


def _sample(series: _Series, wanted: dict[str, Checkpoint | None], folder: Path, seed: int) -> Iterator[Column]:
    runtime, method = series.runtime, series.algorithm.method
    configure_device(runtime.config, runtime.world)
    scorer, sampler = _scorer(series), Sampler(runtime, method)
    models = series.models.load(beside=series.metrics.memory_bytes())

    def column(label: str, checkpoint: Checkpoint | None) -> Column:
        by_case = requests_by_case(
            series.models.cases, runtime.config, seed, folder / label, method.family.sample_suffix
        )
        requests = [request for requests in by_case for request in requests]
        log.info(f"Making {len(requests):,} sample{'s' * (len(requests) > 1)} with {label}.")
        sampler.from_models(models, requests)
        scored, step = scorer(by_case), checkpoint.manifest.step if checkpoint else 0
        runtime.world.channel.on_main(
            lambda: Record(step, scored.scores, {}, write_companions(by_case, scored, scorer)).write(folder / label)
        )
        return Column(label, checkpoint.path if checkpoint else None, method.family, by_case, scored.scores)

    for label, checkpoint in wanted.items():
        if checkpoint is None or _has_read(series, checkpoint, models):
            yield column(label, checkpoint)
    models.unload(models.names)


def _has_read(series: _Series, checkpoint: Checkpoint, models: ModelSet) -> bool:
    try:
        series.models.read(checkpoint, models)
    except (ShardtrainError, OSError):
        if series.runtime.world.channel.on_main(checkpoint.path.exists):
            raise
        log.warning(f"{checkpoint.path} has gone, as a live run's rotation may make it, and is left out")
        return False
    return True


def _scorer(series: _Series) -> Scorer:
    """Load the metrics, and read the training data if any compares with it."""
    runtime, method, manifest = series.runtime, series.algorithm.method, series.checkpoints[0].manifest
    config, scorer = runtime.config, Scorer(runtime, method, series.metrics)
    if series.metrics.needs_data:
        seed, version = config.seed or 0, manifest.progress.get("order_version", 1)
        mixture = load_mixture(config, method, method.fields_for, seed, runtime.pool)
        with runtime.pool.together():
            training, held_out = hold_out(mixture, config.validation_samples, seed, version)
        if runtime.pool.on_main(lambda: training.fingerprint(version)) != manifest.progress["data_fingerprint"]:
            log.warning("the data is not as in training, so pictures that count as held out may have been trained on")
        scorer.compare_with(training, held_out)
    return scorer


@contextmanager
def _naming(checkpoint: Checkpoint, flags: Settings) -> Iterator[None]:
    try:
        yield
    except ShardtrainError as error:
        plugins = () if "plugin" in flags else checkpoint.manifest.run_config.get("plugin", ())
        advice = f"\n  It was trained with --plugin {' '.join(plugins)}, which you may have to name again." * bool(
            plugins
        )
        raise type(error)(f"{checkpoint.path}: {error}{advice}") from error


@contextmanager
def _memory_advice(world: World) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ShardtrainError(
            f"rank {world.rank} ran out of memory. Try a device that no run is using, --validation_mode sharded on "
            "several, --cpu_offload, or a smaller --validation_size."
        ) from error
