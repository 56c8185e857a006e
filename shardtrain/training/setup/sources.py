"""This stage gives each source of the data its own settings, and loads them all into one mixture."""

from collections.abc import Callable
from dataclasses import replace

from shardtrain.config.parsing import Settings
from shardtrain.config.schema import SOURCE_SETTINGS, TrainConfig
from shardtrain.data.dataset import load_dataset
from shardtrain.data.fields import Fields
from shardtrain.data.sampling.mixture import Mixture, Source
from shardtrain.data.sources import source_name
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.methods.method import Method
from shardtrain.training.setup.settings import check_sizes, resolve_config
from shardtrain.utils.errors import ShardtrainError

FieldsOf = Callable[[TrainConfig], Fields]


def source_configs(config: TrainConfig, given: Settings, method: Method | None) -> list[tuple[int, TrainConfig]]:
    """Return each entry's number and settings, once for each of its resolutions. The run's own are the defaults."""
    source_name(config)
    weighed = ["weight" in entry for entry in config.datasets]
    if any(weighed) and not (all(weighed) and not any("repeats" in entry for entry in config.datasets)):
        raise ShardtrainError("in `datasets`, give every source a `weight` and none `repeats`, or give none a `weight`")
    configs = []
    for number, entry in enumerate(config.datasets):
        own = {name: value for name, value in entry.items() if name in SOURCE_SETTINGS and name != "repeats"}
        own = {name: tuple(value) if isinstance(value, list) else value for name, value in own.items()}
        try:
            for resolution in dict.fromkeys(entry.get("resolution") or [config.resolution]):
                settings = given | own | {"resolution": resolution, "datasets": ()}
                resolved = resolve_config(settings, type(method.family) if method else None)
                configs.append((number, replace(resolved, reading_version=config.reading_version)))
                source_name(configs[-1][1])
                if method:
                    check_sizes(configs[-1][1], method.family)
        except ShardtrainError as error:
            raise ShardtrainError(f"source {number + 1} of `datasets`: {error}") from error
    return configs or [(0, config)]


def load_mixture(
    config: TrainConfig,
    given: Settings,
    method: Method | None,
    fields_of: FieldsOf,
    seed: int,
    pool: RankPool,
    *,
    skip_bad: bool = False,
) -> Mixture:
    """Every rank must call this. With `skip_bad`, no source's bad samples are an error."""
    configs = [(number, own, fields_of(own)) for number, own in source_configs(config, given, method)]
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
    if config.masked_loss and not any(source.dataset.masked for source in sources):
        raise ShardtrainError(
            "--masked_loss: no image has a mask or an alpha channel. See --mask_column and --mask_data_dir."
        )
    return Mixture(sources)
