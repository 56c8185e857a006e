"""Sharing a list of jobs out among the ranks, and among threads within each."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from shardtrain.runtime.log import progress_bar
from shardtrain.runtime.stop import StopRequest
from shardtrain.runtime.world import World

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 16
_JOBS_AT_ONCE = 256


class Workers:
    def __init__(self, world: World, stop: StopRequest) -> None:
        self.world = world
        self.stop = stop

    def together(self) -> AbstractContextManager[None]:
        return self.world.channel.together()

    def map(
        self, work: Callable[[Job], Result], jobs: Sequence[Job], description: str, *, threaded: bool = True
    ) -> list[Result]:
        """All results, in order, on every rank. A collective: ranks must pass the same jobs."""
        world = self.world
        if not jobs:
            return []
        mine = jobs[world.rank :: world.size]
        done: list[Result] = []
        threads = min(_MOST_THREADS, max(1, (os.cpu_count() or 1) // world.ranks_on_node))
        with (
            self.together(),
            ThreadPoolExecutor(threads) as pool,
            progress_bar(description, len(mine), "file", delay=2) as bar,
        ):
            for start in range(0, len(mine), _JOBS_AT_ONCE):
                if self.stop.noticed():
                    break
                done += (pool.map if threaded else map)(work, mine[start : start + _JOBS_AT_ONCE])
                bar.update(len(done) - start)
        self.stop.raise_if_agreed()
        by_rank = world.channel.gather(done) if world.size > 1 else [done]
        return [by_rank[index % world.size][index // world.size] for index in range(len(jobs))]
