"""Train diffusers models sharded across devices with PyTorch FSDP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardtrain.commands.train import train
    from shardtrain.library.accelerate.hooks import register_state_hooks
    from shardtrain.library.no_sync import no_sync
    from shardtrain.library.pretrained import save_pretrained
    from shardtrain.library.shard import load_sharded, shard
    from shardtrain.sharding.fsdp.policies import block_policy, class_policy, size_policy
    from shardtrain.sharding.fsdp.summon import full_state_dict, summon_full_params
    from shardtrain.utils.errors import ShardtrainError

__version__ = "0.1.0"

__all__ = [
    "ShardtrainError",
    "block_policy",
    "class_policy",
    "full_state_dict",
    "load_sharded",
    "no_sync",
    "register_state_hooks",
    "save_pretrained",
    "shard",
    "size_policy",
    "summon_full_params",
    "train",
]

# Imported on first use: torch takes seconds, and `shardtrain --help` needs none of it.
_MODULES = {
    "ShardtrainError": "utils.errors",
    "block_policy": "sharding.fsdp.policies",
    "class_policy": "sharding.fsdp.policies",
    "full_state_dict": "sharding.fsdp.summon",
    "load_sharded": "library.shard",
    "no_sync": "library.no_sync",
    "register_state_hooks": "library.accelerate.hooks",
    "save_pretrained": "library.pretrained",
    "shard": "library.shard",
    "size_policy": "sharding.fsdp.policies",
    "summon_full_params": "sharding.fsdp.summon",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardtrain' has no attribute {name!r}")
    return getattr(import_module(f"shardtrain.{_MODULES[name]}"), name)
