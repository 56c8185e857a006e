"""Operations on whole lists of tensors, each a few kernels on CUDA. torch keeps their names private."""

from typing import Any

import torch

add_: Any = torch._foreach_add_
addcmul_: Any = torch._foreach_addcmul_
copy_: Any = torch._foreach_copy_
div_: Any = torch._foreach_div_
lerp_: Any = torch._foreach_lerp_
mul: Any = torch._foreach_mul
mul_: Any = torch._foreach_mul_
norm: Any = torch._foreach_norm
sqrt: Any = torch._foreach_sqrt
sqrt_: Any = torch._foreach_sqrt_
zero_: Any = torch._foreach_zero_


def views_like(flat: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Cut `flat` into consecutive views with the shapes of `tensors`."""
    return list(torch._utils._unflatten_dense_tensors(flat, tensors))
