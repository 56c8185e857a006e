"""Hooks that send a stock model's attention to a chosen kernel, and leave padded tokens out of it.

The flash kernels take no mask. So where a mask only hides a batch's padding, each sample attends to its own keys in
a call of its own, which still fills a GPU at the sizes of the models that pad.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from shardtrain.sharding.attention_kernels import Attend


def route_attention(model: nn.Module, kernel: Attend | None, padding_mask: str | None) -> None:
    """Give the model's attention modules their hooks, if there is a `kernel` or a `padding_mask`.

    `padding_mask` names the modules' argument that is false for each sample's padding.
    """
    if kernel or padding_mask:
        router = _Router(kernel, padding_mask)
        for module in model.modules():
            if hasattr(module, "set_processor"):
                # Outermost, so that context parallelism's call of attention comes here too.
                module.register_forward_pre_hook(router.before, with_kwargs=True, prepend=True)
                module.register_forward_hook(router.after, always_call=True)


class _Router(TorchFunctionMode):
    def __init__(self, kernel: Attend | None, padding_mask: str | None) -> None:
        super().__init__()
        self._kernel, self._padding_mask = kernel, padding_mask
        self._is_active = False
        # How many tokens each mask hides in each sample. A pass gives its blocks the same few masks, also to recompute.
        self._counts = WeakTensorKeyDictionary()
        self._hidden: list[int] = []

    def before(self, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        # With nothing to do, a compiled block stays in one piece.
        mask = keywords.get(self._padding_mask) if self._padding_mask else None
        if torch.is_grad_enabled() and (self._kernel or mask is not None):
            self._begin(mask)

    def after(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if self._is_active:
            self._end()

    @torch.compiler.disable
    def _begin(self, mask: torch.Tensor | None) -> None:
        if mask is not None and mask not in self._counts:
            self._counts[mask] = _count_hidden(mask)
        self._hidden = [] if mask is None else self._counts[mask]
        self._is_active = True
        self.__enter__()

    @torch.compiler.disable
    def _end(self) -> None:
        self._is_active = False
        self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))

    @torch.compiler.disable
    def _attend(self, query: Any, key: Any, value: Any, *others: Any, **options: Any) -> torch.Tensor:
        options |= dict(zip(("attn_mask", "dropout_p", "is_causal"), others, strict=False))
        attend = self._kernel or scaled_dot_product_attention
        if not self._hidden or options.get("attn_mask") is None:
            return attend(query, key, value, **options)
        # Each sample's own keys come first, in their order.
        orders = options.pop("attn_mask").flatten(1).logical_not().argsort(dim=1, stable=True)
        outputs = []
        samples = zip(query.split(1), key.split(1), value.split(1), orders, self._hidden, strict=True)
        for own_query, *key_and_value, order, hidden in samples:
            kept = [each.index_select(2, order[:-hidden]) if hidden else each for each in key_and_value]
            outputs.append(attend(own_query, *kept, **options).transpose(1, 2))
        # Joined with the tokens before the heads, as the stock code wants them next.
        return torch.cat(outputs).transpose(1, 2)


def _count_hidden(mask: torch.Tensor) -> list[int]:
    """Wait for the device, as the stock code of the models that pad does in every pass anyway."""
    return mask.logical_not().sum(dim=1).tolist()
