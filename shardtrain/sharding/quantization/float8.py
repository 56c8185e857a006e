"""The large linear layers of a model's blocks in float8, with torchao's scaling and products.

The recipe is torchao's `rowwise_with_gw_hp`. Each token has a scale of its own, and the weight's gradient stays in the
compute dtype. No scale then spans tokens, so the result does not depend on which of them share a pass. Nor is the
number of tokens ever the inner size of a float8 product, which CUDA needs to be a multiple of 16.

torchao's own layer would compute a gradient for a frozen weight too, and cannot take a quantised one.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from shardtrain.sharding.fsdp.policies import block_layers
from shardtrain.sharding.quantization.layers import QuantizedLinear
from shardtrain.utils.torch_internals import float8_product, to_float8

# float8 values, and their scales.
_Scaled = tuple[torch.Tensor, torch.Tensor]

_ALIGNMENT = 16
# The narrower a layer is, the more the casts cost beside its product.
_LARGE_SIDE = 1024
# Adapters are thin, and the layers that modulate a block see one row for each sample.
_SKIPPED_LAYERS = re.compile(r"\.lora_|norm|_mod\b|modulation|time_emb")


def use_float8(model: nn.Module) -> int:
    """Convert the layers in place, and return how many there are. Parameters and their names stay as they are."""
    sides = {
        layer: min(layer.in_features, layer.out_features)
        for name, layer in block_layers(model).items()
        if isinstance(layer, nn.Linear) and type(layer) in _CLASSES and not _SKIPPED_LAYERS.search(name)
        if layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0
    }
    # In a miniature model every layer is small, and its widest should still be converted.
    least = min(_LARGE_SIDE, max(sides.values(), default=0))
    large: list[nn.Module] = [layer for layer, side in sides.items() if side >= least]
    for layer in large:
        layer.__class__ = _CLASSES[type(layer)]
    return len(large)


def float8_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, Float8Linear | Float8QuantizedLinear)]


def frozen_float8_layers(model: nn.Module) -> list["Float8Linear"]:
    """Return the layers whose weights could be cast once. Those that --quantize_frozen has packed are to stay small."""
    return [each for each in model.modules() if isinstance(each, Float8Linear) and not each.weight.requires_grad]


@torch.no_grad()
def cast_frozen_weights(model: nn.Module) -> None:
    """Keep both float8 forms of each frozen weight, at two more bytes a value. The weights must be whole and final."""
    for layer in frozen_float8_layers(model):
        layer.casts = _Casts(_for_output(layer.weight), _for_input_gradient(layer.weight))


@dataclass(frozen=True)
class _Casts:
    for_output: _Scaled
    for_input_gradient: _Scaled

    def __deepcopy__(self, memo: Any) -> "_Casts":
        return self  # Validation's copy of a model has no use for another.


class Float8Linear(nn.Linear):
    casts: _Casts | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not _applies_to(input):
            return super().forward(input)
        output = _Product.apply(input, self.weight, self.casts)
        return output if self.bias is None else output + self.bias


class Float8QuantizedLinear(QuantizedLinear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not _applies_to(input):
            return functional.linear(input, self.expanded(self.packed, input.dtype), self.bias)
        return super().forward(input)

    def product(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        output = _output(inputs, _for_output(weight))
        return output if bias is None else output + bias

    def input_gradient(self, gradient: torch.Tensor, weight: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return _input_gradient(gradient, _for_input_gradient(weight))


_CLASSES: dict[type, type[nn.Module]] = {nn.Linear: Float8Linear, QuantizedLinear: Float8QuantizedLinear}


def _applies_to(inputs: torch.Tensor) -> bool:
    """Exclude validation, which should show what the export gives, and a context rank that has no text tokens."""
    return torch.is_grad_enabled() and inputs.numel() > 0


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, casts: _Casts | None) -> torch.Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.casts = casts
        # Stock code may change the output in place, which autograd forbids for a view that is made in here.
        return _output(inputs, casts.for_output if casts else _for_output(weight)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (inputs, weight), casts, of_inputs = ctx.saved_tensors, ctx.casts, None
        if ctx.needs_input_grad[0]:
            of_inputs = _input_gradient(gradient, casts.for_input_gradient if casts else _for_input_gradient(weight))
        return (
            of_inputs,
            _flatten_tokens(gradient).t() @ _flatten_tokens(inputs) if ctx.needs_input_grad[1] else None,
            None,
        )


def _for_output(weight: torch.Tensor) -> _Scaled:
    codes, scales = to_float8(weight, by_rows=True)
    return codes.t(), scales.t()


def _for_input_gradient(weight: torch.Tensor) -> _Scaled:
    codes, scale = to_float8(weight, by_rows=False)
    # CUDA takes the second factor column by column, and with a scale for each column if the first has one a row.
    return codes.t().contiguous().t(), scale.repeat(1, weight.shape[1])


def _output(inputs: torch.Tensor, weight: _Scaled) -> torch.Tensor:
    output = float8_product(*to_float8(_flatten_tokens(inputs), by_rows=True), *weight, inputs.dtype, fast=True)
    return output.view(*inputs.shape[:-1], -1)


def _input_gradient(gradient: torch.Tensor, weight: _Scaled) -> torch.Tensor:
    result = float8_product(*to_float8(_flatten_tokens(gradient), by_rows=True), *weight, gradient.dtype, fast=False)
    return result.view(*gradient.shape[:-1], -1)


def _flatten_tokens(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])
