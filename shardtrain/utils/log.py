"""Messages and progress bars, which one rank shows."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from tqdm import tqdm

from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.terminal import printable_message

log = logging.getLogger("shardtrain")
# Work that is usually quick shows a progress bar once it has taken this long.
PATIENCE_SECONDS = 10


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(label + printable_message(record.getMessage()), file=sys.stderr)


class _ProgressBar(tqdm):
    def update(self, n: float | None = 1) -> bool | None:
        note_progress()
        return super().update(n)


class _Unbreakable:
    """A stream that drops what cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


def outlive_closed_logs() -> None:
    """Keep a broken pipe, a closed terminal or a full disk behind the standard streams from raising."""
    sys.stdout, sys.stderr = _Unbreakable(sys.stdout), _Unbreakable(sys.stderr)


def show_messages(shown: bool = True) -> None:
    log.handlers = [_AboveProgressBar()]
    log.propagate = False
    log.setLevel(logging.INFO if shown else logging.CRITICAL)


def show_messages_of_rank_zero() -> None:
    """Ask the launcher for the rank, since the ranks have not met yet."""
    show_messages(os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0")


@contextmanager
def silenced() -> Iterator[None]:
    """Show neither messages nor progress bars for a block."""
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


@contextmanager
def recording() -> Iterator[list[tuple[int, str]]]:
    """Note the level and the text of each message in a block, so that they can be said again."""
    messages: list[tuple[int, str]] = []

    def note(record: logging.LogRecord) -> bool:
        messages.append((record.levelno, record.getMessage()))
        return True

    log.addFilter(note)
    try:
        yield messages
    finally:
        log.removeFilter(note)


def progress_bar(description: str, total: int | None, unit: str, *, initial: int = 0, delay: float = 0) -> tqdm:
    return _ProgressBar(
        desc=description,
        total=total,
        initial=initial,
        delay=delay,
        # Bytes are in binary units, as `format_bytes` writes them.
        unit="iB" if unit == "B" else unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        disable=not log.isEnabledFor(logging.INFO),
        dynamic_ncols=True,
        # A batch job's log file should not get ten lines a second.
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        # So that `update(0)` shows that a long item is still being worked on.
        miniters=0,
    )


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"
