"""Finding the ranks that keep the others waiting, update after update."""

from collections.abc import Sequence

import numpy as np

# GPUs of one model agree within a few percent. CPU cores are shared with other work, and vary far more.
_SLOW_GPU, _SLOW_CPU = 1.15, 1.5
# A smaller lag is within the jitter of a host's scheduler.
_LEAST_LAG_SECONDS = 0.005
# A slow update adds a point, and any other takes some away. So a rank must be slow in over three updates of four.
_POINTS_TO_NAME, _POINTS_FORGIVEN = 30, 3
_MOST_NAMED = 8


class SlowRanks:
    def __init__(self, hosts: Sequence[str], *, on_cpu: bool, context: int = 1) -> None:
        """Take each rank's host, and how many neighbouring ranks share a sample."""
        self._hosts, self._context = hosts, context
        self._factor = _SLOW_CPU if on_cpu else _SLOW_GPU
        self._points = np.zeros(len(hosts), np.int16)
        # A description of each rank that is slow now.
        self.named: dict[int, str] = {}

    def observe(self, data: Sequence[float], computing: Sequence[float]) -> None:
        """Take each rank's seconds in one update."""
        # Ranks that share samples wait for each other within their compute, also for rank 0 to finish its records.
        compute = np.reshape(computing, (-1, self._context)).min(axis=1).repeat(self._context)
        own = np.add(data, compute)
        # The lower median, so that one rank of two can stand out.
        usual = int(np.argsort(own)[(len(own) - 1) // 2])
        is_slow = own > max(own[usual] * self._factor, own[usual] + _LEAST_LAG_SECONDS)
        self._points += np.where(is_slow, 1, -_POINTS_FORGIVEN)
        self._points.clip(0, _POINTS_TO_NAME, out=self._points)
        self.named = {rank: text for rank, text in self.named.items() if self._points[rank]}
        for rank in np.flatnonzero(self._points == _POINTS_TO_NAME).tolist():
            if rank not in self.named and len(self.named) < _MOST_NAMED:
                is_data = data[rank] - data[usual] > compute[rank] - compute[usual]
                self.named[rank] = self._describe(rank, own[rank], own[usual], is_data=is_data)

    def _describe(self, rank: int, seconds: float, usual_seconds: float, *, is_data: bool) -> str:
        text = (
            f"rank {rank} on {self._hosts[rank]} is persistently slow at {'loading data' if is_data else 'computing'}: "
            f"its own part of an update takes {seconds:.3g} s, against {usual_seconds:.3g} s for the median rank"
        )
        if self._context > 1 and not is_data:
            first = rank - rank % self._context
            text += f". The cause may be any of ranks {first} to {first + self._context - 1}, which share their samples"
        return text
