"""Reading a LoRA in any tool's format, as adapters for the layers of a pipeline's models."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.models.normalization import AdaLayerNormContinuous
from torch import nn

from shardtrain.export.lora import keys
from shardtrain.export.lora.layers import INPUT_LAYERS
from shardtrain.sharding.weights.lazy import LazyTensor, Weights
from shardtrain.utils.errors import first_few

Tensors = Mapping[str, torch.Tensor]
# What a config means that states no alpha.
_PEFT_ALPHA = 8


@dataclass(frozen=True)
class Adapter:
    """One layer's update, in peft's shapes: `scale` times `up` of `down`, with `bias` as that of `up`."""

    down: torch.Tensor
    up: torch.Tensor
    scale: float
    bias: torch.Tensor | None = None
    # For DoRA: the norm of each row of the adapted weight.
    magnitudes: torch.Tensor | None = None


class Lora(NamedTuple):
    # By component, and by layer.
    adapters: dict[str, dict[str, Adapter]]
    # The keys that fit no layer.
    unplaced: list[str]


class _Target(NamedTuple):
    component: str
    # The model's layers that are one layer in the file, in the order of its rows.
    layers: dict[str, Any]
    # Whether the file has the halves of the rows the other way round.
    is_swapped: bool = False


def read_lora(tensors: Tensors, settings: Mapping[str, Any], models: Mapping[str, Any], denoiser: str) -> Lora:
    """Fit a file's tensors to the models. Raise ValueError if they are not those of a LoRA or a DoRA.

    `settings` has the arguments of peft's LoraConfig, by themselves or after the first word of the keys.
    """
    stored = {key: LazyTensor.of(tensor) for key, tensor in tensors.items()}
    readers, unplaced = adapter_readers(stored, settings, models, denoiser)
    adapters = {component: {name: read() for name, read in own.items()} for component, own in readers.items()}
    return Lora(adapters, unplaced)


def adapter_readers(
    tensors: Weights, settings: Mapping[str, Any], models: Mapping[str, Any], denoiser: str, *, may_widen: bool = False
) -> tuple[dict[str, dict[str, Callable[[], Adapter]]], list[str]]:
    """Do as `read_lora`, but return for each layer a function that reads and checks its adapter.

    With `may_widen`, the adapter of an input layer may have more inputs than the model's.
    """

    def read(stem: str, target: _Target, layer: str) -> Adapter:
        roles = stems[stem]
        parts = {role: tensors[key].whole().float() for role, key in roles.items()}
        if roles.get("magnitudes", "").endswith("dora_scale") and len(parts["magnitudes"]) != len(parts["up"]):
            raise ValueError(
                f"{stem} is a DoRA that normalises each input, and not each output as peft's does. "
                "No low-rank adapter has that effect: merge it into the model with the tool that made it."
            )
        widens = may_widen and layer in INPUT_LAYERS
        return _split_fused(stem, parts, _scale(stem, parts, settings), target, may_widen=widens)[layer]

    targets, stems, unplaced = _targets_by_name(models, denoiser), defaultdict[str, dict[str, str]](dict), []
    for key in tensors:
        found = ((role, re.fullmatch(rf"(.+?){ending}", key)) for role, ending in keys.TENSORS.items())
        role, match = next(((role, match) for role, match in found if match), ("", None))
        if match and stems[match[1]].setdefault(role, key) != key:
            raise ValueError(f"{stems[match[1]][role]} and {key} are of two adapters: keep one")
        unplaced += [] if match else [key]
    readers, sources = defaultdict[str, dict[str, Callable[[], Adapter]]](dict), dict[tuple[str, str], str]()
    for stem, roles in stems.items():
        target = targets.get(_underscored(stem))
        if target is None or not roles.keys() >= {"down", "up"}:
            unplaced += roles.values()
            continue
        for layer in target.layers:
            if (other := sources.setdefault((target.component, layer), stem)) != stem:
                raise ValueError(f"{other} and {stem} both adapt {layer}")
            readers[target.component][layer] = partial(read, stem, target, layer)
    # Extracting tools write zeros for whatever did not change, and an alpha is nothing without its layer.
    unplaced = [key for key in unplaced if not key.endswith(".alpha") and tensors[key].whole().float().any()]
    for pattern, kind in keys.OTHER_ADAPTERS.items():
        if others := [key for key in unplaced if re.search(pattern, key)]:
            raise ValueError(f"it holds {kind} ({first_few(others, 2)}), and only LoRA and DoRA are supported")
    return dict(readers), unplaced


def setting_for(settings: Mapping[str, Any], prefix: str, name: str) -> Any:
    return settings.get(f"{prefix}.{name}", settings.get(name))


def _underscored(stem: str) -> str:
    return re.sub(r"_orig_mod\.|^module\.", "", stem).replace(".", "_")


def _targets_by_name(models: Mapping[str, Any], denoiser: str) -> dict[str, _Target]:
    """Return every name by which a file may call a layer of the models."""
    targets: dict[str, _Target] = {}
    for component, model in models.items():
        layers = {
            name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d)
        }
        names = {name.removeprefix("text_model."): _Target(component, {name: layer}) for name, layer in layers.items()}
        for naming in keys.namings_of(type(model).__name__, layers):
            fused = defaultdict(list)
            for name in layers:
                fused[keys.renamed(name.removeprefix("text_model."), naming)].append(name)
            for other, own in fused.items():
                own.sort(key=lambda name: "".join(keys.FUSED_ORDER).find(name.rpartition(".")[2]))
                # diffusers has this layer's scale before its shift, and the original models have it after.
                is_swapped = isinstance(model.get_submodule(own[0].rpartition(".")[0]), AdaLayerNormContinuous)
                if other and other not in names:
                    names[other] = _Target(component, {name: layers[name] for name in own}, is_swapped)
        if component == denoiser:
            prefixes = keys.DENOISER_PREFIXES
        else:
            own_prefixes = keys.ENCODER_PREFIXES.get(component, (f"{component}_",))
            prefixes = tuple(prefix + inner for prefix in own_prefixes for inner in ("", "text_model_"))
        targets |= {prefix + _underscored(name): target for prefix in prefixes for name, target in names.items()}
    return targets


def _scale(stem: str, parts: Tensors, settings: Mapping[str, Any]) -> float:
    rank, (prefix, _, layer) = len(parts["down"]), stem.partition(".")
    layer = stem.removeprefix("base_model.model.") if "r" in settings else layer

    def stated(name: str, pattern: str) -> Any:
        exceptions = (setting_for(settings, prefix, pattern) or {}).items()
        own = (value for ending, value in exceptions if re.fullmatch(rf"(.*\.)?({ending})", layer))
        return next(own, setting_for(settings, prefix, name))

    if (stated_rank := stated("r", "rank_pattern")) not in (None, rank):
        raise ValueError(f"its header says that {stem} has a rank of {stated_rank}, and its tensors have {rank}")
    if "alpha" in parts:
        return (parts["alpha"].item() or rank) / rank  # To kohya's tools, zero means the rank.
    if (alpha := stated("lora_alpha", "alpha_pattern")) is None and stated_rank:
        alpha = _PEFT_ALPHA
    return 1.0 if alpha is None else alpha / (rank**0.5 if setting_for(settings, prefix, "use_rslora") else rank)


def _split_fused(stem: str, parts: Tensors, scale: float, target: _Target, *, may_widen: bool) -> dict[str, Adapter]:
    """Make an adapter for each of the model's layers, of one that the file has for all of them."""
    down, up, weights = parts["down"], parts["up"].flatten(1), [layer.weight for layer in target.layers.values()]
    if "middle" in parts:
        down = torch.einsum("abhw,bi->aihw", parts["middle"], down.flatten(1))
    rows, inner = [len(weight) for weight in weights], weights[0].shape[1:]
    if may_widen:
        inner = torch.Size([max(inner[0], down[0].numel() // inner[1:].numel()), *inner[1:]])
    if up.shape != (sum(rows), len(down)) or down[0].numel() != inner.numel():
        raise ValueError(
            f"{stem} is for a layer of {down[0].numel()} inputs and {len(up)} outputs, and this model's has "
            f"{inner.numel()} and {sum(rows)}. Was it made for another model?"
        )
    if not all(tensor.isfinite().all() for tensor in parts.values()):
        raise ValueError(f"{stem} has values that are not finite")
    bias = parts["bias difference"] / scale if "bias difference" in parts else parts.get("bias")

    def by_layer(tensor: torch.Tensor | None) -> Any:
        if tensor is None:
            return [None] * len(rows)
        return (tensor.roll(len(up) // 2, 0) if target.is_swapped else tensor).split(rows)

    adapters, magnitudes = {}, parts["magnitudes"].flatten() if "magnitudes" in parts else None
    for name, own, *others in zip(target.layers, *map(by_layer, (up, bias, magnitudes)), strict=True):
        # Adapters that were fused for the file are blocks along a diagonal.
        used = own.any(dim=0) if rows[1:] and own.any() else slice(None)
        shaped = own[:, used].reshape(len(own), -1, *[1] * (len(inner) - 1))
        adapters[name] = Adapter(down[used].reshape(-1, *inner), shaped, scale, *others)
    return adapters
