"""All uses of other libraries' private APIs, apart from `foreach`. Start here when a release breaks something."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.fx.experimental._config
from torch import nn
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.amp.grad_scaler import OptState
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_any_only, tree_leaves, tree_map_only

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_any_only", "tree_leaves", "tree_map_only"]

# What fake tensors raise for an operation that real ones could do.
UNTRACEABLE = (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException)

# torch 2.13 renamed these two, and deprecated the old names.
all_gather_flat: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_flat: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_FLAT_PARAMETER = "_flat_param"
_WRAPPER_ATTRIBUTES = (
    "__composable_api",
    "_is_fsdp_managed_module",
    "_fsdp_use_orig_params",
    "_compiled_call_impl",
    _FLAT_PARAMETER,
)
_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_load_state_dict_post_hooks",
    "_load_state_dict_pre_hooks",
    "_state_dict_pre_hooks",
)
# The modules whose hooks serve only a sharded model.
_HOOK_SOURCES = (
    "torch.distributed.fsdp",
    "shardtrain.library.agreement",
    "shardtrain.sharding.attention",
    "shardtrain.sharding.context.parallel",
    "shardtrain.library.guards",
    "shardtrain.library.accelerate.checks",
)


def local_shard(tensor: DTensor) -> torch.Tensor:
    """Return what `to_local` does, without its autograd node, which costs several times as much."""
    return tensor._local_tensor


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameters as a dict to change in place. `setattr` is thirty times slower."""
    return module._parameters


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return what `modules()` yields, several times sooner, but in another order and with shared ones repeated."""
    modules = [model]
    for module in modules:
        if module._modules:
            modules.extend([child for child in module._modules.values() if child is not None])
    return modules


def empty_pinned_cache() -> None:
    torch._C._host_emptyCache()


def allow_recompiles(limit: int) -> None:
    torch._dynamo.config.recompile_limit = limit
    torch._dynamo.config.accumulated_recompile_limit = 8 * limit


def keep_sizes_apart() -> None:
    """Stop the compiler from taking sizes that happen to be equal for one, which the next bucket would disprove."""
    torch.fx.experimental._config.use_duck_shape = False


def keep_compiled_code_in(folder: Path) -> None:
    """Move Inductor's and Triton's caches, unless the user has. torch itself sets the variable to its default."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def argument_of(operation: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return an argument of a dispatched operation, or None if it was left at its default."""
    return (dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | kwargs).get(name)


def after_each_compilation(action: Callable[[], None]) -> None:
    torch._dynamo.on_compile_end(lambda *arguments: action())


def new_8bit_moment(optimizer: Any, parameter: torch.Tensor, *, signed: bool) -> torch.Tensor:
    with torch.no_grad():
        return optimizer._new_buffer(parameter, signed)


def to_float8(matrix: torch.Tensor, *, by_rows: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return e4m3 values, and the powers of two that they were multiplied by: one for each row, or one in all."""
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

    scales = tensor_to_scale(
        matrix,
        torch.float8_e4m3fn,
        scaling_granularity=ScalingGranularity.AXISWISE if by_rows else ScalingGranularity.TENSORWISE,
        axiswise_dim=-1 if by_rows else None,
        round_scales_to_power_of_2=True,
    )
    return to_fp8_saturated(matrix.float() * scales, torch.float8_e4m3fn), scales


def float8_product(
    left: torch.Tensor,
    row_scales: torch.Tensor,
    right: torch.Tensor,
    column_scales: torch.Tensor,
    dtype: torch.dtype,
    *,
    fast: bool,
) -> torch.Tensor:
    """Multiply two float8 matrices, and undo their scales. `fast` lets the GPU accumulate with less precision."""
    from torchao.float8.float8_ops import addmm_float8_unwrapped

    return addmm_float8_unwrapped(left, row_scales, right, column_scales, dtype, use_fast_accum=fast)


def is_tracing() -> bool:
    """Say whether tensors are fake, and so have no values to look at."""
    return active_fake_mode() is not None


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def clone_store(store: Any) -> dist.Store:
    """Open a second connection to a store. Before 2.14, torch's type stubs lack the method."""
    return store.clone()


def keep_hidden_states_available(unit: nn.Module) -> None:
    """Register a unit's outputs anew. transformers looks them up by class, which `fully_shard` has replaced."""
    if hasattr(unit, "_can_record_outputs"):
        from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

        _CAN_RECORD_REGISTRY[unit] = unit._can_record_outputs


class ManagedParameter(NamedTuple):
    """A parameter's two tensors, one of which FSDP2 swaps into `module` under `name`."""

    module: nn.Module
    name: str
    sharded: nn.Parameter
    # None until the unit first runs.
    gathered: nn.Parameter | None


def managed_parameters(unit: nn.Module) -> list[ManagedParameter]:
    """Return the parameters that an FSDP2 unit gathers itself."""
    return [
        ManagedParameter(each._module_info.module, each._module_info.param_name, each.sharded_param, _gathered(each))
        for group in _parameter_groups(unit)
        for each in group.fsdp_params
    ]


def _gathered(parameter: Any) -> nn.Parameter | None:
    return getattr(parameter, "_unsharded_param", None)


def holds_unreduced_gradients(unit: nn.Module) -> bool:
    return any(
        each.unsharded_accumulated_grad is not None or getattr(_gathered(each), "grad", None) is not None
        for group in _parameter_groups(unit)
        for each in group.fsdp_params
    )


def refresh_gradient_dtypes(unit: nn.Module) -> None:
    """Recompute a unit's gradient dtypes, which FSDP2 takes from the parameters that train when it first runs."""
    for group in _parameter_groups(unit):
        group._init_mp_dtypes()


def compute_dtype_of(unit: Any) -> torch.dtype | None:
    return unit._get_fsdp_state()._mp_policy.param_dtype


def stage_shards(
    unit: nn.Module,
    start: Callable[[list[torch.Tensor]], Any],
    arrived: Callable[[Any], AbstractContextManager[list[torch.Tensor]]],
) -> None:
    """Call `start` with a unit's shards whenever FSDP2 begins to gather them, which may be ahead of time.

    When the unit is due, `arrived` gets what `start` returned, and FSDP reads the tensors that it yields instead.
    """
    for group in _parameter_groups(unit):
        _stage_group(group, start, arrived)


def _stage_group(group: Any, start: Callable[..., Any], arrived: Callable[..., Any]) -> None:
    unshard, wait_for_unshard = group.unshard, group.wait_for_unshard
    started: list[Any] = []

    def use(shards: list[torch.Tensor]) -> None:
        for each, shard in zip(group.fsdp_params, shards, strict=True):
            each._sharded_param_data = shard

    def staging_unshard(*args: Any, **kwargs: Any) -> None:
        was_pending = group._all_gather_result is not None
        unshard(*args, **kwargs)
        if group._all_gather_result is not None and not was_pending:
            started[:] = [start([each._sharded_param_data for each in group.fsdp_params])]

    def staged_wait() -> None:
        if not started:
            return wait_for_unshard()
        own = [each._sharded_param_data for each in group.fsdp_params]
        with arrived(started.pop()) as copies:
            use(copies)
            try:
                wait_for_unshard()
            finally:
                use(own)

    group.unshard, group.wait_for_unshard = staging_unshard, staged_wait


@contextmanager
def around_communication(
    units: Iterable[nn.Module], decorate: Callable[[Any], Any], *, with_starts: bool
) -> Iterator[None]:
    """Decorate, for a block, the calls in which FSDP2 waits for collectives or starts them too. They may nest."""
    with ExitStack() as stack:
        for group in (group for unit in units for group in _parameter_groups(unit)):
            for name in (*["unshard"] * with_starts, "wait_for_unshard", "post_backward", "finalize_backward"):
                if name in vars(group):
                    stack.callback(setattr, group, name, getattr(group, name))
                else:
                    stack.callback(delattr, group, name)
                setattr(group, name, decorate(getattr(group, name)))
        yield


def _parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    # Older releases of torch have at most one group for each unit.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def plain_tensors(tensor: Any) -> list[torch.Tensor]:
    """Return the tensors that hold the data of a subclass, such as a quantised weight, or else `tensor` itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [plain for name in tensor.__tensor_flatten__()[0] for plain in plain_tensors(getattr(tensor, name))]


def quantises_its_state(optimizer: torch.optim.Optimizer) -> bool:
    """Recognise torchao's low-bit optimizers before their first step has made any state."""
    return hasattr(optimizer, "_subclass_zeros") and getattr(optimizer, "block_size", None) != float("inf")


def prepared_by(accelerator: Any) -> tuple[list[nn.Module], list[torch.optim.Optimizer]]:
    """Return the models and the optimizers that have been through `accelerator.prepare`."""
    return accelerator._models, [wrapper.optimizer for wrapper in accelerator._optimizers]


def leaves_gradients_scaled(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """Say whether `scaler` has scaled a loss, and has no part in the step that `optimizer` is about to take."""
    stage = scaler._per_optimizer_states.get(id(optimizer), {}).get("stage", OptState.READY)
    # A fused optimizer is handed `found_inf`, and unscales by itself.
    return scaler._scale is not None and stage is not OptState.UNSCALED and not hasattr(optimizer, "found_inf")


def fp32_patterns(model: nn.Module, *, strict: bool = False) -> list[str]:
    """Return the names of the layers that a stock model asks to have in fp32."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict" if strict else "_keep_in_fp32_modules", None) or []
    return [patterns] if isinstance(patterns, str) else list(patterns)


def expected_surplus(model: nn.Module) -> list[str]:
    """Return the patterns of the keys that a stock class knows published files to have, and has no use for."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or [])


def stock_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that `module` had before `fully_shard` renamed it."""
    return next(cls for cls in type(module).__mro__ if issubclass(cls, nn.Module) and not issubclass(cls, FSDPModule))


def unwrapped(module: nn.Module) -> nn.Module:
    """Take off any wrappers of FSDP1, DDP, `torch.compile`, activation checkpointing and `get_peft_model`."""
    if isinstance(module, FullyShardedDataParallel | DistributedDataParallel):
        return unwrapped(module.module)
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    if hasattr(type(module), "get_base_model") and "peft_config" in dir(type(module)):
        return unwrapped(module.get_base_model())  # type: ignore[operator]
    return module


def named_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """List the children as a state dict does: unlike the public method, one with two names appears under both."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the entries of a state dict that are not a child's, without running its hooks."""
    skipped = {_FLAT_PARAMETER, *module._non_persistent_buffers_set}
    entries = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in entries.items() if tensor is not None and name not in skipped}


def holds_flat_parameter(model: nn.Module) -> bool:
    """Say whether `model` is the inside of an FSDP1 wrapper."""
    return not isinstance(model, FullyShardedDataParallel) and (
        _FLAT_PARAMETER in model._parameters or _FLAT_PARAMETER in vars(model)
    )


def unwrapped_copy(model: nn.Module, replacements: dict[int, torch.Tensor]) -> nn.Module:
    """Deep-copy a model without any trace of a wrapper or of FSDP, replacing the tensors of the given ids.

    Unlike a model rebuilt from its config, the copy keeps adapters and attention processors.
    """
    memo: dict[int, Any] = dict(replacements)
    originals = {unwrapped(module): None for module in unwrapped(model).modules()}
    for module in originals:
        memo[id(module)] = object.__new__(stock_class(module))
    for module in model.modules():
        if unwrapped(module) in originals:
            memo[id(module)] = memo[id(unwrapped(module))]
    # `deepcopy` remembers objects by id, so these must all stay alive until it has finished.
    states = [(module, _state_without_wrappers(module)) for module in originals]
    for module, state in states:
        vars(memo[id(module)]).update(copy.deepcopy(state, memo))
    return memo[id(model)]


def _state_without_wrappers(module: nn.Module) -> dict[str, Any]:
    state = {name: value for name, value in vars(module).items() if not name.startswith(_WRAPPER_ATTRIBUTES)}
    state["_parameters"] = {name: value for name, value in module._parameters.items() if name != _FLAT_PARAMETER}
    for table in _HOOK_TABLES:
        state[table] = type(state[table])((key, hook) for key, hook in state[table].items() if not _is_fsdp_hook(hook))
    return state


def _is_fsdp_hook(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)
    return (getattr(function, "__module__", None) or "").startswith(_HOOK_SOURCES)


def current_names(model: Any, stored: Iterable[str], state: dict[str, torch.Tensor]) -> list[str]:
    """Rename the keys of a file as transformers does when it loads one. Its classes have moved their layers since."""
    if not hasattr(model, "base_model_prefix"):
        return list(stored)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    return [
        key if key in state else rename_source_key(key, renamings, [], model.base_model_prefix, state)[0]
        for key in stored
    ]
