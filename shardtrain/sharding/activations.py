"""Gradient checkpointing that also works for a frozen model in eval mode."""

from typing import Any

from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def checkpoint_activations(model: Any) -> None:
    """Call after `train()` or `eval()`."""
    if not isinstance(model, PreTrainedModel):
        model.enable_gradient_checkpointing()
        return
    model.activation_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            # transformers checkpoints only layers in train mode. Dropout follows the flags of the layer's
            # children, which stay as they are.
            module.training = True
