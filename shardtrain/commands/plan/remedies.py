"""The changes that would make a run fit on its devices, and what each costs."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from shardtrain.commands.plan.scenario import Scenario
from shardtrain.config.parsing import Settings
from shardtrain.utils.errors import ShardtrainError

_SHARES_OF_A_SIDE = (0.75, 0.5)
_NEGLIGIBLE_SHARE = 0.05
_OPEN_LAYOUT = ("sharding_strategy", "shard_frozen", "recompute", "validation_mode", "defer_gradient_sync")
_SLOWER = "Each layer is expanded as it runs, which the time leaves out."


class Change(NamedTuple):
    name: str
    settings: Settings
    cost: str


class Remedy(NamedTuple):
    changes: Sequence[Change]
    scenario: Scenario
    # Whether it overrides the user's own choice of a layout.
    changes_layout: bool

    @property
    def name(self) -> str:
        return _name_of(self.changes)


def remedies(scenario: Scenario, announce: Callable[[str], None]) -> list[Remedy]:
    """List each change that fits alone, or else one combination of the fewest. A free one makes all others needless."""
    opened, taken = _open_layout(scenario), list[Change]()

    def attempt(*changes: Change) -> Remedy | None:
        changes = (*taken, *changes)
        announce(_name_of(changes))
        try:
            changed = scenario.but({name: value for each in changes for name, value in each.settings.items()})
        except ShardtrainError:
            return None  # The setting does not apply to this run.
        return Remedy(changes, changed, bool(opened)) if changed.fits else None

    def mildest(kinds: Sequence[list[Change]]) -> Remedy | None:
        """Take the strongest step of each kind, and if those fit, ease that of the last as far as it will go."""
        *others, strongest = (steps[-1] for steps in kinds)
        if not (surest := attempt(*others, strongest)):
            return None
        return next(filter(None, (attempt(*others, step) for step in kinds[-1][:-1])), surest)

    for change in (*opened, *_half_precision(scenario)):
        if remedy := attempt(change):
            return [remedy]
        taken.append(change)
    kinds = [steps for kind in _KINDS if (steps := list(kind(scenario)))]
    if alone := [remedy for steps in kinds if (remedy := mildest([steps]))]:
        return alone
    mixes = (mix for count in range(2, len(kinds) + 1) for mix in combinations(kinds, count))
    return list(islice(filter(None, map(mildest, mixes)), 1))


def _name_of(changes: Sequence[Change]) -> str:
    return " and ".join(change.name for change in changes)


def _open_layout(scenario: Scenario) -> list[Change]:
    """Return the change that leaves the layout and the micro-batch to `auto`, if the flags have fixed any of it."""
    config = scenario.config
    kept = {"recompute": config.recompute == "full", "sharding_strategy": bool(config.shard_group_size)}
    settings: Settings = {
        name: "auto" for name in _OPEN_LAYOUT if getattr(config, name) != "auto" and not kept.get(name)
    }
    if min(split.micro_batch for split in scenario.job.splits) > 1:
        settings["global_batch_size"] = scenario.batch
    if config.wants_cuda_graphs:
        settings["cuda_graphs"] = "off"
    return [Change("another layout", settings, "The layout does not change the result.")] if settings else []


def _half_precision(scenario: Scenario) -> Iterator[Change]:
    if scenario.config.mixed_precision == "no":
        yield Change(
            "half precision", {"mixed_precision": "bf16"}, "bf16 is usual, and needs an Ampere GPU or a newer one."
        )


def _quantised(scenario: Scenario) -> Iterator[Change]:
    if scenario.config.quantize_frozen == "no":
        cost = f"Frozen weights are off by about 1%. {_SLOWER}"
        yield Change("an int8 base", {"quantize_frozen": "int8"}, cost)
    if scenario.config.quantize_frozen != "nf4":
        cost = f"Frozen weights are off by about 10%. {_SLOWER}"
        yield Change("an nf4 base", {"quantize_frozen": "nf4"}, cost)


def _small_optimizer(scenario: Scenario) -> Iterator[Change]:
    is_large = scenario.recomputing.held.optimizer > _NEGLIGIBLE_SHARE * scenario.cluster.device_bytes
    if is_large and scenario.config.flat().get("use_8bit_adam") is False:
        yield Change("8-bit Adam", {"use_8bit_adam": True}, "Adam's moments are rounded to 8 bits.")


def _offloaded(scenario: Scenario) -> Iterator[Change]:
    config = scenario.config
    if config.use_ema and not (config.offload_ema or config.cpu_offload):
        yield Change("an offloaded EMA", {"offload_ema": True}, "The time leaves out copying the weights to the host.")
    if not config.cpu_offload:
        cost = "Weights come from the host in every pass and the CPU runs the optimizer, which the time leaves out."
        yield Change("offloading", {"cpu_offload": True}, cost)


def _lower_resolution(scenario: Scenario) -> Iterator[Change]:
    config = scenario.config
    has_steps = config.aspect_ratio_buckets and not config.bucket_list
    step = math.lcm(scenario.job.method.family.size_multiple, config.bucket_step if has_steps else 1)

    def scaled(side: int, share: float) -> int:
        return max(1, int(side * share / step)) * step

    for share in _SHARES_OF_A_SIDE:
        settings: Settings = {"resolution": scaled(config.resolution, share)}
        if sizes := config.bucket_sizes:
            pairs = (f"{scaled(height, share)},{scaled(width, share)}" for width, height in sizes)
            settings["bucket_list"] = ";".join(dict.fromkeys(pairs))
        yield Change("a lower resolution", settings, "The model does not learn finer detail than that.")


def _unvalidated(scenario: Scenario) -> Iterator[Change]:
    if scenario.recomputing.validation_peak > scenario.cluster.budget and not scenario.config.validation_metrics:
        cost = "The run makes no samples. A smaller --validation_size may do instead."
        yield Change("no validation samples", {"num_validation_images": 0}, cost)


# In the order in which they are recommended.
_KINDS = (_quantised, _small_optimizer, _offloaded, _lower_resolution, _unvalidated)
