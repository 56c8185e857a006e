"""Building models with no memory behind their parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from shardtrain.distributed.device import seeded
from shardtrain.sharding.weights.lazy import LazyTensor, Weights, pretrained_weights
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.seeds import derive_seed
from shardtrain.utils.torch_internals import TorchDispatchMode

_CPU = torch.device("cpu")
_aten = torch.ops.aten
_OVERWRITES = (_aten.copy_, _aten.fill_, _aten.normal_, _aten.uniform_, _aten.zero_)


@dataclass
class Blueprint:
    """A model on the meta device, and where each of its weights will come from."""

    model: Any
    weights: Weights

    def copy(self) -> "Blueprint":
        """Make a second skeleton without running the constructor, which can take seconds and gigabytes."""
        buffers = {id(buffer): buffer.detach() for buffer in self.model.buffers()}
        return Blueprint(deepcopy(self.model, buffers), self.weights)


def empty_model(model_class: Any, config: dict[str, Any]) -> Any:
    """Build a diffusers or transformers model on the meta device, in eval mode."""
    note_progress()
    with init_empty_weights(include_buffers=False):
        if hasattr(model_class, "from_config"):
            model = model_class.from_config(config)
        else:
            model = model_class(model_class.config_class.from_dict(config))
    if hasattr(model, "tie_weights"):
        model.tie_weights()  # Moving to the meta device unties them.
    return model.eval()


def pretrained_blueprint(model_class: Any, location: ModelLocation) -> Blueprint:
    model = empty_model(model_class, location.config())
    return Blueprint(model, pretrained_weights(model, location))


class InitRecorder(TorchDispatchMode):
    """A record of how stock code initialises meta parameters, so that each can be made later, on its own.

    `reset_parameters` is no substitute: it misses what only `__init__` does, such as a ControlNet's zero
    convolutions, and what it draws depends on the order of the calls.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._steps: dict[torch.UntypedStorage, list[Callable[[torch.Tensor], object]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not (isinstance(result, torch.Tensor) and result.is_meta):
            return result
        if func.overloadpacket is _aten._to_copy:
            source = args[0]
            self._steps[result.untyped_storage()] = (
                list(self._steps.get(source.untyped_storage(), []))
                if source.is_meta
                else [lambda tensor: tensor.copy_(source.detach())]
            )
        elif args and result is args[0] and func.overloadpacket.__name__.endswith("_"):
            steps = self._steps.setdefault(result.untyped_storage(), [])
            if func.overloadpacket in _OVERWRITES and result.nbytes == result.untyped_storage().nbytes():
                steps.clear()
            view = (result.size(), result.stride(), result.storage_offset())
            steps.append(lambda tensor: func(tensor.as_strided(*view), *args[1:], **kwargs))
        return result

    @contextmanager
    def building(self) -> Iterator["InitRecorder"]:
        """Put the parameters made in a block on the meta device, and record their initialisation."""
        # Seeded, since a constructor may draw a value before it makes a parameter of it.
        with seeded(derive_seed(self._seed, "construct"), _CPU), init_empty_weights(include_buffers=False), self:
            yield self

    def weights(self, model: nn.Module, component: str) -> Weights:
        """Return the recorded parameters of `model`. Each depends only on the seed and on its name."""
        return {
            name: LazyTensor.computed(parameter.shape, partial(self._replay, steps, parameter.shape, component, name))
            for name, parameter in model.named_parameters()
            if (steps := self._steps.get(parameter.untyped_storage()))
        }

    def _replay(self, steps: list[Callable[[torch.Tensor], object]], shape: torch.Size, *name: str) -> torch.Tensor:
        tensor = torch.empty(shape)
        with torch.no_grad(), seeded(derive_seed(self._seed, "init", *name), _CPU):
            for step in steps:
                step(tensor)
        return tensor
