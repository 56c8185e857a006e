"""Training a ControlNet beside a frozen denoiser."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardtrain.checkpoint.manifest import Export, PipelineRecipe
from shardtrain.config.groups.methods import ControlNetSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Column, Fields, PictureField
from shardtrain.export.model_files import model_export
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Family, Inputs
from shardtrain.families.base.support import ControlNetSupport
from shardtrain.methods.method import Blueprints, Method, PipelineMaker
from shardtrain.sharding.weights.blueprint import Blueprint, InitRecorder
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation

CONDITIONING = "conditioning"


class ControlNet(Method):
    name = "controlnet"
    title = "A ControlNet"
    requires = ControlNetSupport
    settings_groups = (ControlNetSettings,)
    honours = Method.caption_settings
    defaults = {"validation_inference_steps": 20}
    support: ControlNetSupport

    def __init__(self, family: Family, config: TrainConfig, seed: int) -> None:
        super().__init__(family, config, seed)
        self._component = self.support.component
        self.denoisers = [self._component, family.denoiser]

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig, support: Any) -> Fields:
        settings, support = config.of(ControlNetSettings), support or ControlNetSupport
        conditioning = PictureField(
            name=CONDITIONING,
            label="conditioning image",
            column=Column.of(settings, "conditioning_image_column"),
            encoder=support.encoder,
            folder=settings.conditioning_data_dir,
            folder_flag="conditioning_data_dir",
            pipeline_argument=support.pipeline_argument,
            validation_paths=config.validation_image,
            validation_flag="validation_image",
            transform=settings.conditioning_transform,
        )
        return (*fields, conditioning)

    def prepare(self, blueprints: Blueprints) -> None:
        denoiser = blueprints[self.family.denoiser]
        source = self._config.of(ControlNetSettings).controlnet_model_name_or_path
        blueprint = self._pretrained(source, denoiser) if source else self._from_denoiser(denoiser)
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

    def _pretrained(self, source: str, denoiser: Blueprint) -> Blueprint:
        model_class = self.support.model_class
        location = ModelLocation(source, cache_dir=self._config.cache_dir).component(self._component)
        found = str(location.config().get("_class_name")).removeprefix("FSDP")
        if found != model_class.__name__:
            raise ShardtrainError(f"{source} is a {found}, but this base model takes a {model_class.__name__}")
        blueprint = self.family.base.blueprint_at(model_class, location)
        try:
            self.support.check(blueprint.model, denoiser.model)
        except ShardtrainError as error:
            raise ShardtrainError(f"the ControlNet {source}: {error}") from error
        return blueprint

    def predict(self, models: Models, inputs: Inputs, draws: Draws) -> torch.Tensor:
        residuals = self.support.residuals(models[self._component], inputs, inputs.encodings[CONDITIONING], draws)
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
