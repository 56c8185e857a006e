"""This activation checkpointing also works for a frozen model in eval mode."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

# From the least recomputation to the most.
RECOMPUTE_MODES = ("off", "selective", "full")

# Selective recomputation keeps the outputs of these, which are nearly all of a block's arithmetic.
_DEAR_OPERATIONS = [
    getattr(torch.ops.aten, name).default
    for name in (
        *("addmm", "baddbmm", "bmm", "convolution", "mm", "_scaled_mm"),
        *(f"_scaled_dot_product_{kernel}_attention" for kernel in ("cudnn", "efficient", "flash")),
        "_scaled_dot_product_flash_attention_for_cpu",
    )
]


def checkpoint_activations(model: Any, mode: str = "full") -> None:
    """Recompute each block's activations in the backward pass. Call this after `train()` or `eval()`."""
    if mode == "off":
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if mode == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _DEAR_OPERATIONS)
    if not isinstance(model, PreTrainedModel):
        model.enable_gradient_checkpointing(lambda block, *inputs: checkpoint(block.__call__, *inputs, **options))
        return
    model.activation_checkpointing_enable(options)
    model.disable_input_require_grads()
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            # transformers checkpoints only layers in train mode. Dropout follows the flags of the layer's
            # children, which stay as they are.
            module.training = True
