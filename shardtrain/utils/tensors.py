"""Conversions between torch tensors and the bytes of a safetensors file."""

import torch

from shardtrain.utils.tensorfile import DTYPES, Chunk, TensorSpec

TORCH_DTYPES: dict[str, torch.dtype] = {code: getattr(torch, name) for code, (name, _) in DTYPES.items()}
_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(_CODES[tensor.dtype], tuple(tensor.shape))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, not a copy. Any other tensor is copied first."""
    if tensor.numel() == 0:
        return memoryview(b"")
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def converted(chunk: Chunk, source: str, target: str, scale: float) -> torch.Tensor:
    values = torch.frombuffer(bytearray(chunk), dtype=TORCH_DTYPES[source])
    return (values if scale == 1 else values * scale).to(TORCH_DTYPES[target])
