"""The run's models on this rank: loading them, and letting frozen encoders come and go."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardtrain.families.family import Family
from shardtrain.methods.method import Blueprints
from shardtrain.planning.applying import lay_out, trains, uses_fsdp
from shardtrain.planning.layout import Layout
from shardtrain.runtime.device import release_cached_memory
from shardtrain.runtime.log import log
from shardtrain.runtime.stop import StopRequest
from shardtrain.runtime.world import World
from shardtrain.sharding.data_parallel import DataParallel, Sharded
from shardtrain.sharding.loading import materialize
from shardtrain.sharding.replicated import Replicated
from shardtrain.sharding.wrap import describe


class ModelSet:
    def __init__(self, family: Family, blueprints: Blueprints, layout: Layout, world: World, stop: StopRequest) -> None:
        self.family = family
        self.layout = layout
        self.names = list(blueprints)
        self.trained = [name for name, blueprint in blueprints.items() if trains(blueprint.model)]
        self.loaded: dict[str, Any] = {}
        self.is_sampling = False
        # Taken over, so that each one's mapped files are closed as soon as it is loaded.
        self._blueprints = blueprints
        self._world = world
        self._stop = stop

    def load(self, names: Iterable[str]) -> None:
        """A collective."""
        for name in names:
            if name in self.loaded:
                continue
            self._stop.raise_if_agreed()
            first_time = name in self._blueprints
            blueprint = self._blueprints.pop(name) if first_time else self.family.blueprint(name)
            lay_out(name, blueprint.model, self.family, self.layout)
            with self._world.channel.together():
                materialize(blueprint, self._world.device, cpu_offload=self.family.config.cpu_offload)
            self.loaded[name] = blueprint.model
            if first_time:
                log.info(f"  {name} ({'trained' if name in self.trained else 'frozen'}): {describe(blueprint.model)}")

    def unload(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.loaded.pop(name, None)
        gc.collect()  # FSDP's state refers back to its modules.
        release_cached_memory(self._world.device)

    @contextmanager
    def borrowing(self, names: Iterable[str]) -> Iterator[None]:
        """Have these loaded for a block. Frozen encoders that were not there before leave afterwards."""
        absent = [name for name in names if name not in self.loaded]
        self.load(absent)
        try:
            yield
        finally:
            if leaving := [name for name in absent if name in self.family.encoders and name not in self.trained]:
                self.unload(leaving)

    def data_parallel(self) -> DataParallel:
        """Call this once, after the models that train are loaded."""
        if uses_fsdp(self.family.config, self.layout):
            return Sharded(dict(self.loaded), defer_sync=self.layout.defer_gradient_sync)
        return Replicated(self.loaded, self.family.dtype, self._world)


def state_of(models: dict[str, Any], names: set[str]) -> dict[str, torch.Tensor]:
    """The parameters and buffers of the given names, each "<component>.<name>"."""
    return {
        f"{component}.{name}": tensor
        for component, model in models.items()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if f"{component}.{name}" in names
    }
