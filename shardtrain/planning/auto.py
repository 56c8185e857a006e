"""Settling the `auto` settings."""

from shardtrain.config.schema import TrainConfig
from shardtrain.planning.layout import Layout


def choose_layout(config: TrainConfig) -> Layout:
    strategy = "full" if config.sharding_strategy == "auto" else config.sharding_strategy
    mode = "summon" if config.validation_mode == "auto" else config.validation_mode
    return Layout(strategy, config.shard_frozen != "off" and strategy != "none", mode, config.shard_group_size)
