"""Adam's moments in 8 bits, from torchao, and their way into and out of a checkpoint.

They are stored in fp32 like any others, so a checkpoint resumes with either optimizer at any layout. Beside them
go the scales of each rank's blocks, with which the same layout gets back the very same bits.
"""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from shardtrain.runtime.errors import ShardtrainError
from shardtrain.sharding.shards import LocalRows, local, local_rows
from shardtrain.sharding.weights import Weights


def check_installed() -> None:
    if find_spec("torchao") is None:
        raise ShardtrainError("--use_8bit_adam needs torchao: pip install torchao")


def is_quantized(moment: torch.Tensor) -> bool:
    """Small shards are not."""
    return hasattr(local(moment), "codes")


def stored_parts(name: str, moment: torch.Tensor) -> dict[str, LocalRows]:
    shard: Any = local(moment)
    values = replace(LocalRows.of(moment), rows=shard.dequantize().cpu())
    return {name: values, _scales_name(name, moment): LocalRows(shard.scale, 0, shard.scale.shape)}


def restore(name: str, moment: torch.Tensor, stored: Weights) -> None:
    from torchao.optim.quant_utils import quantize_8bit_with_qmap

    shard: Any = local(moment)
    values = stored[name].read(local_rows(moment)).to(shard.device)
    if (scales := stored.get(_scales_name(name, moment))) is None:
        shard.copy_(values)
        return
    shard.scale.copy_(scales.whole())
    # A block that has only ever been zero has no scale to divide by.
    normalized = values.view(len(shard.scale), -1) / shard.scale.clamp(min=1e-30)[:, None]
    shard.codes.copy_(quantize_8bit_with_qmap(normalized.view(values.shape), shard.qmap))


def _scales_name(name: str, moment: torch.Tensor) -> str:
    rows = local_rows(moment)
    return f"{name}.scales.{rows.start}-{rows.stop}"
