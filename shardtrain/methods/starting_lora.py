"""This module puts a LoRA that the user brings into the run's skeletons: all of it, or none."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import list_repo_files
from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict
from torch import nn

from shardtrain.checkpoint.manifest import checksum
from shardtrain.export.adapters import LORA_FILENAME, lora_export, lora_layers
from shardtrain.families.support import LoraSupport
from shardtrain.sharding.blueprint import InitRecorder
from shardtrain.sharding.lazy_weights import file_weights
from shardtrain.sharding.loading import assign
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.files import read_json
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.tensors import bytes_of

ADAPTER = "default"
_PEFT_WEIGHTS, _PEFT_CONFIG, _PEFT_PREFIX = "adapter_model.safetensors", "adapter_config.json", "base_model.model."
_PEFT_SETTINGS = ("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")
# peft's other ways to initialise change the base model's weights too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")

Tensors = dict[str, torch.Tensor]


def load_starting_lora(
    source: str, cache_dir: str | None, support: LoraSupport, models: dict[str, Any], recorder: InitRecorder
) -> None:
    """Add the adapters to `models`, and leave their values with `recorder`."""
    family, path = support.family, _weights_file(source, cache_dir)
    stored = {name: lazy.whole() for name, lazy in file_weights(path).items()}
    encoders = [models[name] for name in family.trainable_text_encoders]
    try:
        with recorder, _off_the_meta_device(encoders), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # The recorder makes up for it.
            if path.name == _PEFT_WEIGHTS and path.with_name(_PEFT_CONFIG).is_file():
                converted = _load_as_peft_saves(path, stored, models[family.denoiser])
            else:
                pipeline = family.make_pipeline(models, family.tokenizers)
                converted = _load_with_stock_loader(path, pipeline, support.loader_arguments())
    except (OSError, ValueError, RuntimeError, LookupError, TypeError) as error:
        raise ShardtrainError(f"{source} cannot be loaded as a LoRA for this model: {str(error)[:400]}") from error
    adapted = {name: model for name, model in models.items() if lora_layers(model)}
    if not adapted:
        raise ShardtrainError(f"{source} has no adapters for this model")

    values = {f"{c}.{name}": lazy for c, model in adapted.items() for name, lazy in recorder.weights(model, c).items()}
    unused = _not_among(converted, {name: values[name].whole() for name in lora_export(adapted).keys.values()})
    # A conversion may rescale and repeat tensors, so only a loss of values shows that it has dropped some.
    if _size(converted) < _size(stored):
        unused += sorted(_not_among(stored, converted), key=lambda name: "lora_" in name.rpartition(".")[0][-10:])
    if unused:
        raise ShardtrainError(
            f"{source} has tensors that a LoRA of this model has no place for: {first_few(unused, 3)}. "
            "Was it made for another model? To start from the rest, remove them from the file."
        )


def _weights_file(source: str, cache_dir: str | None) -> Path:
    if Path(source).is_file():
        return Path(source)
    location = ModelLocation(source, cache_dir=cache_dir)
    if usual := next(filter(None, map(location.file, (LORA_FILENAME, _PEFT_WEIGHTS))), None):
        return usual
    names = [path.name for path in location.folder.iterdir()]
    if not location.is_local and not any(name.endswith(".safetensors") for name in names):
        try:
            names = list_repo_files(source)
        except OSError as error:
            raise ShardtrainError(f"{source}: its files cannot be listed ({error})") from error
    found = sorted(name for name in names if name.endswith(".safetensors"))
    if len(found) != 1 or not (path := location.file(found[0])):
        raise ShardtrainError(
            f"{source} cannot be loaded as a LoRA: it has {first_few(found) or 'no .safetensors file'}. Name one file."
        )
    return path


def _load_with_stock_loader(path: Path, pipeline: Any, arguments: dict[str, Any]) -> Tensors:
    """The stock loader knows every format in use. Return the file's tensors as it has converted them."""
    where = {"weight_name": path.name, "use_safetensors": True}
    converted = pipeline.lora_state_dict(str(path.parent), **where)
    pipeline.load_lora_weights(str(path.parent), adapter_name=ADAPTER, low_cpu_mem_usage=False, **where, **arguments)
    return converted[0] if isinstance(converted, tuple) else converted


def _load_as_peft_saves(path: Path, stored: Tensors, denoiser: nn.Module) -> Tensors:
    config = read_json(path.with_name(_PEFT_CONFIG))
    if config.get("peft_type") != "LORA" or config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        raise ValueError(f"it is peft's {config.get('peft_type')}, initialised as {config.get('init_lora_weights')}")
    tensors = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in stored.items()}
    layers = [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]
    settings = {name: config[name] for name in _PEFT_SETTINGS if config.get(name) is not None}
    inject_adapter_in_model(LoraConfig(target_modules=layers, **settings), denoiser, ADAPTER)
    set_peft_model_state_dict(denoiser, {name: t for name, t in tensors.items() if ".lora_" in name}, ADAPTER)
    return tensors


def _not_among(tensors: Mapping[str, torch.Tensor], others: Mapping[str, torch.Tensor]) -> list[str]:
    """Name the tensors whose values none of `others` has. Loaders rename in too many ways to go by the names."""
    left, lost = Counter(map(_content, others.values())), []
    for name, tensor in tensors.items():
        if _matters(tensor):
            left[content := _content(tensor)] -= 1
            lost += [name] if left[content] < 0 else []
    return lost


def _content(tensor: torch.Tensor) -> str:
    return checksum(bytes_of(tensor.float().contiguous()))


def _size(tensors: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values() if _matters(tensor))


def _matters(tensor: torch.Tensor) -> bool:
    """A single number is an alpha, which becomes a scale. Zeros add nothing."""
    return tensor.numel() > 1 and bool(tensor.any())


@contextmanager
def _off_the_meta_device(models: list[nn.Module]) -> Iterator[None]:
    """transformers drops adapter weights meant for a meta model. Memory that is never written costs nothing."""
    cpu = torch.device("cpu")
    for model in models:
        assign(model, lambda name, tensor: torch.empty_like(tensor, device=cpu) if tensor.is_meta else tensor, cpu)
    yield
    for model in models:
        assign(model, lambda name, tensor: tensor.to("meta") if isinstance(tensor, nn.Parameter) else tensor, cpu)
