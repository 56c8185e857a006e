"""Small results, each in a JSON file. One that cannot be read or written is simply computed again."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.cache.kinds import Kind
from shardtrain.utils.files import atomic_write


class Result(NamedTuple):
    path: Path

    @staticmethod
    def of(kind: Kind, key: str) -> "Result":
        """Locate a result by `key`, a digest of all that it depends on."""
        return Result(kind.root / f"{key}.json")

    def load(self) -> Any:
        """Return the value, or None if there is none."""
        value = None
        with suppress(OSError, ValueError):
            value = json.loads(self.path.read_bytes())
            os.utime(self.path)  # Pruning goes by the last use.
        return value

    def save(self, value: Any) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path) as scratch:
                scratch.write_text(json.dumps(value))

    def load_or_compute(self, compute: Callable[[], Any]) -> Any:
        if (value := self.load()) is None:
            self.save(value := compute())
        return value

    def forget(self) -> None:
        with suppress(OSError):
            self.path.unlink()
