"""Models are compiled block by block, so that alike blocks share code and FSDP's hooks stay outside it."""

from torch import nn

from shardtrain.sharding.policies import block_policy
from shardtrain.utils.torch_internals import allow_recompiles

# A UNet's blocks come in many shapes, and each bucket multiplies them. Past the limit a block runs uncompiled.
_RECOMPILES = 256


def compile_blocks(model: nn.Module) -> None:
    """Compile the model's blocks in place. Classes and state-dict keys stay as they are."""
    allow_recompiles(_RECOMPILES)
    blocks = block_policy(min_params=1)(model)
    assert not isinstance(blocks, bool)
    chosen = set(blocks)
    for block in chosen:
        if not chosen.intersection(list(block.modules())[1:]):
            block.compile()
