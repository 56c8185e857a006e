"""Training low-rank adapters, through peft."""

import re
from pathlib import Path
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from shardtrain.checkpoint.manifest import Export
from shardtrain.config.groups.methods import LoraSettings
from shardtrain.config.options import OPTIONS
from shardtrain.export.lora.adapters import LORA_FILENAME, lora_export, lora_layers
from shardtrain.families.base.support import LoraSupport
from shardtrain.methods.method import (
    CAPTION_SETTINGS,
    DREAMBOOTH_SETTINGS,
    FINE_TUNING_DEFAULTS,
    Blueprints,
    Method,
    PipelineMaker,
)
from shardtrain.methods.starting_lora import ADAPTER, load_starting_lora
from shardtrain.sharding.weights.blueprint import InitRecorder
from shardtrain.sharding.weights.lazy import Weights
from shardtrain.sharding.weights.new_adapters import attach_adapter_weights
from shardtrain.utils.errors import ShardtrainError, did_you_mean

_ALL_LINEAR = "all-linear"


class Lora(Method):
    name = "lora"
    title = "A LoRA"
    requires = LoraSupport
    settings_groups = (LoraSettings,)
    honours = (*CAPTION_SETTINGS, *DREAMBOOTH_SETTINGS)
    defaults = {
        **FINE_TUNING_DEFAULTS,
        "output_dir": "sd-model-finetuned-lora",
        "validation_epochs": 1,
    }

    support: LoraSupport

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
            chosen = [part.strip() for entry in config.lora_layers for part in entry.split(",") if part.strip()]
            _check_layers([ending for ending in chosen if ending != _ALL_LINEAR], model)
            if _ALL_LINEAR in chosen:
                chosen += [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
            layers = _layers_named(chosen or list(self.support.denoiser_layers), model)
            if config.lora_blocks:
                layers = _in_blocks(layers, config.lora_blocks)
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
        for name in OPTIONS["lora_model_name_or_path"].facts.displaces:
            if name in self._config.given and not OPTIONS[name].is_default(self._config.given[name]):
                raise ShardtrainError(f"--{name} cannot be set: the LoRA in --lora_model_name_or_path decides it")
        loaded = load_starting_lora(source, self._config.cache_dir, self.family, blueprints, self.resumed)
        if untrained := loaded.keys() - set(self.trained_components()):
            raise ShardtrainError(f"{source} also adapts {', '.join(sorted(untrained))}: pass --train_text_encoder")
        return loaded

    def exports(self, blueprints: Blueprints) -> list[Export]:
        models = {name: blueprints[name].model for name in self.trained_components()}
        kohya = [lora_export(models, prefixes)] if (prefixes := self.support.kohya_prefixes()) else []
        return [lora_export(models), *kohya]

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        pipeline = make_pipeline({})
        pipeline.load_lora_weights(str(folder), weight_name=LORA_FILENAME, **self.support.loader_arguments())
        return pipeline

    def usage(self, result: str) -> list[str]:
        others = "".join(f", {name}={value!r}" for name, value in self.support.loader_arguments().items())
        return [
            *self.family.loading_code(),
            f"pipeline.load_lora_weights({result!r}, weight_name={LORA_FILENAME!r}{others})",
        ]


def _layers_named(endings: list[str], model: nn.Module) -> list[str]:
    """Return the full names. One ending can mean a layer in some blocks, and a list of layers in others."""
    suffixes = tuple(f".{ending}" for ending in endings)
    adaptable = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d))
    return [name for name in adaptable if f".{name}".endswith(suffixes)]


def _in_blocks(layers: list[str], blocks: str) -> list[str]:
    """Keep the layers in the given blocks of a transformer's main stack."""
    numbers = {
        name: match[1] for name in layers if (match := re.match(r"(?:transformer_blocks|blocks|layers)\.(\d+)\.", name))
    }
    wanted = {part.strip() for part in blocks.split(",")}
    if missing := sorted(wanted - set(numbers.values())):
        known = f"choose from 0 to {max(map(int, numbers.values()))}" if numbers else "it is for transformers"
        raise ShardtrainError(f'--lora_blocks: the denoiser has no block "{missing[0]}" with such layers: {known}')
    return [name for name, number in numbers.items() if number in wanted]


def _check_layers(endings: list[str], model: nn.Module) -> None:
    """peft passes over a name that matches nothing, as long as another matches."""
    for ending in endings:
        if not _layers_named([ending], model):
            known = {
                name.rpartition(".")[2]
                for name, module in model.named_modules()
                if isinstance(module, nn.Linear | nn.Conv2d)
            }
            raise ShardtrainError(
                f'--lora_layers: "{ending}" is not the name of linear or convolution layers in '
                f"{type(model).__name__}{did_you_mean(ending, known - {ending})}"
            )
