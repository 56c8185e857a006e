"""Checks for settings that accelerate would ignore in silence, as it applies them only to what it has prepared."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardtrain.library.guards import parameters_of
from shardtrain.sharding.fsdp.wrap import fsdp_units, is_sharded
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log
from shardtrain.utils.torch_internals import compute_dtype_of, leaves_gradients_scaled, prepared_by, unwrapped


def require_unprepared(accelerator: Any, name: str, model: nn.Module, optimizer: Any) -> None:
    """Refuse a prepared model or optimizer, since accelerate would save rank 0's shards and load them on every rank."""
    models, optimizers = prepared_by(accelerator)
    if is_sharded(model) and any(unwrapped(each) is unwrapped(model) for each in models):
        raise ShardtrainError(
            f'"{name}" is sharded, and accelerate would save only rank 0\'s part of it: '
            "do not pass it to `accelerator.prepare`"
        )
    if getattr(optimizer, "optimizer", optimizer) in optimizers and any(
        isinstance(parameter, DTensor) for parameter in parameters_of(optimizer)
    ):
        raise ShardtrainError(
            f'accelerate would give every rank the state that the optimizer of "{name}" has on rank 0: do not pass '
            "it to `accelerator.prepare`. To accumulate, step only `if accelerator.sync_gradients`."
        )


def watch_steps(accelerator: Any, optimizer: Any) -> None:
    """Refuse a step that a prepared optimizer would have skipped, or would have unscaled the gradients for."""

    def check(stepping: torch.optim.Optimizer, *arguments: Any) -> None:
        if not accelerator.sync_gradients:
            raise ShardtrainError(
                "`optimizer.step()` was called in the middle of `accelerator.accumulate`, which holds back only "
                "prepared optimizers: clip, step and zero the gradients only `if accelerator.sync_gradients`"
            )
        if accelerator.scaler is not None and leaves_gradients_scaled(accelerator.scaler, stepping):
            raise ShardtrainError(
                "`accelerator.backward` has scaled the loss for fp16, and accelerate unscales only for prepared "
                "optimizers: call `unscale_`, `step` and `update` on `accelerator.scaler`, or use a GradScaler of "
                "your own"
            )

    getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(check)


def watch_precision(accelerator: Any, name: str, model: nn.Module) -> None:
    """Warn if the accelerator's mixed precision does not reach the model's first forward pass."""
    units = fsdp_units(model)
    if accelerator.mixed_precision == "no" or not units or any(map(compute_dtype_of, units)):
        return

    def check(module: nn.Module, inputs: Any) -> None:
        handle.remove()
        is_fp32 = all(parameter.dtype == torch.float32 for parameter in module.parameters())
        if is_fp32 and not torch.is_autocast_enabled(accelerator.device.type) and accelerator.is_main_process:
            log.warning(
                f'"{name}" computes in fp32, since mixed_precision="{accelerator.mixed_precision}" applies only to '
                "prepared models: shard it with `compute_dtype`, or call it within `accelerator.autocast()`"
            )

    handle = model.register_forward_pre_hook(torch.compiler.disable(check))
