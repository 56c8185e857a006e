"""The names that a plug-in may use. docs/plugins.md describes them."""

import inspect
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from shardtrain.algorithms.algorithm import Algorithm, Phase
from shardtrain.algorithms.on_policy import OnPolicy
from shardtrain.algorithms.registry import ALGORITHMS
from shardtrain.algorithms.rewards import REWARDS, Reward
from shardtrain.checkpoint.manifest import Export
from shardtrain.config.groups.families import DiffusionSettings, FlowMatchingSettings, TextLengthSettings
from shardtrain.config.groups.optimizers import AdamSettings, WeightDecaySettings
from shardtrain.config.options import OPTIONS, setting, settings_group
from shardtrain.config.registry import Component, Registry
from shardtrain.data.conditions import with_dropout
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import Column, PictureField, TextField
from shardtrain.data.media.images import from_image, to_image
from shardtrain.data.media.transforms import TRANSFORMS, Transform
from shardtrain.distributed.device import constant, send
from shardtrain.export.model_files import model_export
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.families.base.controls import Concatenation, Inpainting
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Encoder, Models
from shardtrain.families.base.family import Distillation, Family, Inputs
from shardtrain.families.base.ip_adapter import IpAdapterSupport
from shardtrain.families.base.language_model import LanguageModelFamily
from shardtrain.families.base.objectives import Diffusion, FlowMatching
from shardtrain.families.base.support import (
    DREAMBOOTH_DEFAULTS,
    ControlNetSupport,
    FineTuningSupport,
    InpaintingControlNetSupport,
    LatentControlNetSupport,
    LoraSupport,
    TextualInversionSupport,
)
from shardtrain.families.base.text_to_image import TextLimit, TextToImage
from shardtrain.families.base.text_to_video import TextToVideo
from shardtrain.families.registry import FAMILIES
from shardtrain.methods.context import Context, Loss
from shardtrain.methods.controlnet import ControlNet
from shardtrain.methods.full import Full
from shardtrain.methods.lora import Lora
from shardtrain.methods.method import Method
from shardtrain.methods.registry import METHODS
from shardtrain.methods.roles import AveragedRole, FrozenRole, Role, TrainedRole
from shardtrain.metrics.metric import Metric
from shardtrain.metrics.registry import METRICS
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.lists import ParameterList, in_lists
from shardtrain.optim.optimizer import Optimizer, StateEntry
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.sharding.context.plans import ContextPlan, Cut
from shardtrain.sharding.weights.blueprint import Blueprint, InitRecorder
from shardtrain.sharding.weights.lazy import LazyTensor
from shardtrain.utils import foreach
from shardtrain.utils.errors import ShardtrainError, did_you_mean
from shardtrain.utils.files import read_json
from shardtrain.utils.log import log
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.torch_internals import is_tracing

__all__ = [
    "DREAMBOOTH_DEFAULTS",
    "AdamSettings",
    "AdamW",
    "Algorithm",
    "AveragedRole",
    "Blueprint",
    "Column",
    "Concatenation",
    "Context",
    "ContextPlan",
    "ControlNet",
    "ControlNetSupport",
    "Cut",
    "Diffusion",
    "DiffusionSettings",
    "Distillation",
    "Draws",
    "Encoder",
    "Encoding",
    "Export",
    "Family",
    "FineTuningSupport",
    "FlowMatching",
    "FlowMatchingSettings",
    "FrozenRole",
    "Full",
    "InitRecorder",
    "Inpainting",
    "InpaintingControlNetSupport",
    "Inputs",
    "IpAdapterSupport",
    "LanguageModelFamily",
    "LatentControlNetSupport",
    "LazyTensor",
    "Lora",
    "LoraSupport",
    "Loss",
    "Method",
    "Metric",
    "ModelLocation",
    "Models",
    "OnPolicy",
    "Optimizer",
    "ParameterList",
    "Phase",
    "PictureField",
    "Reward",
    "Role",
    "ShardtrainError",
    "StateEntry",
    "TextField",
    "TextLengthSettings",
    "TextLimit",
    "TextToImage",
    "TextToVideo",
    "TextualInversionSupport",
    "TrainedRole",
    "Transform",
    "VaeCodec",
    "WeightDecaySettings",
    "constant",
    "foreach",
    "from_image",
    "in_lists",
    "is_tracing",
    "log",
    "model_export",
    "read_json",
    "register",
    "send",
    "setting",
    "settings_group",
    "to_image",
    "with_dropout",
]

_Class = TypeVar("_Class", bound=type[Component])
_REGISTRIES: dict[type, Registry[Any]] = {
    Family: FAMILIES,
    Method: METHODS,
    Algorithm: ALGORITHMS,
    Reward: REWARDS,
    Metric: METRICS,
    Optimizer: OPTIMIZERS,
    Transform: TRANSFORMS,
}


def register(component: _Class) -> _Class:
    """Make a component, such as a family or a reward, known by its `name`. Use it as a decorator."""
    registry = next((each for base, each in _REGISTRIES.items() if issubclass(component, base)), None)
    title, name = component.__name__, vars(component).get("name")
    if registry is None:
        raise ShardtrainError(f"{title} is no family, method, algorithm, reward, metric, optimizer or transform")
    if not isinstance(name, str) or name != name.strip().lower():
        raise ShardtrainError(f"{title} needs a `name` of its own, in lower case")
    _check_members(component)
    if issubclass(component, Family):
        for support in component.supports:
            _check_members(support)
        for other in FAMILIES:
            if shared := {*other.pipelines()} & {*component.pipelines()}:
                raise ShardtrainError(f"{title} would never be used: {min(shared)} belongs to the family {other.name}")
    return registry.register(component)


def _check_members(component: type[Component]) -> None:
    """Refuse what would otherwise be dropped in silence, or fail only in the runs that come to need it."""
    title = component.__name__
    ours = [base for base in component.__mro__ if base.__module__.startswith("shardtrain.")]
    declared = {
        name for base in ours for name, kind in inspect.get_annotations(base).items() if "ClassVar" in str(kind)
    }
    # A support has no name, and a family's pipeline is declared as its instances' own.
    needed = (declared - {"name"}) | ({"pipeline"} if issubclass(component, Family) else set())
    lacking = {*getattr(component, "__abstractmethods__", ()), *(n for n in needed if not hasattr(component, n))}
    if lacking:
        raise ShardtrainError(f"{title} lacks {', '.join(sorted(lacking))}")
    for group in component.settings_groups:
        if not is_dataclass(group) or any(each.metadata and each.name not in OPTIONS for each in fields(group)):
            raise ShardtrainError(f"{title}: {group.__name__} needs @settings_group, above its @dataclass")
    for name in component.defaults:
        if name not in OPTIONS:
            raise ShardtrainError(
                f'{title} has a default for "{name}", which is no setting{did_you_mean(name, OPTIONS)}'
            )
