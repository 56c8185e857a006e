"""Scores, and the mark that --keep_best leaves in a checkpoint. The mark moves and goes with its checkpoint."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.files import atomic_write, read_json, write_json

BEST = "best"
_MARK = "best.json"


@dataclass(frozen=True)
class Score:
    """A metric's value, with its standard error if it has one."""

    value: float
    error: float | None = None
    # None for a number that is only there to be looked at.
    higher_is_better: bool | None = None

    def __str__(self) -> str:
        return f"{self.value:.4g}" + ("" if self.error is None else f" ± {self.error:.2g}")

    def beats(self, other: "Score") -> bool:
        return self.value > other.value if self.higher_is_better else self.value < other.value

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Score":
        error = stored["error"]
        return Score(float(stored["value"]), None if error is None else float(error), stored["higher_is_better"])


class Best(NamedTuple):
    """A checkpoint that scored better than all before it."""

    path: Path
    metric: str
    score: Score
    # A digest of the prompts, data and settings that gave the score.
    basis: str = ""

    def write(self) -> None:
        with explain_os_errors(f"cannot write {self.path / _MARK}"), atomic_write(self.path / _MARK) as scratch:
            write_json(scratch, {"metric": self.metric, "basis": self.basis, **asdict(self.score)})

    @staticmethod
    def read(checkpoint: Path) -> "Best | None":
        try:
            stored = read_json(checkpoint / _MARK)
            return Best(checkpoint, str(stored["metric"]), Score.from_json(stored), str(stored["basis"]))
        except (ShardtrainError, KeyError, TypeError, ValueError):
            return None
