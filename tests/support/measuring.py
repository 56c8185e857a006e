"""What a real run holds and sends, to compare with a plan."""

from contextlib import contextmanager

import torch
from torch import profiler

from shardtrain.sharding.shards import local_bytes
from shardtrain.training.hooks import add_update_hook
from tests.support.traffic import Traffic


def measure_updates(rank):
    """Prints the bytes held between updates, and the allocator's peak beyond them, as torch's profiler saw it."""

    @contextmanager
    def measured(state):
        if state.progress.step == 0 or rank:
            yield
            return
        if state.progress.step == 2:
            with Traffic() as traffic:
                yield
            print(f"\nmeasured sent {traffic.sent_bytes:.0f}")
            return
        with profiler.profile(profile_memory=True) as recording:
            yield
        events = sorted(
            (e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"),
            key=lambda e: e.start_ns(),
        )
        weights = sum(local_bytes(t) for m in state.models.loaded.values() for t in (*m.parameters(), *m.buffers()))
        rest = sum(part.rows.nbytes for name, part in state.parts().items() if not name.startswith("model/"))
        print(f"\nmeasured resident {weights + rest}")
        print(f"measured extra {torch.tensor([e.nbytes() for e in events]).cumsum(0).max()}")

    add_update_hook(measured)
