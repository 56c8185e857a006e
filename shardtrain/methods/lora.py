"""Low-rank adapters, through peft."""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from torch import nn

from shardtrain.checkpoint.manifest import Export
from shardtrain.checkpoint.pretrained import published_name
from shardtrain.config.checks import is_changed
from shardtrain.methods.method import (
    CAPTION_SETTINGS,
    DREAMBOOTH_SETTINGS,
    FINE_TUNING_DEFAULTS,
    Blueprints,
    Method,
    PipelineMaker,
)
from shardtrain.runtime.errors import ShardtrainError, did_you_mean
from shardtrain.sharding.building import Blueprint, InitRecorder, recording_init
from shardtrain.sharding.weights import LazyTensor

FILENAME = "pytorch_lora_weights.safetensors"
KOHYA_FILENAME = "pytorch_lora_weights_kohya.safetensors"
_ADAPTER = "default"
_CLIP_LAYERS = ("q_proj", "k_proj", "v_proj", "out_proj")
_SHAPE_SETTINGS = ("rank", "lora_alpha", "lora_dropout", "lora_layers", "use_dora")


class Lora(Method):
    name = "lora"
    settings = (
        *CAPTION_SETTINGS,
        *DREAMBOOTH_SETTINGS,
        *_SHAPE_SETTINGS,
        "lora_model_name_or_path",
        "output_kohya_format",
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        **FINE_TUNING_DEFAULTS,
        "output_dir": "sd-model-finetuned-lora",
        "validation_epochs": 1,
    }

    def prepare(self, blueprints: Blueprints) -> None:
        with recording_init(self.config.run_seed) as recorder, warnings.catch_warnings():
            # The recorder makes up for it.
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            if source := self.config.lora_model_name_or_path:
                self._load_adapters(source, blueprints)
            new = [name for name in self.trained_components() if not _layers(blueprints[name].model)]
            for name in new:
                self._add_adapters(name, blueprints[name].model)
        for name in self.trained_components():
            _complete(blueprints[name], name, recorder, is_new=name in new)

    def _add_adapters(self, component: str, model: nn.Module) -> None:
        config, layers = self.config, list(_CLIP_LAYERS)
        if component == self.family.denoiser:
            chosen = [part.strip() for entry in config.lora_layers for part in entry.split(",") if part.strip()]
            _check_layers(chosen, model)
            layers = chosen or list(self.family.lora_layers)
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
        """Through the stock loader, which knows every format in use."""
        for name in _SHAPE_SETTINGS:
            if is_changed(self.config, name):
                raise ShardtrainError(f"--{name} cannot be set: the LoRA in --lora_model_name_or_path decides it")
        models = {name: blueprint.model for name, blueprint in blueprints.items()}
        pipeline = self.family.make_pipeline(models, self.family.tokenizers)
        path = Path(source)
        where = {"weight_name": path.name} if path.is_file() else {"cache_dir": self.config.cache_dir}
        if (path / FILENAME).is_file():
            where = {"weight_name": FILENAME}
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
        adapted = {name for name, model in models.items() if _layers(model)}
        if not adapted:
            raise ShardtrainError(f"{source} has no adapters for this model")
        if untrained := adapted - set(self.trained_components()):
            raise ShardtrainError(f"{source} also adapts {', '.join(sorted(untrained))}: pass --train_text_encoder")

    def exports(self, blueprints: Blueprints) -> list[Export]:
        """The scale is folded into the weights, so the strength holds for a loader that ignores alpha."""
        plain, kohya = Export("", FILENAME, {}), Export("", KOHYA_FILENAME, {})
        for component in self.trained_components():
            model = blueprints[component].model
            for name, layer in _layers(model).items():
                key, stored = f"{component}.{published_name(model, name)}", f"{component}.{name}"
                down, up = (f"{stored}.{half}.{_ADAPTER}.weight" for half in ("lora_A", "lora_B"))
                plain.keys.update({f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up})
                plain.scales[f"{key}.lora_B.weight"] = layer.scaling[_ADAPTER]
                if layer.use_dora[_ADAPTER]:
                    plain.keys[f"{key}.lora_magnitude_vector"] = f"{stored}.lora_magnitude_vector.{_ADAPTER}.weight"
                if self.config.output_kohya_format:
                    if layer.use_dora[_ADAPTER]:
                        raise ShardtrainError(
                            "--output_kohya_format cannot hold DoRA: tools disagree on its magnitudes"
                        )
                    key = f"{self.family.kohya_prefixes[component]}_{published_name(model, name).replace('.', '_')}"
                    kohya.keys.update({f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up})
                    kohya.scales[f"{key}.lora_up.weight"] = layer.scaling[_ADAPTER]
                    kohya.constants[f"{key}.alpha"] = layer.r[_ADAPTER]
        return [plain, kohya] if kohya.keys else [plain]

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        pipeline = make_pipeline({})
        pipeline.load_lora_weights(str(folder), weight_name=FILENAME)
        return pipeline

    def usage(self, base: str, result: str) -> list[str]:
        return [
            *self._base_pipeline_usage(base),
            f"pipeline.load_lora_weights({result!r}, weight_name={FILENAME!r})",
        ]


def _layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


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
