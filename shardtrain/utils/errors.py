"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable, Sequence

from shardtrain.utils.terminal import printable


class ShardtrainError(Exception):
    """A problem that the user can mend. The message names the place, the cause and the way out."""


class OtherRankFailed(ShardtrainError):
    """Raised on the ranks that did not fail themselves, with the message of one that did."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a suggestion to append to a message, or nothing if no known word is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.75)
    return f' (did you mean "{by_folded[close[0]]}"?)' if close else ""


def first_few(items: Sequence[str], limit: int = 5, separator: str = ", ") -> str:
    shown = [printable(item) for item in items[:limit]]
    if len(items) > limit:
        shown.append(f"and {len(items) - limit} more")
    return separator.join(shown)
