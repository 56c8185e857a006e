"""One rank shows the messages for the user."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from shardtrain.utils.heartbeat import note_progress

log = logging.getLogger("shardtrain")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(label + record.getMessage(), file=sys.stderr)


class _ProgressBar(tqdm):
    def update(self, n: float | None = 1) -> bool | None:
        note_progress()
        return super().update(n)


def show_messages(shown: bool = True) -> None:
    log.handlers = [_AboveProgressBar()]
    log.propagate = False
    log.setLevel(logging.INFO if shown else logging.CRITICAL)


@contextmanager
def silenced() -> Iterator[None]:
    """Show neither messages nor progress bars for a block."""
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


def progress_bar(description: str, total: int, unit: str, *, initial: int = 0, delay: float = 0) -> tqdm:
    return _ProgressBar(
        desc=description,
        total=total,
        initial=initial,
        delay=delay,
        unit=unit,
        unit_scale=unit == "B",
        disable=not log.isEnabledFor(logging.INFO),
        dynamic_ncols=True,
        # A batch job's log file should not get ten lines a second.
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
    )


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"
