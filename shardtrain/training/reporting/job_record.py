"""What `shardtrain status` and the next job need to know of a job. The module imports no torch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shardtrain.checkpoint.folder import checkpoints_in
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write, read_json
from shardtrain.utils.log import log

JOB_RECORD = ".job.json"
TRAINING, FINISHED, STOPPED, FAILED = "training", "finished", "stopped", "failed"


@dataclass
class JobRecord:
    """The latest job that came as far as training. The fields' names are the keys of the file."""

    # A job that is killed leaves this at TRAINING.
    state: str = TRAINING
    first_step: int = 0
    total_steps: int = 0
    slow_ranks: list[str] = field(default_factory=list)
    # The checkpoint from elsewhere that this run branched off, if any.
    origin: str = ""
    # The id of the run, by "<tracker>/<project>".
    tracker_runs: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def read(run: Path) -> "JobRecord | None":
        """Return None if there is no usable record."""
        with suppress(ShardtrainError):
            stored, defaults = read_json(run / JOB_RECORD), asdict(JobRecord())
            values = {name: stored.get(name, default) for name, default in defaults.items()}
            if all(type(values[name]) is type(default) for name, default in defaults.items()):
                return JobRecord(**values)
        return None

    @staticmethod
    def for_start(run: Path, resumed: Path | None, *, asked_to_resume: bool) -> "JobRecord":
        """Return a new job's record, with the trackers' runs if the job continues the run that is in the folder."""
        earlier = JobRecord.read(run) or JobRecord()
        origin = str(resumed.resolve()) if resumed else ""
        is_own = origin in [str(path.resolve()) for path in checkpoints_in(run).values()]
        # A job that is requeued before its first save begins where it began before.
        is_retry = asked_to_resume and origin == earlier.origin and earlier.state != FINISHED
        if is_own or is_retry:
            return JobRecord(origin=earlier.origin, tracker_runs=earlier.tracker_runs)
        return JobRecord(origin=origin)


class JobRecorder:
    """The file's writer. Until it is given a record it writes nothing, so a refused start leaves no trace."""

    def __init__(self, run: Path) -> None:
        self._path = run / JOB_RECORD
        self._record: JobRecord | None = None

    def write(self, record: JobRecord) -> None:
        self._record = record
        try:
            with atomic_write(self._path) as scratch:
                scratch.write_text(json.dumps(asdict(record), indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            log.warning(f"cannot write {self._path} ({error.strerror}), so `shardtrain status` will be out of date")

    def end(self, state: str) -> None:
        if self._record:
            self._record.state = state
            self.write(self._record)
