"""A run's records of itself: run.yaml and metrics.jsonl."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from shardtrain.checkpoint.folder import RUN_CONFIG
from shardtrain.config.parsing import Settings, to_yaml
from shardtrain.config.yaml_file import MAX_CONFIG_BYTES
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write, read_at_most

METRICS = "metrics.jsonl"
_EARLIER = "# Up to update "


def write_run_config(run: Path, settings: Settings, history: list[dict[str, Any]]) -> None:
    """Write the settings, under a comment for each stretch of the run that had others."""
    earlier = [f"{_EARLIER}{entry['step']}, these differed: {json.dumps(entry['settings'])}\n" for entry in history]
    try:
        with atomic_write(run / RUN_CONFIG) as scratch:
            scratch.write_text("".join(earlier) + to_yaml(settings), encoding="utf-8")
    except OSError as error:
        raise ShardtrainError(f"cannot write {run / RUN_CONFIG}: {error.strerror}") from error


def foreign_records(run: Path) -> Iterator[Path]:
    """Yield the files that have a record's name, but that the user has written or edited."""
    for name, is_ours in ((RUN_CONFIG, _is_our_config), (METRICS, _are_our_metrics)):
        if (run / name).exists() and not is_ours(run / name):
            yield run / name


def _is_our_config(path: Path) -> bool:
    with suppress(ShardtrainError, ValueError, RecursionError, yaml.YAMLError):
        lines = read_at_most(path, 2 * MAX_CONFIG_BYTES, "a config").decode().splitlines(keepends=True)
        text = "".join(line for line in lines if not line.startswith(_EARLIER))
        settings = yaml.safe_load(text)
        return isinstance(settings, dict) and "timeout_seconds" in settings and to_yaml(settings) == text
    return False


def _are_our_metrics(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        opening = b'{"step": '
        line = file.readline(1 << 16)
        is_ours = b'"step_seconds"' in line or (line.startswith(opening) and b', "validation_' in line)
        # A kill may have cut the first line short.
        return is_ours if line.endswith(b"\n") else opening.startswith(line[: len(opening)])
    return False


def forget_metrics_after(path: Path, step: int) -> None:
    """Drop the rows after the checkpoint, whose updates are about to be made again."""
    if not path.exists():
        return
    with atomic_write(path) as scratch, path.open("rb") as old, scratch.open("wb") as new:
        for line in old:
            try:
                if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                    new.write(line)
            except (ValueError, KeyError, TypeError):
                continue  # Cut short by a kill, or by a full disk.
