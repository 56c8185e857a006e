"""Training a ControlNet beside a frozen denoiser."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from shardtrain.checkpoint.manifest import Export, PipelineRecipe
from shardtrain.config.groups.methods import ControlNetSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Fields
from shardtrain.export.model_files import model_export
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Family, Inputs
from shardtrain.families.base.support import ControlNetSupport
from shardtrain.methods.method import Blueprints, Method, PipelineMaker
from shardtrain.sharding.weights.blueprint import Blueprint, InitRecorder
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation

# The settings that ask for a kind of ControlNet, and what messages call it.
_KINDS = {"inpaint": "inpainting", "control_modes": "Union"}


class ControlNet(Method):
    name = "controlnet"
    title = "A ControlNet"
    requires = ControlNetSupport
    settings_groups = (ControlNetSettings,)
    honours = Method.caption_settings
    defaults = {"validation_inference_steps": 20}
    support: ControlNetSupport

    def __init__(self, family: Family, config: TrainConfig, seed: int) -> None:
        self._source = config.of(ControlNetSettings).controlnet_model_name_or_path
        super().__init__(family, config, seed)
        self._component = self.support.component
        self.denoisers = [self._component, family.denoiser]

    @cached_property
    def _location(self) -> ModelLocation:
        plain: Any = self.family.support(self.requires)
        return ModelLocation(str(self._source), cache_dir=self._config.cache_dir).component(plain.component)

    def choose_support(self) -> type[ControlNetSupport]:
        """Choose the kind of ControlNet by the one to start from, and then by the flags."""
        family = self.family
        kinds: list[Any] = [support for support in family.supports if issubclass(support, self.requires)]
        asked = [flag for flag in _KINDS if getattr(self._config, flag)]
        if asked[1:]:
            raise ShardtrainError("give only one of --inpaint and --control_modes: no stock pipeline takes both")
        if asked and asked[0] not in (kind.flag for kind in kinds):
            raise ShardtrainError(f"--{asked[0]}: diffusers has no {_KINDS[asked[0]]} ControlNet for {family.name}")
        if self._source:
            found = self._location.config()
            class_name = str(found.get("_class_name")).removeprefix("FSDP")
            if class_name not in (classes := dict.fromkeys(kind.model_class.__name__ for kind in kinds)):
                raise ShardtrainError(
                    f"{self._source} is a {class_name}, but this base model takes a {' or a '.join(classes)}"
                )
            kinds = [kind for kind in kinds if kind.model_class.__name__ == class_name and kind.suits(found)]
            if not kinds:
                raise ShardtrainError(f"the ControlNet {self._source}: it takes channels that no stock pipeline gives")
        if chosen := next((kind for kind in kinds if not asked or kind.flag == asked[0]), None):
            return chosen
        raise ShardtrainError(f"--{asked[0]}: {self._source} is no {_KINDS[asked[0]]} ControlNet")

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig, support: Any) -> Fields:
        return (support or ControlNetSupport).data_fields(fields, config)

    def fields_for(self, config: TrainConfig) -> Fields:
        """Name by their numbers the modes of a pretrained Union that --control_modes leaves out."""
        if count := self.support.mode_count(self._location.config()) if self._source else 0:
            if (named := len(config.control_modes)) > count:
                raise ShardtrainError(f"--control_modes names {named} modes, and {self._source} has {count}")
            config = replace(config, control_modes=(*config.control_modes, *map(str, range(named, count))))
        return super().fields_for(config)

    def prepare(self, blueprints: Blueprints) -> None:
        denoiser = blueprints[self.family.denoiser]
        blueprint = self._pretrained(denoiser) if self._source else self._from_denoiser(denoiser)
        self.support.borrow(blueprint.model, denoiser.model)
        blueprint.weights |= {name: lazy for name, lazy in denoiser.weights.items() if self._is_borrowed(name)}
        blueprints[self._component] = blueprint

    def _is_borrowed(self, name: str) -> bool:
        return name.partition(".")[0] in self.support.borrowed

    def _from_denoiser(self, denoiser: Blueprint) -> Blueprint:
        with InitRecorder(self._seed).building() as recorder:
            model = self.support.new(denoiser.model)
        copied = {
            name: source
            for name, tensor in model.state_dict().items()
            if (source := denoiser.weights.get(self.support.source_of(name))) and source.shape == tensor.shape
        }
        return Blueprint(model, recorder.weights(model, self._component) | copied)

    def _pretrained(self, denoiser: Blueprint) -> Blueprint:
        blueprint = self.family.base.blueprint_at(self.support.model_class, self._location)
        try:
            self.support.check(blueprint.model, denoiser.model)
        except ShardtrainError as error:
            raise ShardtrainError(f"the ControlNet {self._source}: {error}") from error
        return blueprint

    def predict(self, models: Models, inputs: Inputs, draws: Draws) -> torch.Tensor:
        conditioning = inputs.encodings.get("conditioning", {})
        residuals = self.support.residuals(models[self._component], inputs, conditioning, draws)
        return self.family.predict(models, inputs, **residuals)

    def exports(self, blueprints: Blueprints) -> list[Export]:
        name, model = self._component, blueprints[self._component].model
        own = {key: tensor for key, tensor in model.state_dict(keep_vars=True).items() if not self._is_borrowed(key)}
        return [model_export(model, name, own, f"{name}.")]

    def make_pipeline(self, models: Models, tokenizers: Mapping[str, Any]) -> Any:
        controlnet = models[self._component]
        copies = {name: getattr(controlnet, name) for name in self.support.borrowed}
        pipeline = self.family.make_pipeline(models, tokenizers, self.support.pipeline)
        # The pipeline's constructor has put the denoiser's own modules in their place.
        for name, copy in copies.items():
            if copy is not None:
                setattr(controlnet, name, copy)
        return pipeline

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        return {**super().call_arguments(prompt, width, height), **self.support.call_arguments}

    def pipeline_recipe(self, exports: list[Export]) -> PipelineRecipe:
        recipe = super().pipeline_recipe(exports)
        recipe.documents["model_index.json"] |= {
            "_class_name": self.support.pipeline,
            self._component: ["diffusers", self.support.model_class.__name__],
        }
        return recipe

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        return make_pipeline(
            {self._component: self.support.model_class.from_pretrained(folder, dtype=self.family.dtype)}
        )

    def usage(self, result: str) -> list[str]:
        name, class_name = self._component, self.support.model_class.__name__
        classes, torch_import, *loading = self.family.loading_code(self.support.pipeline, f", {name}={name}")
        own = f"{name} = {class_name}.from_pretrained({result!r}, dtype={self.family.dtype})"
        return [f"{classes}, {class_name}", torch_import, own, *loading]
