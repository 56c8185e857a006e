"""Training low-rank adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from shardtrain.checkpoint.manifest import Export, PipelineRecipe
from shardtrain.config.groups.methods import LoraSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.export.lora.adapters import LORA_FILENAME, lora_export, lora_layers
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Family
from shardtrain.families.base.support import LoraSupport
from shardtrain.methods.lora_layers import activating, chosen_layers, copy_adapter, share_active_adapter
from shardtrain.methods.method import Blueprints, Method, PipelineMaker
from shardtrain.methods.roles import FrozenRole, Role
from shardtrain.methods.starting_lora import ADAPTER, load_starting_lora
from shardtrain.sharding.weights.blueprint import InitRecorder
from shardtrain.sharding.weights.lazy import Weights
from shardtrain.sharding.weights.new_adapters import attach_adapter_weights
from shardtrain.utils.errors import ShardtrainError


class Lora(Method):
    name = "lora"
    title = "A LoRA"
    requires = LoraSupport
    settings_groups = (LoraSettings,)
    honours = (*Method.caption_settings, *Method.dreambooth_settings)
    defaults = {
        **Method.fine_tuning_defaults,
        "output_dir": "sd-model-finetuned-lora",
        "validation_epochs": 1,
    }

    takes_control = True
    support: LoraSupport

    def __init__(self, family: Family, config: TrainConfig, seed: int) -> None:
        super().__init__(family, config, seed)
        self._is_merged = bool(family.widened_layer) and not self.support.loader_widens
        self.leaves_pipeline |= self._is_merged

    def prepare(self, blueprints: Blueprints) -> None:
        recorder, loaded = InitRecorder(self._seed), {}
        # A plan reads no weights, and so takes the adapters that the flags describe.
        if (source := self._config.of(LoraSettings).lora_model_name_or_path) and self.family.base.with_weights:
            loaded = self._load_adapters(source, blueprints)
        new = [name for name in self.trained_components() if not lora_layers(blueprints[name].model)]
        with recorder.building():
            for name in new:
                self._add_adapters(name, blueprints[name].model)
        for name in self.trained_components():
            model = blueprints[name].model
            for key, parameter in model.named_parameters():
                parameter.requires_grad_(".lora_" in key)
            attach_adapter_weights(
                blueprints[name], loaded.get(name) or recorder.weights(model, name), is_new=name in new
            )

    def _add_adapters(self, component: str, model: nn.Module) -> None:
        config, layers = self._config.of(LoraSettings), list(self.support.text_encoder_layers)
        if component == self.family.denoiser:
            layers = chosen_layers(model, config, self.support.denoiser_layers)
            # Nothing else could teach it to read its new channels.
            layers = [*dict.fromkeys([*layers, *filter(None, [self.family.widened_layer])])]
        adapter = LoraConfig(
            r=config.rank,
            lora_alpha=config.lora_alpha or config.rank,
            lora_dropout=config.lora_dropout,
            use_dora=config.use_dora,
            init_lora_weights="gaussian",
            target_modules=layers,
        )
        inject_adapter_in_model(adapter, model, ADAPTER)

    def _load_adapters(self, source: str, blueprints: Blueprints) -> dict[str, Weights]:
        loaded = load_starting_lora(source, self._config, self.family, blueprints, self.resumed)
        if untrained := loaded.keys() - set(self.trained_components()):
            raise ShardtrainError(f"{source} also adapts {', '.join(sorted(untrained))}: pass --train_text_encoder")
        adapted = lora_layers(blueprints[self.family.denoiser].model)
        if adapted and (layer := self.family.widened_layer) and layer not in adapted:
            raise ShardtrainError(
                f"{source} does not adapt {layer}, which --{self.family.control.flag} widens, so nothing would "
                "read the new channels. Merge it into the base with `shardtrain gather`, and train on that."
            )
        return loaded

    def add_role(self, role: Role, blueprints: Blueprints) -> None:
        """Give a role an adapter of its own on the one base model. Frozen beside a new LoRA, it needs none."""
        blueprint = blueprints[self.family.denoiser]
        share_active_adapter(blueprint.model)
        if not isinstance(role, FrozenRole) or self.settings(LoraSettings).lora_model_name_or_path:
            copy_adapter(blueprint, role.name)

    @contextmanager
    def acting_as(self, role: str, models: Models) -> Iterator[Models]:
        with activating(models[self.family.denoiser], role):
            yield models

    def exports(self, blueprints: Blueprints) -> list[Export]:
        models = {name: blueprints[name].model for name in self.trained_components()}
        kohya = [lora_export(models, prefixes, ADAPTER)] if (prefixes := self.support.kohya_prefixes()) else []
        return [lora_export(models, None, ADAPTER), *kohya]

    def pipeline_recipe(self, exports: list[Export]) -> PipelineRecipe:
        return replace(super().pipeline_recipe(exports), merged=self._is_merged)

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        if self._is_merged:
            return self.load_components(folder, make_pipeline)
        pipeline = make_pipeline({})
        pipeline.load_lora_weights(str(folder), weight_name=LORA_FILENAME, **self.support.loader_arguments())
        return pipeline

    def usage(self, result: str) -> list[str]:
        if self._is_merged:
            return self.pipeline_usage(result)
        others = "".join(f", {name}={value!r}" for name, value in self.support.loader_arguments().items())
        return [
            *self.family.loading_code(),
            f"pipeline.load_lora_weights({result!r}, weight_name={LORA_FILENAME!r}{others})",
        ]
