"""Hooks on a stock transformer that divide each sample's tokens among a group of ranks.

All ranks of a group pass the same inputs, and get the whole output. Between the two, each holds only its own tokens,
except in attention, where it holds its own heads of all tokens instead, as in DeepSpeed's Ulysses. With the same loss
on each rank, the mean of their gradients is that of one process.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from shardtrain.distributed.context_group import ContextGroup
from shardtrain.sharding.context.plans import PLANS, TEXT, Cut, check_context_size
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.torch_internals import stock_class, tree_leaves

# The arguments of a call by their names, which a hook may change.
_Arguments = dict[str, Any]


class _Tokens:
    """How one model's tokens are divided in its current pass."""

    def __init__(self, group: ContextGroup) -> None:
        self.group = group
        self.is_divided = True
        # Each rank's number of tokens in each stream.
        self.shares: dict[str, list[int]] = {}

    def cut(self, tensor: torch.Tensor | None, cut: Cut) -> torch.Tensor | None:
        if tensor is None or tensor.ndim <= cut.dim:
            return tensor  # It is the same for every token.
        tensor = tensor.flatten(cut.dim) if cut.is_grid else tensor
        if (count := tensor.shape[cut.dim]) < self.group.size and cut.stream != TEXT:
            raise ShardtrainError(f"a sample of {count} tokens cannot be divided among {self.group.size} ranks")
        self.shares[cut.stream] = self.group.shares(count)
        return self.group.cut(tensor, cut.dim)

    def cut_arguments(self, cuts: list[Cut], arguments: _Arguments) -> None:
        arguments |= {str(cut.value): self.cut(arguments[cut.value], cut) for cut in cuts if cut.value in arguments}

    def cut_output(self, cut: Cut, output: Any) -> Any:
        if cut.value is None:
            return self.cut(output, cut)
        return tuple(self.cut(each, cut) if place == cut.value else each for place, each in enumerate(output))

    def gather(self, stream: str, output: torch.Tensor) -> torch.Tensor:
        return self.group.gather(output, 1, self.shares[stream]).contiguous()

    def lengthen_text(self, names: tuple[str, str], arguments: _Arguments) -> None:
        """Add masked tokens, so that every rank has one. The stock code cannot reshape a text of none."""
        text, mask = (arguments.get(name) for name in names)
        if text is not None and (lacking := self.group.size - text.shape[1]) > 0:
            mask = text.new_ones(text.shape[:2], dtype=torch.bool) if mask is None else mask
            arguments.update(zip(names, (pad(text, (0, 0, 0, lacking)), pad(mask, (0, lacking))), strict=True))

    def recall_in_backward(self, output: Any) -> None:
        """Restore this pass's shares for the blocks that are recomputed, since a later pass may have had others."""
        shares = dict(self.shares)
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda gradient: self.shares.update(shares))


class _Attention(TorchFunctionMode):
    """The mode in which one attention module's call of torch reaches the tokens of the other ranks."""

    def __init__(self, tokens: _Tokens, streams: tuple[str, ...]) -> None:
        super().__init__()
        self._tokens, self._streams = tokens, streams
        self._has_begun = self._has_attended = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))

    @torch.compiler.disable
    def _attend(self, query: Any, key: Any, value: Any, attn_mask: Any = None, *others: Any, **options: Any) -> Any:
        group = self._tokens.group
        shares = [sum(own) for own in zip(*(self._tokens.shares[stream] for stream in self._streams), strict=True)]
        masks_keys = attn_mask is None or attn_mask.shape[1:] == (1, 1, key.shape[2])
        if not (query.shape[2] == key.shape[2] == shares[group.rank] and masks_keys):
            raise ShardtrainError("context parallelism needs the stock attention processors, and no mask of your own")
        if attn_mask is not None:
            attn_mask = group.gather(attn_mask, 3, shares).contiguous()
        self._has_attended = True
        query, key, value = (group.by_heads(tensor, shares) for tensor in (query, key, value))
        return group.by_tokens(scaled_dot_product_attention(query, key, value, attn_mask, *others, **options), shares)

    def begin(self, arguments: _Arguments) -> None:
        self._has_begun, self._has_attended = True, False
        self.__enter__()

    def end(self, output: Any) -> None:
        # An earlier hook may have raised before `begin`.
        if self._has_begun:
            self._has_begun = False
            self.__exit__(None, None, None)
        # Another kernel would have attended to this rank's tokens alone, with no error.
        if output is not None and not self._has_attended:
            raise ShardtrainError('context parallelism needs the "native" attention backend of diffusers')


_divided: WeakKeyDictionary[nn.Module, _Tokens] = WeakKeyDictionary()


def divide_tokens(model: Any, group: ContextGroup) -> None:
    """Give the model its hooks. Add adapters first, since they replace the layers that they adapt."""
    class_name = stock_class(model).__name__
    check_context_size(group.size, class_name, model.config, group.size, "a context group of")
    plan, tokens = PLANS[class_name], _divided.setdefault(model, _Tokens(group))
    if plan.masked_text:
        _before(model, tokens, partial(tokens.lengthen_text, plan.masked_text))
    inputs: dict[nn.Module, list[Cut]] = {}
    for cut in plan.cuts:
        for module in _matching(model, cut.modules):
            if isinstance(cut.value, str):
                inputs.setdefault(module, []).append(cut)
            else:
                _after(module, tokens, partial(tokens.cut_output, cut))
    for module, cuts in inputs.items():
        _before(module, tokens, partial(tokens.cut_arguments, cuts))
    for pattern, streams in plan.attention.items():
        for module in _matching(model, pattern):
            attention = _Attention(tokens, streams)
            _before(module, tokens, attention.begin)
            _after(module, tokens, attention.end, even_after_errors=True)
    for pattern, stream in plan.gathers.items():
        for module in _matching(model, pattern):
            _after(module, tokens, partial(tokens.gather, stream))
    _after(model, tokens, tokens.recall_in_backward)


@contextmanager
def undivided(model: nn.Module) -> Iterator[None]:
    """Let each rank run the model on samples of its own for a block."""
    if tokens := _divided.get(model):
        tokens.is_divided = False
    try:
        yield
    finally:
        if tokens:
            tokens.is_divided = True


def _before(module: nn.Module, tokens: _Tokens, change: Callable[[_Arguments], None]) -> None:
    names = list(inspect.signature(module.forward).parameters)

    @torch.compiler.disable
    def hook(module: nn.Module, given: tuple[Any, ...], keywords: _Arguments) -> Any:
        arguments = dict(zip(names, given, strict=False)) | keywords
        if tokens.is_divided:
            change(arguments)
        return tuple(arguments.pop(name) for name in names[: len(given)]), arguments

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _after(
    module: nn.Module, tokens: _Tokens, change: Callable[[Any], Any], *, even_after_errors: bool = False
) -> None:
    @torch.compiler.disable
    def hook(module: nn.Module, given: Any, output: Any) -> Any:
        return change(output) if tokens.is_divided else None

    module.register_forward_hook(hook, always_call=even_after_errors)


def _matching(model: nn.Module, pattern: str) -> list[nn.Module]:
    found: list[Any] = [model]
    for part in filter(None, pattern.split(".")):
        if part in ("*", "-1"):
            found = [child for each in found for child in list(each.children())[-1 if part == "-1" else 0 :]]
        else:
            found = [child for each in found if (child := getattr(each, part, None)) is not None]
    return found
