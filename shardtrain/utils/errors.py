"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from shardtrain.utils.terminal import printable


class ShardtrainError(Exception):
    """A problem that the user can mend. The message names the place, the cause and the way out."""


class OtherRankFailed(ShardtrainError):
    """Another rank's failure, with its message."""


@contextmanager
def explain_os_errors(place: object, advice: str = "") -> Iterator[None]:
    """Turn an OSError in the block into a message that starts with `place`."""
    try:
        yield
    except OSError as error:
        raise ShardtrainError(f"{place}: {error.strerror or error}{f'. {advice}' if advice else ''}") from error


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
