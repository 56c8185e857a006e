"""The host's time for an update, against a bare loop's: `make bench ARGS="--preset host-bound"`.

A GPU runs small batches faster than Python can launch them, and models this narrow make a CPU do the same. A real
run and the bare loop take turns, update by update, in the same processes, so that both meet the same noise.
"""

import argparse
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, product
from pathlib import Path
from statistics import median

from benchmarks.processes import work_folder
from shardtrain.commands.libraries import quiet_libraries

quiet_libraries()

from benchmarks.architectures import write_pipeline  # noqa: E402
from benchmarks.bare_loop import BareLoop  # noqa: E402
from shardtrain.demo.circles import circles, write_dataset  # noqa: E402
from shardtrain.distributed.device import DTYPES  # noqa: E402
from shardtrain.distributed.world import World, join, leave  # noqa: E402
from shardtrain.training.hooks import add_update_hook  # noqa: E402
from shardtrain.training.run import train  # noqa: E402

_RESOLUTION = 64
_WARM_UP_STEPS = 3
_LAYOUTS = {"default": {}, "sharded": {"sharding_strategy": "full", "shard_frozen": "on"}}


def compare(base: Path, layout: str, precision: str, ema: bool, steps: int, world: World) -> list[tuple[float, float]]:
    """Return the seconds of each update, ours and the bare loop's. Ours include loading the batch and logging."""
    bare = BareLoop(base, _RESOLUTION, DTYPES[precision], ema=ema, sharded=layout == "sharded", world=world)
    marks: list[tuple[float, float]] = []

    @contextmanager
    def take_turns(state: object) -> Iterator[None]:
        started = time.perf_counter()
        bare.update()
        marks.append((started, time.perf_counter()))
        yield

    run = work_folder() / "host-bound-run"
    world.channel.on_main(lambda: shutil.rmtree(run, ignore_errors=True))
    remove_hook = add_update_hook(take_turns)
    train(
        {
            "pretrained_model_name_or_path": str(base),
            "train_data_dir": str(work_folder() / "host-bound-data"),
            "output_dir": str(run),
            "resolution": _RESOLUTION,
            "train_batch_size": 1,
            "max_train_steps": _WARM_UP_STEPS + steps + 1,
            "mixed_precision": precision,
            "use_ema": ema,
            "seed": 0,
            **_LAYOUTS[layout],
        }
    )
    remove_hook()
    bare.check_ranks_agree(world)
    pairs = [(following - ended, ended - started) for (started, ended), (following, _) in pairwise(marks)]
    return pairs[_WARM_UP_STEPS:]


def median_with_interval(values: list[float]) -> tuple[float, float, float]:
    """Return the median between the order statistics that enclose the true one with 95% confidence."""
    ordered = sorted(values)
    outside = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2) - 1)
    return ordered[outside], median(ordered), ordered[-1 - outside]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--layouts", nargs="+", choices=_LAYOUTS, default=list(_LAYOUTS))
    options, world, folder = parser.parse_args(), join(), work_folder()
    world.channel.on_main(lambda: write_dataset(folder / "host-bound-data", circles()[:4]))
    for layout, model, precision, ema in product(options.layouts, ("sd15", "sdxl"), ("no", "bf16"), (False, True)):
        base = folder / f"narrow-{model}"
        world.channel.on_main(lambda base=base: write_pipeline(base.name, base, weights=True))  # type: ignore[misc]
        pairs = compare(base, layout, precision, ema, options.steps, world)
        low, middle, high = median_with_interval([ours / bare for ours, bare in pairs])
        ours, bare = (1000 * median(seconds) for seconds in zip(*pairs, strict=True))
        if world.is_main:
            case = f"{world.size} | {layout} | {model} | {'fp32' if precision == 'no' else precision} | {ema}"
            print(f"| {case} | {ours:.0f} | {bare:.0f} | {middle:.2f} ({low:.2f} to {high:.2f}) |", flush=True)
    leave()


if __name__ == "__main__":
    main()
