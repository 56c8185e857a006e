"""Activation checkpointing, which also works for a frozen model in eval mode."""

from collections import deque
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from shardtrain.utils.torch_internals import TorchDispatchMode, argument_of, tree_map_only

# From the least recomputation to the most.
RECOMPUTE_MODES = ("off", "selective", "all_but_attention", "full")

_ATTENTION_OPS = [
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default
    for kernel in ("cudnn_attention", "efficient_attention", "flash_attention", "flash_attention_for_cpu")
]
# Selective recomputation keeps the outputs of these, which are nearly all of a block's arithmetic.
_EXPENSIVE_OPS = [
    *(getattr(torch.ops.aten, name).default for name in ("addmm", "baddbmm", "bmm", "convolution", "mm", "_scaled_mm")),
    *_ATTENTION_OPS,
]


def checkpoint_activations(model: Any, mode: str = "full", blocks: int | None = None) -> None:
    """Recompute each block's activations in the backward pass. Call this after `train()` or `eval()`.

    With `blocks`, a diffusers model recomputes only the first so many that it runs. Their activations would be the
    longest in memory.
    """
    if mode == "off":
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if mode == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _EXPENSIVE_OPS)
    elif mode == "all_but_attention":
        options["context_fn"] = _keeping_attention
    if isinstance(model, PreTrainedModel):
        _checkpoint_text_encoder(model, options)
        return
    places: dict[int, int] = {}

    def run(block: Any, *inputs: Any) -> Any:
        if blocks is not None and places.setdefault(id(block), len(places)) >= blocks:
            return block(*inputs)
        return checkpoint(block.__call__, *inputs, **options)

    model.enable_gradient_checkpointing(run)


def _checkpoint_text_encoder(model: Any, options: dict[str, Any]) -> None:
    model.activation_checkpointing_enable(options)
    model.disable_input_require_grads()
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            # transformers checkpoints only layers in train mode. Dropout follows the flags of the layer's
            # children, which stay as they are.
            module.training = True


def _keeping_attention() -> tuple["_KeptAttention", "_KeptAttention"]:
    """Return the contexts of one block's forward pass and of its recomputation."""
    kept: deque[Any] = deque()
    return _KeptAttention(kept, is_recomputing=False), _KeptAttention(kept, is_recomputing=True)


class _KeptAttention(TorchDispatchMode):
    """Attention's results, which recomputation takes from the forward pass.

    They are copies, unlike those of torch's selective checkpointing: compiled code reuses the memory of a result
    that it does not need again, and torch would not notice.
    """

    def __init__(self, kept: deque[Any], *, is_recomputing: bool) -> None:
        super().__init__()
        self._kept, self._is_recomputing = kept, is_recomputing

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled blocks run compiled. Their calls of attention still come here."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Skipping attention that has dropout would shift the block's later draws.
        if func not in _ATTENTION_OPS or argument_of(func, "dropout_p", args, kwargs):
            return func(*args, **kwargs)
        if self._is_recomputing:
            return self._kept.popleft()
        result = func(*args, **kwargs)
        self._kept.append(tree_map_only(torch.Tensor, torch.clone, result))
        return result
