"""Layers that hold a frozen weight as packed bytes, and expand it only for the moment that they use it.

They are still torch's layers to `isinstance`, which is how peft decides what it can adapt.
"""

import math
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.nn.grad import conv2d_input

from shardtrain.sharding.quantization.formats import FORMATS


class Quantized(nn.Module):
    """A layer with a packed weight. A subclass that keeps this `forward` defines `product` and `input_gradient`."""

    packed: nn.Parameter
    levels: torch.Tensor
    format_name: str
    # The shape and the dtype that the weight would have.
    weight_shape: tuple[int, ...]
    weight_dtype: torch.dtype

    @property
    def weight(self) -> torch.Tensor:
        """The expanded weight, which stock code reads from outside: T5 for its dtype, and DoRA for its values."""
        if isinstance(self.packed, DTensor):
            # The layer's unit is not gathered, so there are no values to give.
            return torch.empty(self.weight_shape, dtype=self.weight_dtype, device="meta")
        return self.expanded(self.packed, self.weight_dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return FrozenProduct.apply(input, self.packed, self.bias, self)

    def expanded(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        row_shape = self.weight_shape[1:]
        return FORMATS[self.format_name].unpack(rows, math.prod(row_shape), dtype, self.levels).unflatten(1, row_shape)


class QuantizedEmbedding(Quantized, nn.Embedding):  # type: ignore[override]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self.expanded(self.packed.index_select(0, input.flatten()), self.weight_dtype)
        return rows.unflatten(0, input.shape).contiguous()


class QuantizedLinear(Quantized, nn.Linear):  # type: ignore[override]
    def product(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return functional.linear(inputs, weight, bias)

    def input_gradient(self, gradient: torch.Tensor, weight: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return gradient @ weight


class QuantizedConv2d(Quantized, nn.Conv2d):  # type: ignore[override]
    def product(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return functional.conv2d(inputs, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def input_gradient(self, gradient: torch.Tensor, weight: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return conv2d_input(shape, weight, gradient, self.stride, self.padding, self.dilation, self.groups)


class FrozenProduct(torch.autograd.Function):
    """A product that expands its weight again in the backward pass. Autograd would keep it whole until then."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layer: Any) -> Any:
        ctx.save_for_backward(packed)
        ctx.layer, ctx.input_shape = layer, inputs.shape
        output = layer.product(inputs, layer.expanded(packed, inputs.dtype), bias)
        # Stock code may change the output in place, which autograd forbids for a view that is made in here.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        weight = ctx.layer.expanded(ctx.saved_tensors[0], gradient.dtype)
        return ctx.layer.input_gradient(gradient, weight, ctx.input_shape), None, None, None
