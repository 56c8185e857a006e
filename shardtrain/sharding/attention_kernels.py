"""The attention kernels beside torch's default, each trusted only for shapes whose gradients it gets right."""

import math
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from shardtrain.distributed.device import receive, seeded, use_in_this_thread
from shardtrain.utils.log import log
from shardtrain.utils.torch_internals import in_backward_pass

# It takes a query, a key and a value, and the options of `scaled_dot_product_attention`.
Attend = Callable[..., torch.Tensor]

# A sound kernel is about 0.003 from fp32 in bf16, and cuDNN's fault is above 1.
TOLERANCE = 0.03
# cuDNN builds a plan for each shape, which does not pay if every caption brings a new one.
_MOST_SHAPES = 64
_WITHOUT_FLASH = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def cudnn_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    """Attend with cuDNN wherever torch finds that it can."""
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, *_WITHOUT_FLASH], set_priority=True):
        output = scaled_dot_product_attention(query, key, value, **options)
    if output.requires_grad:
        # The backward plan is cached without the incoming gradient's strides, so that must always have the same.
        strides = output.stride()
        output.register_hook(lambda gradient: _with_strides(gradient, strides))
    return output


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _without_flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(_WITHOUT_FLASH):
        return scaled_dot_product_attention(query, key, value, **options)


class CheckedKernel:
    """`cudnn` or `flash3`, compared with fp32 before its first use on each shape.

    FlashAttention-3 must have been activated, and then stands behind torch's own call.
    """

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._attend: Attend = cudnn_attention if backend == "cudnn" else scaled_dot_product_attention
        self._fallback: Attend = scaled_dot_product_attention if backend == "cudnn" else _without_flash
        self._is_sound: dict[Hashable, bool] = {}

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
        # cuDNN also has wrong gradients with a mask, and the check covers neither dropout nor grouped heads.
        if options.get("attn_mask") is not None or options.get("dropout_p") or query.shape[1] != key.shape[1]:
            return self._fallback(query, key, value, **options)
        # FlashAttention has one kernel for all lengths.
        sizes = [(t.shape, t.stride()) if self._backend == "cudnn" else t.shape[-1] for t in (query, key, value)]
        shape = (query.dtype, options.get("is_causal", False), *sizes)
        # In a backward pass, the check's own would wait for the very thread that waits for the check.
        if shape not in self._is_sound and len(self._is_sound) < _MOST_SHAPES and not in_backward_pass():
            self._is_sound[shape] = self._check([query, key, value], options)
        return (self._attend if self._is_sound.get(shape) else self._fallback)(query, key, value, **options)

    def _check(self, inputs: list[torch.Tensor], options: dict[str, Any]) -> bool:
        # A new thread is outside the hooks and modes of recomputation, which would take the check for the model.
        with ThreadPoolExecutor(1, initializer=use_in_this_thread, initargs=(inputs[0].device,)) as thread:
            try:
                error = thread.submit(error_against_fp32, self._attend, inputs, options).result()
                is_sound, finding = error <= TOLERANCE, f"its results are {error:.2g} from fp32's"
            except RuntimeError as failure:
                is_sound, finding = False, str(failure).strip().partition("\n")[0]
        subject = f"--attention_backend {self._backend}, for queries of {list(inputs[0].shape)}: {finding}"
        if is_sound not in self._is_sound.values():
            if is_sound:
                log.info(f"{subject}. Every other shape is checked too, before its first use.")
            else:
                log.warning(f"{subject}. Another kernel takes each shape that fails like this.")
        return is_sound


def error_against_fp32(attend: Attend, inputs: list[torch.Tensor], options: dict[str, Any]) -> float:
    """Return the largest relative error of the output and the gradients, on random values laid out like `inputs`.

    The incoming gradient has one memory layout and then another, which is what brings out cuDNN's fault.
    """
    with seeded(0, inputs[0].device):
        inputs = [_random_like(tensor).requires_grad_() for tensor in inputs]
        incoming = torch.randn_like(inputs[0][..., :1].expand(-1, -1, -1, inputs[2].shape[-1])).contiguous()
    layouts = (incoming, incoming.transpose(1, 2).contiguous().transpose(1, 2))
    found = [_with_gradients(attend, inputs, gradient, options) for gradient in layouts]
    # For each layout and result, the squares of the errors and of the true values. A head at a time needs less memory.
    sums: Any = 0
    for head in (slice(index, index + 1) for index in range(incoming.shape[1])):
        precise = [tensor.detach()[:, head].float().requires_grad_() for tensor in inputs]
        truths = _with_gradients(scaled_dot_product_attention, precise, incoming[:, head].float(), options)
        pairs = [(result[:, head], truth) for results in found for result, truth in zip(results, truths, strict=True)]
        sums += torch.stack([torch.stack([(a - b).square().sum(), b.square().sum()]) for a, b in pairs])
    return math.sqrt(receive((sums[:, 0] / sums[:, 1]).max()[None])[0])


def _random_like(tensor: torch.Tensor) -> torch.Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return torch.randn(extent, dtype=tensor.dtype, device=tensor.device).as_strided(tensor.shape, tensor.stride())


def _with_gradients(
    attend: Attend, inputs: list[torch.Tensor], incoming: torch.Tensor, options: dict[str, Any]
) -> list[torch.Tensor]:
    output = attend(*inputs, **options)
    return [output.detach(), *torch.autograd.grad(output, inputs, incoming)]
