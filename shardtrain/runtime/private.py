"""Every use of a private API of torch or transformers. Start here when a new release breaks something."""

import copy
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["keep_hidden_states_available", "TorchDispatchMode", "lerp_all", "scale_all", "stock_class", "tree_map_only", "unwrapped_copy"]

_FSDP_ATTRIBUTES = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_use_orig_params")
_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_load_state_dict_post_hooks",
    "_load_state_dict_pre_hooks",
    "_state_dict_pre_hooks",
)


def scale_all(tensors: list[torch.Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def lerp_all(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before `fully_shard` renamed it."""
    return next(cls for cls in type(module).__mro__ if issubclass(cls, nn.Module) and not issubclass(cls, FSDPModule))


def keep_hidden_states_available(unit: nn.Module) -> None:
    """transformers looks up what a model can output by its class, which `fully_shard` has just replaced."""
    if hasattr(unit, "_can_record_outputs"):
        from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

        _CAN_RECORD_REGISTRY[unit] = unit._can_record_outputs


def unwrapped_copy(model: nn.Module, replacements: dict[int, torch.Tensor]) -> nn.Module:
    """A deep copy without any trace of FSDP, with the tensors of the given ids replaced.

    Unlike a model rebuilt from its config, the copy keeps adapters and attention processors.
    """
    memo: dict[int, Any] = dict(replacements)
    for module in model.modules():
        memo[id(module)] = object.__new__(stock_class(module))
    # `deepcopy` remembers objects by id, so these must all stay alive until it has finished.
    states = [(module, _state_without_fsdp(module)) for module in model.modules()]
    for module, state in states:
        vars(memo[id(module)]).update(copy.deepcopy(state, memo))
    return memo[id(model)]


def _state_without_fsdp(module: nn.Module) -> dict[str, Any]:
    state = {name: value for name, value in vars(module).items() if not name.startswith(_FSDP_ATTRIBUTES)}
    for table in _HOOK_TABLES:
        state[table] = type(state[table])((key, hook) for key, hook in state[table].items() if not _is_fsdp_hook(hook))
    return state


def _is_fsdp_hook(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed.fsdp")
