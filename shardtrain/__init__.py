"""Train diffusers models sharded across devices with PyTorch FSDP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardtrain.commands.train import train
    from shardtrain.export.accelerate_hooks import register_state_hooks
    from shardtrain.export.pretrained import save_pretrained
    from shardtrain.sharding.accumulation import no_sync
    from shardtrain.sharding.library import load_sharded, shard
    from shardtrain.sharding.policies import block_policy, class_policy, size_policy
    from shardtrain.sharding.summon import full_state_dict, summon_full_params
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
    "block_policy": "sharding.policies",
    "class_policy": "sharding.policies",
    "full_state_dict": "sharding.summon",
    "load_sharded": "sharding.library",
    "no_sync": "sharding.accumulation",
    "register_state_hooks": "export.accelerate_hooks",
    "save_pretrained": "export.pretrained",
    "shard": "sharding.library",
    "size_policy": "sharding.policies",
    "summon_full_params": "sharding.summon",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardtrain' has no attribute {name!r}")
    return getattr(import_module(f"shardtrain.{_MODULES[name]}"), name)
