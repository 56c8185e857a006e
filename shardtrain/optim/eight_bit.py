"""torchao's 8-bit Adam moments, into and out of a checkpoint.

They are stored in fp32 like any others, so a checkpoint resumes with either optimizer at any layout. Beside them
go the scales of each rank's blocks, with which the same layout gets back the very same bits.
"""

from dataclasses import replace
from typing import Any

import torch

from shardtrain.sharding.shards import LocalRows
from shardtrain.sharding.weights.lazy import Weights
from shardtrain.utils.torch_internals import new_8bit_moment

_BLOCK, _LEAST_VALUES = 256, 4096


def moment_bytes(values: int) -> int:
    """Size one moment of a shard. torchao quantises only large ones, in blocks that each have an fp32 scale."""
    return values + 4 * values // _BLOCK if values >= _LEAST_VALUES and values % _BLOCK == 0 else 4 * values


def is_quantized(moment: torch.Tensor) -> bool:
    """Say whether a moment is in 8 bits. Those of small shards are not."""
    return hasattr(moment, "codes")


def stored_parts(name: str, part: LocalRows) -> dict[str, LocalRows]:
    moment: Any = part.rows
    scales_name = _scales_name(name, slice(part.first_row, part.first_row + len(moment)))
    return {
        name: replace(part, dequantize=type(moment).dequantize),
        scales_name: replace(part, rows=moment.scale, first_row=0, shape=moment.scale.shape),
    }


def restored(name: str, optimizer: Any, shard: torch.Tensor, rows: slice, stored: Weights) -> torch.Tensor | None:
    """Read a moment back in 8 bits, unless the shard is too small for that."""
    from torchao.optim.quant_utils import quantize_8bit_with_qmap

    moment: Any = new_8bit_moment(optimizer, shard, signed=name.endswith(".exp_avg"))
    if not is_quantized(moment):
        return None
    values = stored[name].read(rows).to(moment.device)
    if (scales := stored.get(_scales_name(name, rows))) is None:
        moment.copy_(values)
        return moment
    moment.scale.copy_(scales.whole())
    # A block that has only ever been zero has no scale to divide by.
    normalized = values.view(len(moment.scale), -1) / moment.scale.clamp(min=1e-30)[:, None]
    moment.codes.copy_(quantize_8bit_with_qmap(normalized.view(values.shape), moment.qmap))
    return moment


def _scales_name(name: str, rows: slice) -> str:
    return f"{name}.scales.{rows.start}-{rows.stop}"
