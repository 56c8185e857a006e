"""On which side of a CUDA graph the gradients' all-reduce belongs: torchrun ... -m benchmarks.exchange

The model is a stack of linear layers with the parameters of SD 1.5's ControlNet. With --emulate it is small and runs on
the tests' emulated GPU, where only the counts of operations mean anything.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from statistics import median

import torch
from torch import nn

from shardtrain.distributed.cuda_graphs import GraphPool
from shardtrain.distributed.device import synchronize
from shardtrain.distributed.world import World, join, leave
from shardtrain.planning.meter import Meter
from shardtrain.sharding.replicas.replicated import CapturedBucket, Replicated

_LAYERS, _ROUNDS = 86, 20


def _updates(width: int, world: World) -> dict[str, Callable[[], object]]:
    """Return the ways to make a pass and average its gradients."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(_LAYERS))).to(world.device)
    inputs = torch.randn(8 * width, width, dtype=torch.bfloat16, device=world.device) + world.rank
    parallel, pool = Replicated({"model": model}, torch.bfloat16, world), GraphPool()
    parallel.keep_buckets(accumulates=False)

    def update(forward: Callable[[], torch.Tensor] = lambda: model(inputs).float().square().mean()) -> None:
        parallel.accumulate_gradients([forward])
        parallel.take_gradients()

    def pass_alone() -> list[CapturedBucket]:
        with parallel.pass_alone(marked=True) as buckets:
            model(inputs).float().square().mean().backward()
        return buckets

    update()
    with parallel.computing():
        replay, marked = pool.capture(pass_alone)

    def replaying(buckets: list[CapturedBucket]) -> Callable[[], None]:
        def forward() -> torch.Tensor:
            replay()
            parallel.note_replay(buckets)
            return torch.zeros((), requires_grad=True)

        return lambda: update(forward)

    return {
        "no graph": update,
        "outside, at the graph's marks, as in training": replaying(marked),
        "outside, after the graph": replaying([replace(bucket, mark=None) for bucket in marked]),
        "inside the graph": pool.capture(update)[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true")
    emulates = parser.parse_args().emulate
    if emulates:
        import_module("tests.support.emulated_gpu").install()
    world = join()
    updates = _updates(16 if emulates else 2048, world)
    seconds: dict[str, list[float]] = {name: [] for name in updates}
    for name in [*updates] * (1 if emulates else _ROUNDS):
        world.channel.any(False)
        started = time.perf_counter()
        updates[name]()
        synchronize(world.device)
        seconds[name].append(time.perf_counter() - started)
    rows = ["| All-reduce | ms | Operations that the host launches |", "|---|--:|--:|"]
    for name, update in updates.items():
        with Meter() as meter:
            update()
        synchronize(world.device)
        rows.append(f"| {name} | {'-' if emulates else f'{1000 * median(seconds[name]):.1f}'} | {meter.operations} |")
    if world.is_main:
        print("\n".join(rows), flush=True)
    # NCCL does not shut down while a graph holds its collectives.
    del updates, update
    leave()


if __name__ == "__main__":
    main()
