"""The run's models on this rank, among which frozen encoders come and go."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from shardtrain.distributed.device import is_host, release_cached_memory, require_float8
from shardtrain.distributed.host import tune_allocator
from shardtrain.families.base.family import Family
from shardtrain.methods.low_precision import describe_precision, frozen_blueprint
from shardtrain.methods.method import Blueprints
from shardtrain.methods.roles import by_role
from shardtrain.planning.layout import Layout
from shardtrain.planning.placement import placement_of, uses_fsdp
from shardtrain.sharding.attention_kernels import CheckedKernel
from shardtrain.sharding.data_parallel import DataParallel, Sharded, trained_parameters
from shardtrain.sharding.fsdp.wrap import describe
from shardtrain.sharding.quantization.float8 import cast_frozen_weights
from shardtrain.sharding.replicas.replicated import Replicated
from shardtrain.sharding.shards import trains
from shardtrain.sharding.transforms import apply_transforms
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.sharding.weights.loading import materialize
from shardtrain.training.runtime import Runtime
from shardtrain.utils.log import PATIENCE_SECONDS, log, progress_bar


class ModelSet:
    def __init__(
        self, runtime: Runtime, family: Family, blueprints: Blueprints, layout: Layout, *, varying_shapes: bool = False
    ) -> None:
        config, world = runtime.config, runtime.world
        self._family, self._config, self.layout = family, config, layout
        # Whether samples are made with the sharded models, by all ranks at once.
        self.samples_in_lockstep = layout.validation_mode == "sharded"
        self.names = list(blueprints)
        self.trained = [name for name, blueprint in blueprints.items() if trains(blueprint.model)]
        self.loaded: dict[str, Any] = {}
        self.is_sampling = False
        # Each is taken out as it is loaded, so that nothing else keeps the model or its mapped files alive.
        self._blueprints = blueprints
        self._world = world
        self._stop = runtime.stop
        self._context = world.context_group(layout.context) if layout.context > 1 else None
        is_checked = config.attention_backend in ("flash3", "cudnn") and not is_host(world.device)
        self._kernel = CheckedKernel(config.attention_backend) if is_checked else None
        self._varying_shapes = varying_shapes
        if config.fp8_training:
            with world.channel.together():
                require_float8(world.device)
        if is_host(world.device):
            tune_allocator(frugal=layout.strategy != "none")

    def load(self, names: Iterable[str]) -> None:
        """Load the named models onto this rank's device. Every rank must call this."""
        for name in names:
            if name in self.loaded:
                continue
            self._stop.raise_if_agreed()
            first_time = name in self._blueprints
            with self._world.channel.together():
                blueprint = self._blueprints.pop(name, None) or frozen_blueprint(self._family, name, self._config)
            placement = placement_of(name, blueprint.model, self._family, self._config, self.layout, self._context)
            placement = replace(placement, attention_kernel=self._kernel, varying_shapes=self._varying_shapes)
            apply_transforms(blueprint.model, placement)
            with (
                self._world.channel.together(),
                progress_bar(f"loading {name}", len(blueprint.weights), "tensor", delay=PATIENCE_SECONDS) as bar,
            ):
                counted = {key: lazy.reporting_to(bar.update) for key, lazy in blueprint.weights.items()}
                materialize(
                    Blueprint(blueprint.model, counted), self._world.device, cpu_offload=self._config.cpu_offload
                )
            self.loaded[name] = blueprint.model
            if first_time:
                summary = describe(blueprint.model) + describe_precision(blueprint.model, self._config)
                log.info(f"  {name} ({'trained' if name in self.trained else 'frozen'}): {summary}")

    def unload(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.loaded.pop(name, None)
        gc.collect()  # FSDP's state refers back to its modules.
        release_cached_memory(self._world.device)

    @contextmanager
    def borrowing(self, names: Iterable[str]) -> Iterator[None]:
        """Have these loaded for a block. Encoders and sampling models that were not there before leave again."""
        borrowed = [name for name in names if name not in self.loaded]
        self.load(borrowed)
        try:
            yield
        finally:
            visitors = {*self._family.encoder_models, *self._family.sampling_models} - set(self.trained)
            if leaving := [name for name in borrowed if name in visitors]:
                self.unload(leaving)

    def settle_frozen_weights(self) -> None:
        """Do what need be done only once for weights that will not change again."""
        for model in self.loaded.values() if self.layout.keeps_float8 else ():
            cast_frozen_weights(model)

    def data_parallel(self) -> dict[str, DataParallel]:
        """Wrap the weights of each role that has its own. Call this once, after the models that train are loaded."""
        config, models, defer_sync = self._config, dict(self.loaded), self.layout.defer_gradient_sync
        offloaded = config.cpu_offload and not is_host(self._world.device)
        return {
            role: Sharded(models, parameters, defer_sync=defer_sync, offloaded=offloaded)
            if uses_fsdp(config, self.layout)
            else Replicated(models, self._family.dtype, self._world, parameters)
            for role, parameters in by_role(trained_parameters(models)).items()
        }
