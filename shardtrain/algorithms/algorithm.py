"""All that the rest of shardtrain knows of a way of learning. docs/plugins.md shows how to add one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch

from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Batch
from shardtrain.data.fields import IMAGE, Field, Fields, VideoField, picture_fields
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Family, Inputs
from shardtrain.methods.context import Context, DeviceBatch, Loss
from shardtrain.methods.method import Blueprints, Method
from shardtrain.methods.roles import MODEL, Role, TrainedRole
from shardtrain.utils.errors import ShardtrainError, did_you_mean
from shardtrain.utils.seeds import derive_seed


class Phase(NamedTuple):
    """One optimizer step of one role, over the update's whole batch. Phases of one name must compute alike."""

    name: str
    loss: Callable[[Context], Loss]
    role: str = MODEL


class Algorithm(Component, ABC):
    honours: ClassVar[tuple[str, ...]] = ("validation_samples", "masked_loss", "with_prior_preservation")
    # The kinds of method that it works with, each with the defaults that it changes for that one.
    methods: ClassVar[Mapping[type, Mapping[str, Any]]] = {Method: {}}
    # Whether it learns from the model's own samples, and so needs only the prompts and conditions of the data.
    generates: ClassVar[bool] = False
    # Whether its loss is the method's own, with whatever a plug-in's method adds to that.
    takes_method_loss: ClassVar[bool] = False
    # How many passes a phase makes for each micro-batch of the data.
    passes_per_batch = 1

    def __init__(self, method: Method, config: TrainConfig, seed: int) -> None:
        self.method, self.family, self._config, self._seed = method, method.family, config, seed
        if self.generates and self.family.sampling_models:
            raise self._error(f"it samples with the model that trains, and {self.family.base.root} has two experts")
        method.extend_fields(lambda fields, own: self.data_fields(fields, own, self.family))

    @classmethod
    def setting_names(cls) -> set[str]:
        names = super().setting_names()
        return names - {*Algorithm.honours} | {"prompt_file"} if cls.generates else names

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig, family: Family | None) -> Fields:
        """Add to the method's fields, or change them. `family` is None if data is checked without a model."""
        pictures = picture_fields(fields)
        if cls.generates and (control := next((field for field in pictures if field.follows_clip), None)):
            raise ShardtrainError(f"--algorithm {cls.name} cannot make its own clips from a {control.label}")
        # The image stays if a condition is made from it.
        is_generated = cls.generates and all(field.is_read for field in pictures)
        return tuple(_generated(field) if is_generated and field.name == IMAGE else field for field in fields)

    def draw(self, count: int, *names: str | int) -> int:
        """Return a number below `count` that depends on the seed and on `names` alone, and so is alike on all ranks."""
        return derive_seed(self._seed, self.name, *names) % count

    def roles(self) -> Sequence[Role]:
        """List the roles besides "model"."""
        return ()

    @abstractmethod
    def phases(self, update: int) -> Sequence[Phase]:
        """List the phases of an update, which counts from 0.

        Every update trains "model". The first trains every trained role, and is the one that the planner traces.
        """

    def make_blueprints(self) -> Blueprints:
        """Check the roles and the first update's phases, and build every model of the run on the meta device."""
        names, method = [MODEL, *(role.name for role in self.roles())], self.method
        for name in names:
            if names.count(name) > 1 or not re.fullmatch("[a-z][a-z0-9_]*", name):
                raise self._error(f'the role "{name}" needs a name of its own, of lower-case letters, digits and _')
        if idle := self._trained_roles() - {phase.role for phase in self.checked_phases(0)}:
            raise self._error(f'no phase of the first update trains the role "{min(idle)}"')
        if not self.takes_method_loss and (own := method.overridden("loss", "loss_terms")):
            raise self._error(f"it would pass over the `{own}` of --method {method.name}")
        return method.make_blueprints(self.roles())

    def checked_phases(self, update: int) -> Sequence[Phase]:
        phases, trained = self.phases(update), self._trained_roles()
        for phase in phases:
            if phase.role not in trained:
                raise self._error(f'the phase "{phase.name}" trains "{phase.role}", which is no TrainedRole of its own')
        if all(phase.role != MODEL for phase in phases):
            raise self._error(f'no phase of update {update} trains "{MODEL}"')
        return phases

    def distinct_phases(self) -> list[Phase]:
        """List the first update's phases, each once."""
        return list({phase.name: phase for phase in self.phases(0)}.values())

    def loss(self, phase: Phase, models: Models, batch: Batch, device: torch.device) -> Loss:
        """Compute a phase's loss on one batch, inside `method.acting_as(phase.role)`."""
        return self.device_loss(phase, models, self.method.to_device(models, batch, device), Draws(batch.seeds, device))

    def device_loss(self, phase: Phase, models: Models, batch: DeviceBatch, draws: Draws) -> Loss:
        """Compute the part of `loss` that is a function of tensors alone."""
        return phase.loss(self.context(phase.role, models, batch, draws))

    def context(self, trained: str | None, models: Models, batch: DeviceBatch, draws: Draws) -> Context:
        """Return a batch's context, in which at most one role has gradients."""
        method, known = self.method, [MODEL, *(role.name for role in self.roles())]

        def predict(role: str, inputs: Inputs, draws: Draws) -> torch.Tensor:
            if role not in known:
                raise self._error(f'it has no role "{role}"{did_you_mean(role, known)}')
            # Recomputation would run another role's blocks with the adapter of the one that trains.
            has_gradient = role == trained and torch.is_grad_enabled()
            with method.acting_as(role, models) as own, torch.set_grad_enabled(has_gradient):
                return method.predict(own, inputs, draws)

        return Context(self.family, batch, draws, predict)

    def _trained_roles(self) -> set[str]:
        return {MODEL, *(role.name for role in self.roles() if isinstance(role, TrainedRole))}

    def _error(self, problem: str) -> ShardtrainError:
        return ShardtrainError(f"--algorithm {self.name}: {problem}")


def _generated(image: Any) -> Field:
    """Keep of the image only its shape, and a first frame if the pipeline is given one."""
    clips = {"is_generated": True} if isinstance(image, VideoField) else {}
    return replace(image, is_blank=not image.pipeline_argument, **clips)
