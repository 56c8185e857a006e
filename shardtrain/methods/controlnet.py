"""Training a ControlNet beside a frozen denoiser."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import diffusers

from shardtrain.checkpoint.manifest import Export, PipelineRecipe
from shardtrain.checkpoint.model_files import model_export
from shardtrain.data.samples import Needs
from shardtrain.methods.method import CAPTION_SETTINGS, Blueprints, Method, PipelineMaker
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.hub import ModelLocation
from shardtrain.sharding.building import Blueprint, InitRecorder


class ControlNet(Method):
    name = "controlnet"
    title = "A ControlNet"
    settings = (
        *CAPTION_SETTINGS,
        "controlnet_model_name_or_path",
        "conditioning_image_column",
        "conditioning_data_dir",
        "validation_image",
        "num_double_layers",
        "num_single_layers",
    )
    defaults: ClassVar[Mapping[str, Any]] = {"validation_inference_steps": 20}

    def needs(self) -> Needs:
        return Needs(conditioning=True)

    def prepare(self, blueprints: Blueprints) -> None:
        denoiser, source = blueprints[self.family.denoiser], self.config.controlnet_model_name_or_path
        blueprints["controlnet"] = self._pretrained(source, denoiser) if source else self._from_denoiser(denoiser)

    def _from_denoiser(self, denoiser: Blueprint) -> Blueprint:
        with InitRecorder(self.config.run_seed).building() as recorder:
            model = self.family.new_controlnet(denoiser.model)
        copied = {
            name: denoiser.weights[name]
            for name, tensor in model.state_dict().items()
            if name in denoiser.weights and denoiser.weights[name].shape == tensor.shape
        }
        return Blueprint(model, recorder.weights(model, "controlnet") | copied)

    def _pretrained(self, source: str, denoiser: Blueprint) -> Blueprint:
        family = self.family
        location = ModelLocation(source, cache_dir=self.config.cache_dir).component("controlnet")
        found = str(location.config().get("_class_name")).removeprefix("FSDP")
        if found != family.controlnet:
            raise ShardtrainError(f"{source} is a {found}, but this base model takes a {family.controlnet}")
        blueprint = family.base.blueprint_at(getattr(diffusers, family.controlnet), location)
        try:
            family.check_controlnet(blueprint.model, denoiser.model)
        except ShardtrainError as error:
            raise ShardtrainError(f"the ControlNet {source}: {error}") from error
        return blueprint

    def exports(self, blueprints: Blueprints) -> list[Export]:
        model = blueprints["controlnet"].model
        return [model_export(model, "controlnet", model.state_dict(keep_vars=True), "controlnet.")]

    def pipeline_recipe(self, exports: list[Export]) -> PipelineRecipe:
        recipe = super().pipeline_recipe(exports)
        recipe.documents["model_index.json"] |= {
            "_class_name": self.family.controlnet_pipeline,
            "controlnet": ["diffusers", self.family.controlnet],
        }
        return recipe

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        model = getattr(diffusers, self.family.controlnet).from_pretrained(folder, dtype=self.family.dtype)
        return make_pipeline({"controlnet": model})

    def usage(self, base: str, result: str) -> list[str]:
        family = self.family
        imports, *loading = self._base_pipeline_usage(
            base, pipeline=family.controlnet_pipeline, arguments=", controlnet=controlnet"
        )
        return [
            f"{imports}, {family.controlnet}",
            f"controlnet = {family.controlnet}.from_pretrained({result!r})",
            *loading,
        ]
