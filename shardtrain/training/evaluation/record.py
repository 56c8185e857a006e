"""The record of one validation, which `status` reads without torch."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.best import Score
from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.files import atomic_write, read_json

VALIDATION = "validation"
RECORD = "validation.json"
SHEET = "contact-sheet.png"


@dataclass(frozen=True)
class CaseFiles:
    """A prompt, and the names of its files beside the record."""

    prompt: str
    conditions: list[str]
    samples: list[str]
    # Any picture that a metric shows beside the samples, by the metric's name and then by sample.
    matches: dict[str, list[str]] = field(default_factory=dict)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "CaseFiles":
        conditions, samples = ([*map(str, stored[key])] for key in ("conditions", "samples"))
        matches = {metric: [*map(str, names)] for metric, names in stored["matches"].items()}
        return CaseFiles(str(stored["prompt"]), conditions, samples, matches)


@dataclass(frozen=True)
class Record:
    step: int
    scores: dict[str, Score] = field(default_factory=dict)
    # The held-out denoising loss, by how far along the schedule the noise is, in per cent.
    loss_by_noise: dict[str, float] = field(default_factory=dict)
    cases: list[CaseFiles] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        with explain_os_errors(f"cannot write {folder / RECORD}"), atomic_write(folder / RECORD) as scratch:
            folder.mkdir(parents=True, exist_ok=True)
            scratch.write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> "Record | None":
        """Return None if the validation has not ended, or if its record is damaged."""
        try:
            stored = read_json(folder / RECORD)
            return Record(
                int(stored["step"]),
                {name: Score.from_json(score) for name, score in stored["scores"].items()},
                {level: float(loss) for level, loss in stored["loss_by_noise"].items()},
                [CaseFiles.from_json(case) for case in stored["cases"]],
            )
        except (ShardtrainError, KeyError, TypeError, ValueError, AttributeError):
            return None


def validation_folder(run: Path, step: int) -> Path:
    return run / VALIDATION / f"step-{step}"


def validation_folders(run: Path) -> dict[int, Path]:
    """Return the folder of each validation by step, oldest first."""
    paths = (run / VALIDATION).glob("step-*/")
    return dict(sorted((int(match[1]), path) for path in paths if (match := re.fullmatch("step-([0-9]+)", path.name))))
