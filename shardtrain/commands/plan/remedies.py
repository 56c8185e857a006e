"""The changes that would make a run fit on its devices, and what each costs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

from shardtrain.commands.plan.scenario import Scenario
from shardtrain.config.parsing import Settings
from shardtrain.utils.errors import ShardtrainError

_SHARES_OF_A_SIDE = (0.75, 0.5)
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
        return " and ".join(change.name for change in self.changes)


def remedies(scenario: Scenario, announce: Callable[[str], None]) -> list[Remedy]:
    """List the ways to fit with the fewest changes. One that costs nothing makes the others needless."""
    opened, taken = _open_layout(scenario), list[Change]()

    def first_that_fits(beside: Sequence[Change], steps: Sequence[Change]) -> Remedy | None:
        for step in steps:
            changes = [*taken, *beside, step]
            announce(" and ".join(change.name for change in changes))
            # A setting that does not apply to this run is no remedy.
            with suppress(ShardtrainError):
                changed = scenario.but({name: value for each in changes for name, value in each.settings.items()})
                if changed.fits:
                    return Remedy(changes, changed, bool(opened))
        return None

    for change in (*opened, *_half_precision(scenario)):
        if remedy := first_that_fits((), [change]):
            return [remedy]
        taken.append(change)
    kinds = [steps for kind in _KINDS if (steps := list(kind(scenario)))]
    for count in range(1, len(kinds) + 1):
        # Each combination takes the strongest step of all kinds but its last, and the mildest of that one that does.
        tries = (([steps[-1] for steps in others], last) for *others, last in combinations(kinds, count))
        if found := [remedy for beside, steps in tries if (remedy := first_that_fits(beside, steps))]:
            return found
    return []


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
        yield Change("bf16", {"mixed_precision": "bf16"}, "bf16 is usual, and needs an Ampere GPU or a newer one.")


def _quantised(scenario: Scenario) -> Iterator[Change]:
    if scenario.config.quantize_frozen == "no":
        cost = f"Frozen weights are off by about 1%. {_SLOWER}"
        yield Change("an int8 base", {"quantize_frozen": "int8"}, cost)
    if scenario.config.quantize_frozen != "nf4":
        cost = f"Frozen weights are off by about 10%. {_SLOWER}"
        yield Change("an nf4 base", {"quantize_frozen": "nf4"}, cost)


def _small_optimizer(scenario: Scenario) -> Iterator[Change]:
    if scenario.config.flat().get("use_8bit_adam") is False:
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
    if scenario.recomputing.validation_peak > scenario.cluster.budget:
        cost = "The run makes no samples. A smaller --validation_size may do instead."
        yield Change("no validation samples", {"num_validation_images": 0}, cost)


# In the order in which they are recommended.
_KINDS = (_quantised, _small_optimizer, _offloaded, _lower_resolution, _unvalidated)
