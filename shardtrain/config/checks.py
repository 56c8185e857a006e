"""The checks for settings that contradict each other, whatever the model."""

import codecs
import re

from shardtrain.config.schema import TrainConfig
from shardtrain.utils.errors import ShardtrainError

_BUCKET = "[1-9][0-9]{0,4},[1-9][0-9]{0,4}"
_MOST_SOURCES = 5000


def selective_obstacle(config: TrainConfig) -> str | None:
    """Return the setting that rules out selective recomputation, if there is one."""
    if config.compile:
        # Inductor may change a kept result in place, which torch does not notice, and gradients would be wrong.
        return "--compile"
    # An FSDP unit inside a block runs other operations when the block is recomputed, which torch refuses.
    return None if config.wrap_policy == "blocks" else f"--wrap_policy {config.wrap_policy}"


def check_consistency(config: TrainConfig) -> None:
    if config.recompute == "selective" and (obstacle := selective_obstacle(config)):
        raise ShardtrainError(f"--recompute selective does not work with {obstacle}: choose all_but_attention or full")
    if (config.wrap_policy == "classes") != bool(config.wrap_classes):
        raise ShardtrainError("--wrap_policy classes and --wrap_classes go together")
    if config.wrap_policy == "classes" and config.wrap_min_params:
        raise ShardtrainError("--wrap_min_params is for --wrap_policy size or blocks")
    if config.shard_group_size and config.sharding_strategy != "hybrid":
        raise ShardtrainError("--shard_group_size needs --sharding_strategy hybrid")
    if config.sharding_strategy == "none" and config.shard_frozen == "on":
        raise ShardtrainError("--sharding_strategy none shards nothing, so --shard_frozen cannot be on")
    if config.gradient_checkpointing and config.recompute != "full":
        raise ShardtrainError(f"--gradient_checkpointing means --recompute full, not {config.recompute}: give only one")
    if config.use_adafactor and config.optimizer != "adafactor":
        raise ShardtrainError(f"--use_adafactor means --optimizer adafactor, not {config.optimizer}: give only one")
    if config.instance_data_dir and config.instance_prompt is None:
        raise ShardtrainError("--instance_data_dir needs --instance_prompt")
    if config.with_prior_preservation and not (config.class_data_dir and config.class_prompt):
        raise ShardtrainError("--with_prior_preservation needs --class_data_dir and --class_prompt")
    if config.bucket_list and not re.fullmatch(rf"{_BUCKET}(;{_BUCKET})*;?", "".join(config.bucket_list.split())):
        raise ShardtrainError(
            f'the buckets "{config.bucket_list}" are not height,width pairs like "1024,1024;768,1360"'
        )
    if len(config.datasets) > _MOST_SOURCES:
        raise ShardtrainError(f"`datasets` has {len(config.datasets):,} sources, and the limit is {_MOST_SOURCES:,}")
    if len(config.validation_size) > 2:
        raise ShardtrainError("--validation_size takes a width and a height, or one side of a square")
    if config.aspect_ratio_buckets and not config.bucket_list and config.bucket_step > config.resolution:
        raise ShardtrainError(f"--bucket_step {config.bucket_step} is larger than --resolution {config.resolution}")
    if config.lr_scheduler == "polynomial" and config.learning_rate <= 1e-7:
        raise ShardtrainError("the polynomial schedule ends at 1e-7, so --learning_rate must be above that")
    if config.hub_token and "wandb" in config.report_to:
        raise ShardtrainError("wandb records the command line, so --hub_token would leak: use `hf auth login` instead")
    if config.metadata_encoding:
        try:
            codecs.lookup(config.metadata_encoding)
        except LookupError:
            raise ShardtrainError(f'--metadata_encoding: "{config.metadata_encoding}" is not an encoding') from None
