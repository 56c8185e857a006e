"""The outcome of one check."""

from dataclasses import dataclass, field
from typing import Any

# A smaller gain in speed may be noise, and is not worth a flag.
LEAST_GAIN = 1.03


@dataclass(frozen=True)
class Finding:
    summary: str
    # Each says what is wrong, and what to do about it. The check has passed if there are none.
    problems: list[str] = field(default_factory=list)
    # The measurements, for the JSON report.
    details: Any = None
    # Flags that are off by default, and have proved right and faster here. Each has what it gained.
    flags: dict[str, str] = field(default_factory=dict)
