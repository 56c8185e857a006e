"""Formats that pack each row of a weight, with its scales, into a row of bytes.

A row's bytes depend on that row alone, so every layout holds the same bits. FSDP shards and gathers the scales with
their rows, and does not cast them, since to it they are only more bytes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist

import torch
from torch.nn.functional import embedding, pad

# An all-zero row gets this scale, so that nothing is divided by zero.
_LEAST_SCALE = 1e-30


class WeightFormat(ABC):
    # The values that the codes stand for, if decoding looks them up. Each layer keeps a copy on its device.
    levels: tuple[float, ...] = ()

    @abstractmethod
    def row_bytes(self, columns: int) -> int: ...

    @abstractmethod
    def pack(self, rows: torch.Tensor) -> torch.Tensor:
        """Turn a matrix of fp32 values into one of bytes."""

    @abstractmethod
    def unpack(self, packed: torch.Tensor, columns: int, dtype: torch.dtype, levels: torch.Tensor) -> torch.Tensor:
        """Turn a matrix of bytes into one of values, without making the host wait for the device."""


@dataclass(frozen=True)
class ScaledRows(WeightFormat):
    """One byte for each value, and for each row an fp32 scale that maps its largest value to `largest`."""

    code_dtype: torch.dtype
    largest: float

    def row_bytes(self, columns: int) -> int:
        return columns + 4

    def pack(self, rows: torch.Tensor) -> torch.Tensor:
        # CUDA divides by a constant by multiplying with its inverse. Doing so here gives the CPU the same bits.
        scales = (rows.abs().amax(dim=1, keepdim=True) * (1 / self.largest)).clamp(min=_LEAST_SCALE)
        scaled = (rows / scales).clamp(-self.largest, self.largest)
        codes = (scaled if self.code_dtype.is_floating_point else scaled.round()).to(self.code_dtype)
        return torch.cat([codes.view(torch.uint8), scales.view(torch.uint8)], dim=1)

    def unpack(self, packed: torch.Tensor, columns: int, dtype: torch.dtype, levels: torch.Tensor) -> torch.Tensor:
        values = packed[:, :columns].view(self.code_dtype).to(dtype)
        return values.mul_(_scales_of(packed, columns, torch.float32))


def _normal_levels() -> tuple[float, ...]:
    """Return QLoRA's sixteen levels: zero, and evenly spaced quantiles of a normal distribution on each side of it."""
    outermost, quantile = 1 - (1 / 32 + 1 / 30) / 2, NormalDist().inv_cdf

    def side(count: int) -> list[float]:
        return [quantile(0.5 + (outermost - 0.5) * step / count) / quantile(outermost) for step in range(1, count + 1)]

    return (*(-level for level in reversed(side(7))), 0.0, *side(8))


@dataclass(frozen=True)
class NormalFloat4(WeightFormat):
    """Four bits for each value, and a bf16 scale for each block of a row. A row's last block may be short."""

    block: int = 64
    levels = _normal_levels()

    def row_bytes(self, columns: int) -> int:
        return -(-columns // 2) + 2 * -(-columns // self.block)

    def pack(self, rows: torch.Tensor) -> torch.Tensor:
        columns, blocks = rows.shape[1], self._in_blocks(rows)
        scales = blocks.abs().amax(dim=2).clamp(min=_LEAST_SCALE).bfloat16()
        borders = torch.tensor([(low + high) / 2 for low, high in pairwise(self.levels)], device=rows.device)
        codes = torch.bucketize(blocks / scales.float()[..., None], borders, out_int32=True).flatten(1)
        pairs = (16 * codes[:, 0::2] + codes[:, 1::2])[:, : -(-columns // 2)]
        return torch.cat([pairs.to(torch.uint8), scales.view(torch.uint8)], dim=1)

    def unpack(self, packed: torch.Tensor, columns: int, dtype: torch.dtype, levels: torch.Tensor) -> torch.Tensor:
        code_bytes, levels = -(-columns // 2), levels.to(dtype)
        # One look-up in a table of all 256 pairs decodes both halves of a byte.
        values = embedding(packed[:, :code_bytes].int(), torch.cartesian_prod(levels, levels)).flatten(1)
        scales = _scales_of(packed, code_bytes, torch.bfloat16)
        return self._in_blocks(values).mul_(scales[..., None]).flatten(1)[:, :columns]

    def _in_blocks(self, rows: torch.Tensor) -> torch.Tensor:
        lacking = -rows.shape[1] % self.block
        return (pad(rows, (0, lacking)) if lacking else rows).unflatten(1, (-1, self.block))


def _scales_of(packed: torch.Tensor, first_byte: int, dtype: torch.dtype) -> torch.Tensor:
    # Within a row the scales need not be aligned, so they are copied before they are read as numbers.
    return packed[:, first_byte:].clone(memory_format=torch.contiguous_format).view(dtype)


FORMATS: dict[str, WeightFormat] = {
    "int8": ScaledRows(torch.int8, 127.0),
    "fp8": ScaledRows(torch.float8_e4m3fn, 448.0),
    "nf4": NormalFloat4(),
}
