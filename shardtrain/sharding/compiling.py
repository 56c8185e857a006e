"""Compiling block by block, so that alike blocks share code and FSDP's hooks stay outside it."""

from torch import nn

from shardtrain.sharding.fsdp.policies import innermost_blocks
from shardtrain.utils.torch_internals import allow_recompiles, keep_sizes_apart

# A UNet's blocks come in many widths, and each is compiled on its own. Past the limit a block runs uncompiled.
_RECOMPILES = 256


def compile_blocks(model: nn.Module, *, dynamic: bool = False) -> None:
    """Compile the model's blocks in place. Classes and state-dict keys stay as they are.

    With `dynamic`, one compilation serves inputs of any size. Otherwise that takes one more for each size that changes.
    """
    allow_recompiles(_RECOMPILES)
    keep_sizes_apart()
    for block in innermost_blocks(model):
        block.compile(dynamic=dynamic or None)
