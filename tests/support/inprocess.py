"""A run's models in the test's own process, unsharded, for looking inside one forward pass."""

import torch

from shardtrain.data.batches import Batch
from shardtrain.methods.recipe import complete_config, family_of, find_base_model, make_blueprints, make_method
from shardtrain.planning.applying import trains
from shardtrain.sharding.loading import materialize, set_storage_dtypes

CPU = torch.device("cpu")


def method_for(settings):
    settings = {name: str(value) if hasattr(value, "parts") else value for name, value in settings.items()}
    settings = {"seed": 0, "resolution": 16, **settings}
    base = find_base_model(settings)
    return make_method(complete_config(settings, family_of(base, settings.get("method", "controlnet"))), base)


def whole_models(method):
    models = {}
    for name, blueprint in make_blueprints(method).items():
        set_storage_dtypes(blueprint.model, frozen=method.family.storage_dtype(name))
        materialize(blueprint, CPU)
        models[name] = blueprint.model.train(trains(blueprint.model))
    return models


def random_batch(captions=("a cat", "a dog"), *, conditioning=False, size=(16, 16)):
    generator, count = torch.Generator().manual_seed(0), len(captions)

    def pixels():
        return {"pixels": torch.randint(256, (count, 3, *size), generator=generator) / 255}

    geometry = torch.tensor([[*size, 0, 0, *size]] * count, dtype=torch.float32)
    weights = torch.full((count,), 1 / count)
    return Batch(
        pixels(), pixels() if conditioning else None, list(captions), None, geometry, list(range(count)), weights
    )
