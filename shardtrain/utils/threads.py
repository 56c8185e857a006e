"""Work in background threads."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Start `work` in a daemon thread. An executor's threads would keep a failed process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - `Future.result` raises it in the caller's thread
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def one_ahead(name: str, items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, none of which may be None, while a thread already makes the next."""
    upcoming = in_background(name, lambda: next(items, None))
    while (item := upcoming.result()) is not None:
        upcoming = in_background(name, lambda: next(items, None))
        yield item
