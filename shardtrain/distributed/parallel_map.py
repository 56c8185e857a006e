"""A list of jobs, shared out among the ranks and among threads within each."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TypeVar

from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.distributed.launch.shared_folders import ranks_not_sharing
from shardtrain.distributed.world import World
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import progress_bar
from shardtrain.utils.threads import in_background

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 16
# For each thread. Enough to ride out a large image, and few enough that their results fit in memory.
_JOBS_AHEAD = 4


class RankPool:
    def __init__(self, world: World, stop: StopRequest) -> None:
        self._world, self._stop = world, stop
        self.size = world.size
        self._threads = min(_MOST_THREADS, max(1, int(world.core_share())))

    def together(self) -> AbstractContextManager[None]:
        return self._world.channel.together()

    def on_main(self, action: Callable[[], Result]) -> Result:
        return self._world.channel.on_main(action)

    def on_each_node(self, action: Callable[[], Result]) -> list[Result]:
        """Return the result of each node's first rank, if there are several nodes. Every rank must call this."""
        world = self._world
        with self.together():
            own = [action()] if world.rank_on_node == 0 and world.ranks_on_node < world.size else []
        return [result for results in world.channel.gather(own) for result in results]

    def shares(self, folder: Path) -> bool:
        """Create `folder`, and say whether all ranks see what is written there. Every rank must call this."""
        try:
            return not ranks_not_sharing(folder, self._world.channel)
        except ShardtrainError:
            return False

    def ahead(self, work: Callable[[Job], Result], jobs: Iterable[Job], most: float = math.inf) -> Iterator[Result]:
        """Yield this rank's results, in order, with threads working ahead of the caller by at `most` so many."""
        if self._threads == 1:
            yield from map(work, jobs)
            return
        pool = ThreadPoolExecutor(self._threads)
        begun: deque[Future[Result]] = deque()
        try:
            for job in jobs:
                begun.append(pool.submit(work, job))
                if len(begun) > min(most, _JOBS_AHEAD * self._threads):
                    yield begun.popleft().result()
            while begun:
                yield begun.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def begin(self, work: Callable[[Job], Result], jobs: Sequence[Job], description: str) -> Callable[[], list[Result]]:
        """Start this rank's share of a few long jobs in the background. The result then does what `map` would."""
        numbers = range(len(jobs))
        begun = {n: in_background(description, partial(work, jobs[n])) for n in numbers[self._world.rank :: self.size]}
        return lambda: self.map(lambda number: begun[number].result(), numbers, description, threaded=False)

    def map(
        self,
        work: Callable[[Job], Result],
        jobs: Sequence[Job],
        description: str,
        *,
        threaded: bool = True,
        unit: str = "file",
    ) -> list[Result]:
        """Return all results in order, on every rank. Every rank must call this with the same jobs."""
        world = self._world
        if not jobs:
            return []
        mine = jobs[world.rank :: world.size]
        done: list[Result] = []
        with self.together(), progress_bar(description, len(mine), unit, delay=2) as bar:
            for result in (self.ahead if threaded else map)(work, mine):
                done.append(result)
                bar.update()
                if self._stop.noticed():
                    break
        self._stop.raise_if_agreed()
        by_rank = world.channel.gather(done) if world.size > 1 else [done]
        return [by_rank[index % world.size][index // world.size] for index in range(len(jobs))]
