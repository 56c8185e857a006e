"""A run's state in words, for the terminal and the page alike."""

import socket
import time
from collections.abc import Iterator
from statistics import fmean

from shardtrain.checkpoint.best import Score
from shardtrain.checkpoint.manifest import MANIFEST
from shardtrain.commands.status.metrics import Row
from shardtrain.commands.status.runs import Run
from shardtrain.training.output.records import METRICS
from shardtrain.training.reporting.job_record import FAILED, FINISHED, STOPPED, TRAINING
from shardtrain.utils.terminal import printable

_OUTCOMES = {FINISHED: "finished", STOPPED: "stopped on request", FAILED: "failed; the job's log says why"}
_PARTS = {"data": "step_data_seconds", "compute": "step_compute_seconds", "waiting": "step_wait_seconds"}
# A job counts as silent after this long without an update, or after so many updates' time if that is longer.
_SILENT_SECONDS, _SILENT_UPDATES = 300, 5


def facts(run: Run) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each thing that is known of the run."""
    rows, total = _timed_rows(run), run.total_steps
    seconds = fmean(row["step_seconds"] for row in rows) if rows else 0.0
    state, is_alive = _state(run, seconds)
    yield "state", state
    progress = f"update {run.step:,}" + (f" of {total:,} ({100 * run.step // total}%)" if total else "")
    if run.recent and (written := run.written_at(METRICS)):
        progress += f", logged {_ago(written)}"
    yield "progress", progress
    if losses := [row["loss"] for row in run.recent if "loss" in row]:
        last = f"{run.recent[-1]['loss']:.4g}" if "loss" in run.recent[-1] else "not finite"
        yield "loss", f"{last}; mean of the last {len(losses)}: {fmean(losses):.4g}"
    if rows:
        samples = fmean(row.get("samples_per_second", 0) * row["step_seconds"] for row in rows)
        yield "speed", f"{seconds:.3g} s an update" + (f", {samples / seconds:,.2f} samples/s" if samples else "")
        if all(key in row for row in rows for key in _PARTS.values()):
            shares = {part: fmean(row[key] for row in rows) / seconds for part, key in _PARTS.items()}
            yield "step time", ", ".join(f"{share:.0%} {part}" for part, share in shares.items())
        if total and run.step < total:
            # A job that is not alive goes on from its checkpoint, and not from its last update.
            left = total - (run.step if is_alive else max(run.checkpoints, default=0))
            yield "time left", f"{_duration(left * seconds)} of updates" + ("" if is_alive else ", once resumed")
    yield "checkpoint", _newest_checkpoint(run)
    if best := run.best:
        yield "best", f"{best.path.name}, by {best.metric} {best.score}"
    for description in run.record.slow_ranks if run.record else ():
        yield "slow rank", str(description)
    if run.settings_problem:
        yield "settings", run.settings_problem


def scores(run: Run) -> Iterator[str]:
    """Yield the lines of a table of the scores at the first validation, the best checkpoint and the last validation."""
    scored = {step: record.scores for step, record in run.records.items() if record.scores}
    if not scored:
        return
    steps = [step for step in scored if step in (min(scored), run.best_step, max(scored))]
    table = [["at update", *(f"{step:,}" + " (best)" * (step == run.best_step) for step in steps), ""]]
    for name, score in {name: score for step in steps for name, score in scored[step].items()}.items():
        table.append([printable(name), *(str(scored[step].get(name, "-")) for step in steps), direction(score)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def direction(score: Score) -> str:
    return "" if score.higher_is_better is None else f"{'higher' if score.higher_is_better else 'lower'} is better"


def _timed_rows(run: Run) -> list[Row]:
    """Prefer the latest job's updates, which may be on other devices, and leave out its first, which warms up."""
    rows = [row for row in run.recent if row.get("step_seconds", 0) > 0]
    first = (run.record.first_step if run.record else 0) + 1
    return [row for row in rows if row["step"] > first] or rows


def _state(run: Run, step_seconds: float) -> tuple[str, bool]:
    """Return the state, and whether a job is alive."""
    lock, recorded = run.lock, run.record.state if run.record else None
    idle = time.time() - (run.written_at(METRICS) or (lock.taken_at if lock else 0))
    is_silent = idle > max(_SILENT_SECONDS, _SILENT_UPDATES * step_seconds)
    is_complete = run.total_steps is not None and run.step >= run.total_steps
    if lock and lock.is_held:
        if not run.has_begun:
            return f"starting ({lock.owner})", True
        if is_complete:
            return f"finishing ({lock.owner})", True
        return f"running ({lock.owner})" + (f", but with no update for {_duration(idle)}" if is_silent else ""), True
    # Some file systems keep a lock to the node that took it, so a free lock proves nothing about another node.
    if lock and (lock.is_held is None or not lock.owner.endswith(f" on {socket.gethostname()}")):
        is_training = recorded == TRAINING or (recorded is None and not is_complete)
        if is_training and not is_silent:
            return f"probably running ({lock.owner}): it wrote {_duration(idle)} ago, but no lock is seen here", True
    if recorded in _OUTCOMES:
        return _OUTCOMES[recorded], False
    if recorded == TRAINING:
        return "dead: the job ended without notice, as when it is killed or loses a node", False
    return "finished" if is_complete else "not running", False


def _newest_checkpoint(run: Run) -> str:
    if not run.checkpoints:
        return "none"
    name = run.checkpoints[max(run.checkpoints)].name
    written = run.written_at(f"{name}/{MANIFEST}")
    return f"{name}, saved {_ago(written)}" if written else f"{name}, which has no {MANIFEST}"


def _ago(moment: float) -> str:
    # The clock of a file server may be ahead of this one.
    return f"{_duration(max(0, time.time() - moment))} ago"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days:,} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min" if minutes else f"{rest} s"
