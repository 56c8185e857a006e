"""The sizes of the FSDP units of a run's models."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Family
from shardtrain.planning.footprint import shard_shape, value_bytes
from shardtrain.planning.layout import Layout
from shardtrain.planning.placement import placement_of, wrap_policy
from shardtrain.sharding.fsdp.policies import own_parameters, select_units
from shardtrain.sharding.shards import trains


class UnitName(NamedTuple):
    component: str
    # The module's name in the model, which is empty for the model itself.
    path: str

    def encloses(self, other: "UnitName") -> bool:
        """Say whether the other unit is this one, or inside it."""
        return self.component == other.component and (not self.path or f"{other.path}.".startswith(f"{self.path}."))


@dataclass(frozen=True)
class UnitSize:
    # What an all-gather of the unit's own weights yields, and the trained values among them, with FSDP's padding.
    gathered_bytes: int
    trained_values: int
    in_trained_model: bool


class Units:
    def __init__(self, family: Family, models: Models, config: TrainConfig) -> None:
        self._family, self._models, self._config = family, models, config
        self._parameters: dict[UnitName, list[nn.Parameter]] = {}
        for component, model in models.items():
            named = select_units(model, wrap_policy(config))
            for (path, _), (_, own) in zip(named, own_parameters(unit for _, unit in named), strict=True):
                self._parameters[UnitName(component, path)] = own
        self._sizes: dict[object, dict[UnitName, UnitSize]] = {}
        self.names = list(self._parameters)
        # For each unit, those that are gathered while it computes: itself, and the ones around it.
        self.enclosing = {name: [other for other in self.names if other.encloses(name)] for name in self.names}

    def sizes(self, layout: Layout, shards: int, trained: Iterable[nn.Parameter] = ()) -> dict[UnitName, UnitSize]:
        """Size the units in a phase that trains these parameters. One that the layout leaves whole has no size."""
        family, config = self._family, self._config
        wrapped = {
            name: placement_of(name, model, family, config, layout).shard_options
            for name, model in self._models.items()
        }
        in_phase = frozenset(trained)
        key = (tuple(map(bool, wrapped.values())), layout.shard_frozen, shards, frozenset(map(id, in_phase)))
        if key in self._sizes:
            return self._sizes[key]
        trained_models = {name for name, model in self._models.items() if trains(model)}
        sizes = self._sizes[key] = {}
        for name, own in self._parameters.items():
            held = [p for p in own if wrapped[name.component] and (p.requires_grad or layout.shard_frozen)]
            gathered = shards * sum(shard_shape(p, shards).numel() * value_bytes(p, family.dtype) for p in held)
            values = shards * sum(shard_shape(p, shards).numel() for p in held if p in in_phase)
            sizes[name] = UnitSize(gathered, values, name.component in trained_models)
        return sizes
