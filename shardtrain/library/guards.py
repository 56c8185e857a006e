"""Hooks that refuse what FSDP would get wrong in silence in a user's loop. The trainer's models have none."""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardtrain.sharding.fsdp.wrap import reshard
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.torch_internals import (
    ManagedParameter,
    all_modules,
    holds_unreduced_gradients,
    in_backward_pass,
    managed_parameters,
    parameter_table,
    refresh_gradient_dtypes,
    stock_class,
)

Units = dict[Any, list[ManagedParameter]]

# The guarded models, each with the ids of the parameters that have trained in a forward pass.
_trained: WeakKeyDictionary[nn.Module, set[int]] = WeakKeyDictionary()
# The parameters that sharding has replaced and that something still holds, each with its model's class name.
_replaced = WeakIdKeyDictionary()


def guard(model: nn.Module, originals: Iterable[nn.Parameter]) -> None:
    """Watch a model that has just been sharded, and whose parameters used to be `originals`."""
    kept = set(map(id, model.parameters()))
    _replaced.update((parameter, _name_of(model)) for parameter in originals if id(parameter) not in kept)
    _trained[model] = set()
    model.register_forward_pre_hook(torch.compiler.disable(_before_forward), prepend=True)
    model.register_forward_hook(torch.compiler.disable(_after_forward))
    _add_global_hooks()


def require_synchronised(model: nn.Module) -> None:
    """Refuse parameters that have escaped FSDP, in any guarded part of `model`."""
    for module in model.modules():
        if module in _trained:
            units = _units(module)
            _require_in_place(module, units)
            _require_managed(module, units)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def require_current_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimizer that would update tensors which no model reads."""
    for parameter in parameters_of(optimizer):
        if parameter.requires_grad and parameter in _replaced:
            raise ShardtrainError(
                f"this {type(optimizer).__name__} holds the parameters that {_replaced[parameter]} had before "
                "it was sharded, so it would train nothing: build the optimizer after `shard`"
            )


def _before_forward(model: nn.Module, inputs: Any) -> None:
    units, trained = _units(model), _trained[model]
    _require_in_place(model, units)
    if torch.is_grad_enabled():
        _require_managed(model, units)
    for unit, managed in units.items():
        training = [each.sharded for each in managed if each.sharded.requires_grad]
        if not trained.issuperset(map(id, training)):
            _require_one_dtype(model, training)
            refresh_gradient_dtypes(unit)
            trained.update(map(id, training))


def _after_forward(model: nn.Module, inputs: Any, output: Any) -> None:
    """Free the gathered weights if no backward pass will. `parameters()` would yield them, and they would go stale."""
    if not torch.is_grad_enabled():
        reshard(model)


@cache
def _add_global_hooks() -> None:
    """Hook all optimizers and modules, since nothing leads from a model to the optimizers and wrappers that hold it."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_module_module_registration_hook(_before_nesting)


def _before_nesting(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and isinstance(child, FSDPModule) and child in _trained:
        raise ShardtrainError(
            f"this {_name_of(child)} is sharded, which already averages its gradients: "
            "pass it neither to `accelerator.prepare` nor to DDP"
        )


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _replaced:
        require_current_parameters(optimizer)
    if in_backward_pass():
        return  # A loop that steps here has an optimizer for each parameter, too many to walk the models for.
    parameters = parameters_of(optimizer)
    held, has_plain = set(map(id, parameters)), not all(isinstance(parameter, DTensor) for parameter in parameters)
    for model in list(_trained):
        units = _units(model)
        if has_plain and dist.is_initialized():
            _require_managed(model, units, held)  # peft's wrapper calls `forward` without its hooks.
        for unit, managed in units.items():
            if any(id(each.gathered) in held for each in managed):
                raise ShardtrainError(
                    f"this {type(optimizer).__name__} holds gathered copies of {_name_of(model)}'s weights, so it "
                    "would train nothing: build the optimizer before the forward pass, or after the backward pass"
                )
            if any(id(each.sharded) in held for each in managed):
                if holds_unreduced_gradients(unit):
                    raise ShardtrainError(
                        f"{_name_of(model)} has gradients that the ranks have not reduced: run the last forward and "
                        "backward pass of each update outside `no_sync`"
                    )
                unit.reshard()  # The next forward pass would otherwise reuse weights from before this step.


def _require_in_place(model: nn.Module, units: Units) -> None:
    for managed in units.values():
        for module, name, sharded, gathered in managed:
            current = parameter_table(module).get(name)
            if current is None or (current is not sharded and current is not gathered):
                place = next((f"{path}." for path, each in model.named_modules() if path and each is module), "")
                raise ShardtrainError(
                    f"{_name_of(model)}: {place}{name} was replaced or removed after sharding, and FSDP would go on "
                    "using the old one: change the model before `shard`"
                )


def _require_managed(model: nn.Module, units: Units, among: set[int] | None = None) -> None:
    """Refuse the parameters that train outside FSDP, or only those whose ids are in `among`."""
    if dist.get_world_size() == 1:
        return  # It has no other rank to drift away from.
    known = {id(tensor) for managed in units.values() for each in managed for tensor in (each.sharded, each.gathered)}
    loose = [
        parameter
        for module in all_modules(model)
        for parameter in parameter_table(module).values()
        if parameter is not None and parameter.requires_grad and id(parameter) not in known
    ]
    if loose := [parameter for parameter in loose if among is None or id(parameter) in among]:
        raise ShardtrainError(
            f"{_name_of(model)}: nothing synchronises {first_few(_names(model, loose), 3)}, so the ranks would drift "
            "apart. Add or unfreeze what trains before `shard`, or pass a LoraConfig as `load_sharded`'s `adapter`. "
            "If they are not to train, freeze them."
        )


def _require_one_dtype(model: nn.Module, training: list[nn.Parameter]) -> None:
    examples = {parameter.dtype: parameter for parameter in training}
    if len(examples) > 1:
        reshard(model)
        found = " and ".join(f"{_names(model, [parameter])[0]} in {dtype}" for dtype, parameter in examples.items())
        raise ShardtrainError(
            f"{_name_of(model)}: an FSDP unit cannot train weights of several dtypes, such as {found}. "
            "Store all that trains in fp32, and pass `compute_dtype` to compute in less."
        )


def _units(model: nn.Module) -> Units:
    return {unit: managed_parameters(unit) for unit in all_modules(model) if isinstance(unit, FSDPModule)}


def _names(model: nn.Module, parameters: list[nn.Parameter]) -> list[str]:
    wanted = set(map(id, parameters))
    return [name for name, parameter in model.named_parameters() if id(parameter) in wanted]


def _name_of(model: nn.Module) -> str:
    return stock_class(model).__name__
