"""A run's models in the test's own process, unsharded, for looking inside one forward pass."""

import torch

from shardtrain.config.groups.model import ModelSource
from shardtrain.config.schema import group_from
from shardtrain.data.batches import Batch
from shardtrain.families.loading.base_model import find_base_model
from shardtrain.sharding.shards import trains
from shardtrain.sharding.transforms import Placement, apply_transforms
from shardtrain.sharding.weights.loading import materialize
from shardtrain.training.setup.settings import family_of, make_algorithm, resolve_config

CPU = torch.device("cpu")


def algorithm_for(settings):
    settings = {name: str(value) if hasattr(value, "parts") else value for name, value in settings.items()}
    base = find_base_model(group_from(ModelSource, settings))
    config = resolve_config({"resolution": 16, **settings}, family_of(base), base)
    return make_algorithm(config, base, config.seed or 0)


def config_and_method(settings):
    algorithm = algorithm_for(settings)
    return algorithm._config, algorithm.method


def method_for(settings):
    return config_and_method(settings)[1]


def whole_models(method, recompute="off"):
    """The models of a method, or of an algorithm with all of its roles."""
    models = {}
    for name, blueprint in method.make_blueprints().items():
        mode = recompute if trains(blueprint.model) or name == method.family.denoiser else "off"
        apply_transforms(blueprint.model, Placement(method.family.storage_dtype(name), mode))
        materialize(blueprint, CPU)
        models[name] = blueprint.model
    return models


def random_batch(captions=("a cat", "a dog"), *, size=(16, 16)):
    """It has every field that a built-in method reads."""
    generator, count = torch.Generator().manual_seed(0), len(captions)
    raw = {name: torch.randint(256, (count, 3, *size), generator=generator) / 255 for name in ("image", "conditioning")}
    geometry = torch.tensor([[*size, 0, 0, *size]] * count, dtype=torch.float32)
    return Batch({**raw, "caption": list(captions)}, {}, geometry, list(range(count)), torch.full((count,), 1 / count))
