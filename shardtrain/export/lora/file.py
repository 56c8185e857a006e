"""A LoRA's file in any tool's format, presented as a checkpoint would present it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import safe_open

from shardtrain.checkpoint.manifest import Export, Manifest, PipelineRecipe
from shardtrain.export.lora.adapters import LORA_FILENAME, component_name
from shardtrain.export.lora.keys import ENCODER_PREFIXES
from shardtrain.export.lora.layers import DOWN, INPUT_LAYERS, UP, WIDER_PIPELINES
from shardtrain.export.lora.reader import Adapter, adapter_readers
from shardtrain.export.model_files import published_name
from shardtrain.sharding.weights.lazy import file_weights
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.files import read_json
from shardtrain.utils.log import log
from shardtrain.utils.tensorfile import Chunk, TensorSpec
from shardtrain.utils.tensors import bytes_of, spec_of

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# peft's other ways to initialise change the base model's weights too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
# The entries of a header that describe its tensors, and so are untrue of a converted file.
_OF_THE_TENSORS = re.compile(r"format$|lora_adapter_metadata$|ss_network_|sshs_|modelspec\.hash")


class LoraFile:
    """The file's adapters in fp32, under diffusers' names. Only one layer's are in memory at a time."""

    def __init__(self, path: Path, recipe: PipelineRecipe, models: Mapping[str, Any], denoiser: str) -> None:
        """Fit the file to the skeletons of the `recipe`'s denoiser and CLIP encoders."""
        self.path, self._export = path, Export("", LORA_FILENAME, {})
        self._tensors: dict[str, tuple[TensorSpec, Callable[[], Adapter], str]] = {}
        stored = file_weights(path)
        try:
            readers, unplaced = adapter_readers(stored, peft_settings(path), models, denoiser, may_widen=True)
            for component, layers in readers.items():
                for name, read in layers.items():
                    self._add(component, models[component], name, read)
        except (ValueError, RuntimeError, LookupError, TypeError, AttributeError, re.error) as error:
            raise ShardtrainError(f"{path} is not a LoRA for {recipe.base}: {str(error)[:400]}") from error
        if not readers:
            held = first_few(list(stored), 3) or "no tensors"
            raise ShardtrainError(f"{path} is not a LoRA for {recipe.base}: it holds {held}")
        has_other_encoder = any(name.startswith("text_encoder") and name not in models for name in recipe.copies)
        frozen = [key for key in unplaced if is_of_frozen_part(key, has_other_encoder, models)]
        if unplaced := [key for key in unplaced if key not in frozen]:
            raise ShardtrainError(
                f"{path} has tensors that a LoRA of {recipe.base} has no place for: {first_few(unplaced, 3)}. "
                "Was it made for another model?"
            )
        if frozen:
            log.warning(
                f"{path} also adapts other parts than the denoiser and CLIP, which are left out: {first_few(frozen, 3)}"
            )
        self.metadata = {name: value for name, value in header_of(path).items() if not _OF_THE_TENSORS.match(name)}
        self.manifest = Manifest(
            0, [self._export], _for_input_width(recipe, models[denoiser], readers.get(denoiser, {}))
        )

    def weights(self, ema: bool) -> "LoraFile":
        return self

    def spec(self, name: str) -> TensorSpec:
        return self._tensors[name][0]

    def chunks(self, name: str) -> Iterator[Chunk]:
        _, read, part = self._tensors[name]
        yield bytes_of(getattr(read(), part))

    def _add(self, component: str, model: Any, name: str, read: Callable[[], Adapter]) -> None:
        is_encoder, adapter = component in ENCODER_PREFIXES, read()
        stem = f"{component if is_encoder else component_name(model)}.{published_name(model, name)}"
        # transformers' loader finds the magnitudes only under the parameter's full name.
        magnitudes = ".lora_magnitude_vector" + (".weight" if is_encoder else "")
        for part, ending in {"down": DOWN, "up": UP, "bias": ".lora_B.bias", "magnitudes": magnitudes}.items():
            tensor: torch.Tensor | None = getattr(adapter, part)
            if tensor is None:
                continue
            if part == "magnitudes" and adapter.down.ndim > 2:
                tensor = tensor.view(1, -1, *[1] * (adapter.down.ndim - 2))  # peft's shape for a convolution.
            self._export.keys[stem + ending] = stored = f"{component}.{name}{ending}"
            self._tensors[stored] = spec_of(tensor), read, part
            if part in ("up", "bias"):
                self._export.scales[stem + ending] = adapter.scale


def _for_input_width(
    recipe: PipelineRecipe, denoiser: Any, readers: Mapping[str, Callable[[], Adapter]]
) -> PipelineRecipe:
    """Name the pipeline that fills the denoiser's input, if the LoRA widens that."""
    index = recipe.documents["model_index.json"]
    for name in INPUT_LAYERS & readers.keys():
        before, after = denoiser.get_submodule(name).weight.shape[1], readers[name]().down.shape[1]
        if after > before and (wider := WIDER_PIPELINES.get(index["_class_name"])):
            pipeline = wider.conditioned if after == 2 * before else wider.inpainting
            # diffusers takes an inpainting pipeline of an early version for one of another class.
            index = index | {"_class_name": pipeline, "_diffusers_version": diffusers.__version__}
    return replace(recipe, documents=recipe.documents | {"model_index.json": index})


def header_of(path: Path) -> dict[str, str]:
    """Return the metadata of a file that `file_weights` has accepted. Only safetensors files have any."""
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def peft_settings(path: Path) -> dict[str, Any]:
    """Return the arguments of peft's LoraConfig, from the file's header or from the config beside it."""
    if path.name == PEFT_WEIGHTS and path.with_name(PEFT_CONFIG).is_file():
        config = read_json(path.with_name(PEFT_CONFIG))
        if config.get("peft_type") != "LORA" or config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            raise ValueError(
                f"it is peft's {config.get('peft_type')}, initialised as {config.get('init_lora_weights')}"
            )
        return config
    return dict(json.loads(header_of(path).get("lora_adapter_metadata", "{}")))


def is_of_frozen_part(key: str, has_frozen_encoder: bool, adaptable: Mapping[str, Any]) -> bool:
    flat = key.replace(".", "_")
    # The longest prefix decides, since "text_encoder_" begins the others.
    matches = [(len(p), name) for name, prefixes in ENCODER_PREFIXES.items() for p in prefixes if flat.startswith(p)]
    is_frozen = max(matches)[1] not in adaptable if matches else flat.startswith("text_encoders_")
    return flat.startswith("bundle_emb_") or (has_frozen_encoder and is_frozen)
