"""This is the outcome of one check."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    summary: str
    # Each says what is wrong, and what to do about it. The check has passed if there are none.
    problems: list[str] = field(default_factory=list)
    # The measurements, for the JSON report.
    details: Any = None
