"""The Hub limits how often it may be asked, so rank 0 asks, and the other ranks of a job go by what it was told."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Snapshot(NamedTuple):
    commit: str
    # The configs and tokenizer files, by their paths in the repository. A cache that has them all is complete.
    small_files: tuple[str, ...]


@dataclass
class HubAnswers:
    """Nothing here names a cache, since each node may have its own."""

    # By repository and revision.
    snapshots: dict[tuple[str, str | None], Snapshot] = field(default_factory=dict)
    # By repository, commit and path: None for a file that does not exist, or why the Hub could not say.
    unavailable: dict[tuple[str, str, str], str | None] = field(default_factory=dict)

    def update(self, other: "HubAnswers") -> None:
        # Not a union, since an outage may have ended.
        self.snapshots, self.unavailable = other.snapshots, other.unavailable


# What this process has heard from the Hub, and what it has heard from rank 0.
own_answers, relayed_answers = HubAnswers(), HubAnswers()
