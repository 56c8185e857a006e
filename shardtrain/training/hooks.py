"""A way for tests and benchmarks to watch a run from inside its process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from shardtrain.training.state import TrainState

# Each is entered before an update, and left after it.
update_hooks: list[Callable[[TrainState], AbstractContextManager[object]]] = []


@contextmanager
def around_update(state: TrainState) -> Iterator[None]:
    with ExitStack() as stack:
        for hook in update_hooks:
            stack.enter_context(hook(state))
        yield
