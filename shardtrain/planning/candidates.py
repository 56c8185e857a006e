"""The layouts that the user's flags allow, fastest first."""

from collections.abc import Iterator
from itertools import groupby, product

from shardtrain.config.batch_size import BatchSplit
from shardtrain.config.checks import selective_obstacle
from shardtrain.config.schema import TrainConfig
from shardtrain.methods.low_precision import can_shard_frozen
from shardtrain.planning.job import Cluster
from shardtrain.planning.layout import Layout
from shardtrain.sharding.recompute import RECOMPUTE_MODES


def candidates(config: TrainConfig, splits: list[BatchSplit], cluster: Cluster) -> Iterator[Layout]:
    """Yield the layouts, fastest first.

    Dividing samples is the last resort. Otherwise recomputation costs the most time, then traffic, then a smaller
    micro-batch.
    """
    modes = [mode for mode in RECOMPUTE_MODES if mode != "selective" or not selective_obstacle(config)]
    modes = modes if config.recompute == "auto" else [config.recompute]
    for context, alike in groupby(splits, lambda split: split.context):
        # If a smaller group was too small with everything recomputed, this one has no room to recompute less.
        options = product(modes if context == splits[0].context else modes[-1:], _shardings(config, cluster), alike)
        for recompute, (strategy, frozen, group), split in options:
            for deferred in _deferrals(config, strategy, split.accumulation):
                blocks = None if recompute == "off" else config.recompute_blocks
                yield Layout(strategy, frozen, group, config.validation_mode, deferred, recompute, *split, blocks)


def _deferrals(config: TrainConfig, strategy: str, accumulation: int) -> tuple[bool, ...]:
    if accumulation == 1 or strategy == "none":
        return (False,)
    if config.defer_gradient_sync == "auto":
        return (True, False) if strategy == "grad_op" else (False,)
    return (config.defer_gradient_sync == "on",)


def _shardings(config: TrainConfig, cluster: Cluster) -> list[tuple[str, bool, int | None]]:
    """List each strategy, whether it shards what is frozen, and its group. Traffic between nodes counts most."""
    ranks, group = cluster.ranks, config.shard_group_size or cluster.ranks_on_node
    order = [("none", False), ("grad_op", False), ("full", False), ("full", True)]
    if 1 < group < ranks and ranks % group == 0:
        order[1:1] = [("hybrid", False), ("hybrid", True)]
    if ranks == 1:
        # One rank gains nothing from grad_op, nor from sharding what is frozen unless that offloads it.
        order = [("none", False), ("full", False)]
    if config.cpu_offload:
        order = [("full", True), ("full", False)]
    if config.sharding_strategy != "auto":
        order = [(config.sharding_strategy, False), (config.sharding_strategy, True)]
        order = [entry for entry in order if entry != ("none", True)]
    if config.shard_frozen != "auto" or not can_shard_frozen(config):
        wanted = config.shard_frozen == "on"
        order = [entry for entry in order if entry[1] == wanted] or [("full", wanted)]
    return [(strategy, frozen, group if strategy == "hybrid" else None) for strategy, frozen in order]


def next_flag(
    config: TrainConfig, layout: Layout, ranks: int, splits: list[BatchSplit], *, in_validation: bool = False
) -> str:
    """Return what to try after running out of memory: the cheapest saving that is not yet made."""
    batch = layout.micro_batch
    smaller = max((size for size in range(1, batch) if batch % size == 0), default=0)
    wider = [
        f"--context_parallel_size {context} --train_batch_size {size} --gradient_accumulation_steps {passes}"
        for size, passes, context in splits
        if context > layout.context and size <= batch
    ]
    savings = [
        (in_validation and layout.validation_mode == "summon", "--validation_mode sharded"),
        (layout.defer_gradient_sync, "--defer_gradient_sync off"),
        (config.mixed_precision == "no", "--mixed_precision bf16"),
        (config.wants_cuda_graphs and layout.strategy == "none", "--cuda_graphs off"),
        (layout.recompute_blocks and not in_validation, f"--recompute {layout.recompute} with no --recompute_blocks"),
        (layout.recompute != "full" and not in_validation, "--recompute full"),
        (layout.strategy != "full", "--sharding_strategy full"),
        (not layout.shard_frozen and ranks > 1 and can_shard_frozen(config), "--shard_frozen on"),
        (config.use_ema and not (config.offload_ema or config.cpu_offload), "--offload_ema"),
        (
            smaller and not in_validation,
            f"--train_batch_size {smaller} --gradient_accumulation_steps "
            f"{layout.accumulation * batch // (smaller or 1)}",
        ),
        (wider and not in_validation, wider[0] if wider else ""),
        (not config.cpu_offload, "--cpu_offload"),
    ]
    return next((flag for applies, flag in savings if applies), "more devices, or a lower --resolution")


def advice_for(phase: str, config: TrainConfig, layout: Layout, ranks: int) -> str:
    """Return what would make encoding or validation smaller."""
    validates = phase == "validation"
    savings = [
        (validates and layout.validation_mode == "summon" and layout.strategy != "none", "--validation_mode sharded"),
        (config.mixed_precision == "no", "--mixed_precision bf16"),
        (not layout.shard_frozen and ranks > 1 and can_shard_frozen(config), "--shard_frozen on"),
        (config.quantize_frozen != "nf4", f"--quantize_frozen {'int8' if config.quantize_frozen == 'no' else 'nf4'}"),
        (not config.cpu_offload, "--cpu_offload"),
    ]
    last_resort = "a smaller --validation_size, or --num_validation_images 0" if validates else "a lower --resolution"
    return ", or ".join([*[flag for applies, flag in savings if applies][:1], last_resort])
