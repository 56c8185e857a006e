"""Which jobs continue a tracker's run, and what the real clients then hold."""

import json
import shutil

import pytest

from shardtrain.training.reporting.job_record import FINISHED, JOB_RECORD, JobRecord, JobRecorder
from tests.support.runs import column, train

RUNS = {"wandb/shardtrain": "abc"}


def test_only_a_job_that_continues_the_folders_run_gets_its_ids(tmp_path):
    run, elsewhere = tmp_path / "run", tmp_path / "other/checkpoint-2"
    for checkpoint in (run / "checkpoint-2", elsewhere):
        (checkpoint / "shards").mkdir(parents=True)

    def ids(resumed, asked=True, **earlier):
        JobRecorder(run).write(JobRecord(tracker_runs=RUNS, **earlier))
        return JobRecord.for_start(run, resumed, asked_to_resume=asked).tracker_runs

    assert ids(run / "checkpoint-2") == ids(run / "checkpoint-2", state=FINISHED, origin=str(elsewhere)) == RUNS
    assert ids(None) == ids(elsewhere, origin=str(elsewhere)) == RUNS, "requeued before its first save"
    assert ids(None, asked=False) == ids(None, state=FINISHED) == ids(elsewhere) == {}
    for damaged in ("{", "[]", '{"tracker_runs": 3}'):
        (run / JOB_RECORD).write_text(damaged)
        assert JobRecord.for_start(run, run / "checkpoint-2", asked_to_resume=True).tracker_runs == {}


@pytest.fixture
def offline(tmp_path):
    return {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": tmp_path / "wandb" for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def wandb_ids(run):
    return [path.name.rpartition("-")[2] for path in sorted(run.glob("logs/wandb/offline-run-*"))]


def mlflow_runs(tmp_path):
    return [path.parents[1] for path in (tmp_path / "mlruns").rglob("metrics/loss")]


@pytest.mark.full
def test_a_resume_continues_both_runs_and_loses_no_repeated_update(job, offline, tmp_path):
    run = job["output_dir"]
    settings = {**job, "report_to": ["wandb", "mlflow"], "checkpointing_steps": 2, "run_name": "my first try"}
    train(settings, 1, env=offline)
    resumed = {"resume_from_checkpoint": "checkpoint-2", "max_train_steps": 4, "learning_rate": 0.02}
    assert "has failed" not in train({**settings, **resumed}, 1, env=offline)

    first, second = wandb_ids(run)
    assert first == second == json.loads((run / JOB_RECORD).read_text())["tracker_runs"]["wandb/shardtrain"]
    logged = max(run.glob("logs/wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"my first try" in logged
    assert all(str(loss).encode() in logged for loss in column(run, "loss")[2:])
    (stored,) = mlflow_runs(tmp_path)
    assert [int(line.split()[2]) for line in (stored / "metrics/loss").read_text().splitlines()] == [1, 2, 3, 3, 4]
    expected = {
        "tags/mlflow.runName": "my first try",
        "params/learning_rate": "0.01",
        "tags/resumed.learning_rate": "0.02",
    }
    assert {name: (stored / name).read_text() for name in expected} == expected


@pytest.mark.slow
def test_a_branch_a_fresh_start_and_a_deleted_run_each_begin_a_new_one(job, offline, tmp_path):
    run, branch = job["output_dir"], tmp_path / "branch"
    settings = {**job, "report_to": ["wandb", "mlflow"], "max_train_steps": 1}
    train(settings, 1, env=offline)
    longer = {**settings, "max_train_steps": 2}
    train({**longer, "output_dir": branch, "resume_from_checkpoint": run / "checkpoint-1"}, 1, env=offline)
    train({**settings, "overwrite_output_dir": True}, 1, env=offline)
    assert len({*wandb_ids(run), *wandb_ids(branch)}) == 3
    assert sorted((each / "tags/mlflow.runName").read_text() for each in mlflow_runs(tmp_path)) == [
        "branch",
        "out",
        "out",
    ]

    shutil.rmtree(tmp_path / "mlruns")
    assert "MLflow no longer has the run" in train({**longer, "resume_from_checkpoint": "latest"}, 1, env=offline)
    assert len(mlflow_runs(tmp_path)) == 1
