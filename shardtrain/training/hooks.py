"""Hooks through which tests and benchmarks watch a run from inside its process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from shardtrain.training.state import TrainState

UpdateHook = Callable[[TrainState], AbstractContextManager[object]]

_hooks: list[UpdateHook] = []


def add_update_hook(hook: UpdateHook) -> Callable[[], None]:
    """Have every update run inside `with hook(state):`. Return a function that removes the hook."""
    _hooks.append(hook)
    return lambda: _hooks.remove(hook)


@contextmanager
def around_update(state: TrainState) -> Iterator[None]:
    with ExitStack() as stack:
        for hook in _hooks:
            stack.enter_context(hook(state))
        yield
