"""The stage that gives each source of the data its own settings, and loads them all into one mixture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from shardtrain.config.idle import idle_notes, idle_settings
from shardtrain.config.options import OPTIONS
from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import load_dataset
from shardtrain.data.fields import Fields, picture_fields
from shardtrain.data.sampling.mixture import Mixture, Source
from shardtrain.data.sources import source_name
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.families.base.family import Family
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.methods.method import Method
from shardtrain.training.setup.settings import check_sizes, resolve_config
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log

FieldsOf = Callable[[TrainConfig], Fields]


def source_configs(
    config: TrainConfig, family: type[Family] | None, base: BaseModel | None = None
) -> list[tuple[int, TrainConfig]]:
    """Return each entry's number and settings, once for each of its resolutions. The run's own are the defaults."""
    source_name(config)
    weighed = ["weight" in entry for entry in config.datasets]
    if any(weighed) and not (all(weighed) and not any("repeats" in entry for entry in config.datasets)):
        raise ShardtrainError("in `datasets`, give every source a `weight` and none `repeats`, or give none a `weight`")
    configs = []
    for number, entry in enumerate(config.datasets):
        own = {name: value for name, value in entry.items() if name not in ("weight", "repeats")}
        own = {name: tuple(value) if isinstance(value, list) else value for name, value in own.items()}
        with _naming_source(number):
            for resolution in dict.fromkeys(entry.get("resolution") or [config.resolution]):
                settings = {**config.given, **own, "resolution": resolution, "datasets": ()}
                resolved = resolve_config(settings, family, base)
                configs.append((number, replace(resolved, reading_version=config.reading_version)))
                source_name(configs[-1][1])
    return configs or [(0, config)]


def checked_sources(config: TrainConfig, method: Method | None) -> list[tuple[int, TrainConfig]]:
    """Return what `source_configs` does, unless a source's sizes or conditions do not suit the model."""
    configs = (
        source_configs(config, type(method.family), method.family.base) if method else source_configs(config, None)
    )
    for number, own in configs:
        if method and config.datasets:
            with _naming_source(number):
                check_sizes(own, method.family)
                method.fields_for(own)
    return configs


@contextmanager
def _naming_source(number: int) -> Iterator[None]:
    try:
        yield
    except ShardtrainError as error:
        raise ShardtrainError(f"source {number + 1} of `datasets`: {error}") from error


def load_mixture(
    config: TrainConfig, method: Method | None, fields_of: FieldsOf, seed: int, pool: RankPool, skip_bad: bool = False
) -> Mixture:
    """Load every source. Every rank must call this. With `skip_bad`, no source's bad samples are an error."""
    configs = [(number, own, fields_of(own)) for number, own in checked_sources(config, method)]
    _warn_of_idle_settings(config, [(number, own) for number, own, _ in configs] if config.datasets else [])
    needed = [field.label for field in fields_of(config)]
    for number, _, fields in configs:
        if extra := [field.label for field in fields if field.label not in needed]:
            raise ShardtrainError(
                f"source {number + 1} of `datasets` has {extra[0]}s, so all must: pass the flag for the whole run too"
            )
    sources = []
    for number, own, fields in configs:
        entry = config.datasets[number] if config.datasets else {}
        dataset = load_dataset(own, fields, seed, pool, skip_bad=skip_bad or own.skip_bad_samples)
        sources.append(Source(dataset, fields, own, number, entry.get("repeats", 1), entry.get("weight")))
    if any(_has_unnamed_control(source) for source in sources):
        log.warning(
            "the control videos are used where a sample has one. Name them with --conditioning_image_column or "
            "--conditioning_data_dir, so that a missing one is reported and --validation_image counts as one."
        )
    if config.masked_loss and not any(source.dataset.masked for source in sources):
        raise ShardtrainError(
            "--masked_loss: no image has a mask or an alpha channel. See --mask_column and --mask_data_dir."
        )
    return Mixture(sources)


def _has_unnamed_control(source: Source) -> bool:
    optional = [field.name for field in picture_fields(source.fields) if field.erases and field.is_optional]
    return any(items[0].get(name) for items in source.dataset.buckets.values() for name in optional)


def _warn_of_idle_settings(config: TrainConfig, sources: list[tuple[int, TrainConfig]]) -> None:
    """Warn of what a source sets in vain, and of what the run sets that no source has a use for."""
    notes = [
        f"source {number + 1} of `datasets`: {note}"
        for number, own in sources
        for note in idle_notes(own, config.datasets[number])
    ]
    if sources:
        unused = set.intersection(*(set(idle_settings(own)) for _, own in sources))
        inherited = [name for name in unused if name in config.given and OPTIONS[name].facts.per_source]
        notes += idle_notes(sources[0][1], inherited)
    for note in dict.fromkeys(notes):
        log.warning(note)
