"""This method trains low-rank adapters, through peft."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors import SafetensorError
from torch import nn

from shardtrain.checkpoint.manifest import Export
from shardtrain.config.method_settings import LoraSettings
from shardtrain.config.options import is_changed
from shardtrain.export.adapters import LORA_FILENAME, lora_export, lora_layers
from shardtrain.families.support import LoraSupport
from shardtrain.methods.method import (
    CAPTION_SETTINGS,
    DREAMBOOTH_SETTINGS,
    FINE_TUNING_DEFAULTS,
    Blueprints,
    Method,
    PipelineMaker,
)
from shardtrain.sharding.blueprint import Blueprint, InitRecorder
from shardtrain.sharding.lazy_weights import LazyTensor
from shardtrain.sharding.loading import assign
from shardtrain.utils.errors import ShardtrainError, did_you_mean

_ADAPTER = "default"
_SHAPE_SETTINGS = ("rank", "lora_alpha", "lora_dropout", "lora_layers", "use_dora")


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
        recorder = InitRecorder(self._seed)
        # A plan reads no weights, and so takes the adapters that the flags describe.
        if (source := self._config.of(LoraSettings).lora_model_name_or_path) and self.family.base.with_weights:
            encoders = [blueprints[name].model for name in self.family.trainable_text_encoders]
            with recorder, _off_the_meta_device(encoders), warnings.catch_warnings():
                # The recorder makes up for it.
                warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
                self._load_adapters(source, blueprints)
        new = [name for name in self.trained_components() if not lora_layers(blueprints[name].model)]
        with recorder.building():
            for name in new:
                self._add_adapters(name, blueprints[name].model)
        for name in self.trained_components():
            _complete(blueprints[name], name, recorder, is_new=name in new)

    def _add_adapters(self, component: str, model: nn.Module) -> None:
        config, layers = self._config.of(LoraSettings), list(self.support.text_encoder_layers)
        if component == self.family.denoiser:
            chosen = [part.strip() for entry in config.lora_layers for part in entry.split(",") if part.strip()]
            _check_layers(chosen, model)
            layers = chosen or list(self.support.denoiser_layers)
        adapter = LoraConfig(
            r=config.rank,
            lora_alpha=config.lora_alpha or config.rank,
            lora_dropout=config.lora_dropout,
            use_dora=config.use_dora,
            init_lora_weights="gaussian",
            target_modules=layers,
        )
        inject_adapter_in_model(adapter, model, _ADAPTER)

    def _load_adapters(self, source: str, blueprints: Blueprints) -> None:
        """Load the adapters through the stock loader, which knows every format in use."""
        for name in _SHAPE_SETTINGS:
            if is_changed(self._config.of(LoraSettings), name):
                raise ShardtrainError(f"--{name} cannot be set: the LoRA in --lora_model_name_or_path decides it")
        models = {name: blueprint.model for name, blueprint in blueprints.items()}
        pipeline = self.family.make_pipeline(models, self.family.tokenizers)
        path = Path(source)
        where = {"weight_name": path.name} if path.is_file() else {"cache_dir": self._config.cache_dir}
        if (path / LORA_FILENAME).is_file():
            where = {"weight_name": LORA_FILENAME}
        try:
            pipeline.load_lora_weights(
                str(path.parent) if path.is_file() else source,
                adapter_name=_ADAPTER,
                low_cpu_mem_usage=False,
                use_safetensors=True,
                **where,
            )
        except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
            raise ShardtrainError(f"{source} cannot be loaded as a LoRA for this model: {str(error)[:400]}") from error
        adapted = {name for name, model in models.items() if lora_layers(model)}
        if not adapted:
            raise ShardtrainError(f"{source} has no adapters for this model")
        if untrained := adapted - set(self.trained_components()):
            raise ShardtrainError(f"{source} also adapts {', '.join(sorted(untrained))}: pass --train_text_encoder")

    def exports(self, blueprints: Blueprints) -> list[Export]:
        models = {name: blueprints[name].model for name in self.trained_components()}
        kohya = [lora_export(models, prefixes)] if (prefixes := self.support.kohya_prefixes()) else []
        return [lora_export(models), *kohya]

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        pipeline = make_pipeline({})
        pipeline.load_lora_weights(str(folder), weight_name=LORA_FILENAME)
        return pipeline

    def usage(self, result: str) -> list[str]:
        return [
            *self.family.loading_code(),
            f"pipeline.load_lora_weights({result!r}, weight_name={LORA_FILENAME!r})",
        ]


@contextmanager
def _off_the_meta_device(models: list[nn.Module]) -> Iterator[None]:
    """transformers drops adapter weights meant for a meta model. Memory that is never written costs nothing."""
    cpu = torch.device("cpu")
    for model in models:
        assign(model, lambda name, tensor: torch.empty_like(tensor, device=cpu) if tensor.is_meta else tensor, cpu)
    yield
    for model in models:
        assign(model, lambda name, tensor: tensor.to("meta") if isinstance(tensor, nn.Parameter) else tensor, cpu)


def _check_layers(endings: list[str], model: nn.Module) -> None:
    """peft passes over a name that matches nothing, as long as another matches."""
    for ending in endings:
        found = [module for name, module in model.named_modules() if f".{name}".endswith(f".{ending}")]
        if not found or not all(isinstance(module, nn.Linear | nn.Conv2d) for module in found):
            known = {
                name.rpartition(".")[2]
                for name, module in model.named_modules()
                if isinstance(module, nn.Linear | nn.Conv2d)
            }
            raise ShardtrainError(
                f'--lora_layers: "{ending}" is not the name of linear or convolution layers in '
                f"{type(model).__name__}{did_you_mean(ending, known - {ending})}"
            )


def _complete(blueprint: Blueprint, component: str, recorder: InitRecorder, *, is_new: bool) -> None:
    """Give the adapted model's blueprint the adapters' weights, and the base weights under their new names."""
    model, base = blueprint.model, blueprint.weights
    recorded = recorder.weights(model, component)
    blueprint.weights = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_adapter = ".lora_" in name
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(is_adapter)
        source = recorded.get(name) if is_adapter else base.get(name.replace(".base_layer.", "."))
        layer, is_magnitude, _ = name.partition(".lora_magnitude_vector.")
        if is_magnitude and is_new and base:
            source = LazyTensor.computed(tensor.shape, partial(_output_norms, base[f"{layer}.weight"], tensor.shape))
        if source:
            blueprint.weights[name] = source


def _output_norms(weight: LazyTensor, shape: torch.Size) -> torch.Tensor:
    """DoRA's magnitudes start as the base layer's, so that a new adapter changes nothing."""
    return weight.whole().float().flatten(1).norm(dim=1).view(shape)
