"""The shipped batch script, and plain srun, on a real cluster. Needs root."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml

from tests.slurm.cluster import running_cluster
from tests.support.faults import hooked_environment, open_gate, waiting
from tests.support.runs import COMMON, assert_identical, column, flags, stored, train

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SCRIPT = Path(__file__).parents[2] / "launch/train.sbatch"
PROCTRACKS = ["pgid", "linuxproc"]
PAUSE_BEFORE_THIRD_UPDATE = "before_updates(lambda step: step == 3 and pause(folder / 'gate'))"
SLOW_SAVE = """
from shardtrain.checkpoint.saver import Saver
before_calls(Saver, 'save', lambda *arguments: time.sleep(35))
"""


@pytest.fixture
def cluster(request):
    with running_cluster(getattr(request, "param", "pgid")) as running:
        yield running


@pytest.fixture
def settings(job):
    return {**job, "max_train_steps": 6, "dataloader_num_workers": 1}


def submit(cluster, settings, folder, hook, *arguments, env=None):
    config = {name: str(value) for name, value in {**COMMON, **settings}.items()}
    (folder / "my config.yaml").write_text(yaml.safe_dump(config))
    env = {"PET_NPROC_PER_NODE": "1", **hooked_environment(folder, hook), **(env or {})}
    return cluster.submit(SCRIPT, "--config", "my config.yaml", *arguments, env=env, cwd=folder)


def asked_to_stop(folder):
    return any(folder.glob(".shardtrain-job-*/stop"))


def unbroken(settings, folder):
    train({**settings, "output_dir": folder / "unbroken"})
    return stored(folder / "unbroken/checkpoint-6")


@pytest.mark.parametrize("cluster", PROCTRACKS, indirect=True)
def test_a_job_warned_of_its_time_limit_requeues_and_ends_as_an_unbroken_run(cluster, settings, tmp_path):
    awkward = """it's a "$$5" `name` \\ ${local_rank} *"""
    hook = "before_updates(lambda step: step in (2, 4) and pause(folder / f'gate-{step}'))"
    job = submit(cluster, settings, tmp_path, hook, "--tracker_project_name", awkward)
    for gate in (tmp_path / "gate-2", tmp_path / "gate-4"):
        job.wait_until(lambda gate=gate: len(waiting(gate)) == 2)
        assert job["NodeList"] == "n[1-2]"
        # This brings the limit within the script's warning, however long start-up took.
        job.set_time_limit(5)
        job.wait_until(lambda: asked_to_stop(tmp_path))
        job.set_time_limit(60)
        open_gate(gate)

    assert (job.wait(), job["Restarts"]) == ("COMPLETED", "2"), job.output
    assert "at step 2." in job.output
    assert "at step 4." in job.output
    run = settings["output_dir"]
    assert column(run, "step") == [1, 2, 3, 4, 5, 6]
    assert_identical(stored(run / "checkpoint-6"), unbroken(settings, tmp_path))
    assert yaml.safe_load((run / "run.yaml").read_text())["tracker_project_name"] == awkward
    assert list(tmp_path.glob(".shardtrain-job-*")) == []


@pytest.mark.parametrize("cluster", PROCTRACKS, indirect=True)
def test_scancel_leaves_a_checkpoint_and_no_process_even_if_saving_outlasts_torchruns_grace(
    cluster, settings, tmp_path
):
    job = submit(cluster, settings, tmp_path, PAUSE_BEFORE_THIRD_UPDATE + SLOW_SAVE)
    job.wait_until(lambda: len(waiting(tmp_path / "gate")) == 2)
    assert cluster.trainers()
    cluster.run("scancel", job.number)
    job.wait_until(lambda: asked_to_stop(tmp_path))
    open_gate(tmp_path / "gate")

    assert (job.wait(), job["Restarts"]) == ("CANCELLED", "0"), job.output
    assert stored(settings["output_dir"] / "checkpoint-3"), job.output
    assert "Requeueing" not in job.output
    assert cluster.trainers() == []


def test_a_preempted_job_saves_but_does_not_requeue_past_its_allowance(cluster, settings, tmp_path):
    job = submit(cluster, settings, tmp_path, PAUSE_BEFORE_THIRD_UPDATE, env={"SHARDTRAIN_MAX_REQUEUES": "0"})
    job.wait_until(lambda: len(waiting(tmp_path / "gate")) == 2)
    # To the tasks and not the script, as at the start of a preemption's grace time.
    cluster.run("scancel", "--signal", "TERM", job.number)
    job.wait_until(lambda: asked_to_stop(tmp_path))
    open_gate(tmp_path / "gate")

    assert (job.wait(), job["Restarts"]) == ("FAILED", "0"), job.output
    assert "still unfinished after 0 requeues" in job.output
    assert stored(settings["output_dir"] / "checkpoint-3")


def test_a_failing_job_restarts_in_place_and_then_stays_failed_though_it_was_warned(cluster, settings, tmp_path):
    hook = "before_updates(lambda step: step == 3 and (pause(folder / 'gate'), os.environ['RANK'] == '1' and 1 / 0))"
    hook += "\nfrom shardtrain.distributed.faults.stop import StopRequest\nStopRequest.noticed = lambda self: False"
    job = submit(cluster, {**settings, "checkpointing_steps": 2}, tmp_path, hook, env={"PET_MAX_RESTARTS": "1"})
    job.wait_until(lambda: len(waiting(tmp_path / "gate")) == 2)
    cluster.run("scancel", "--batch", "--signal", "USR1", job.number)
    job.wait_until(lambda: asked_to_stop(tmp_path))
    open_gate(tmp_path / "gate")

    assert (job.wait(), job["Restarts"]) == ("FAILED", "0"), job.output
    assert "at step 2." in job.output
    assert "error: ZeroDivisionError: division by zero (rank 1 on " in job.output


def test_a_job_that_finishes_after_its_warning_does_not_requeue(cluster, settings, tmp_path):
    hook = "from shardtrain.training.output import folder as output\n"
    hook += "before_calls(output, 'write_result', lambda *_: pause(folder / 'gate'))"
    job = submit(cluster, settings, tmp_path, hook)
    job.wait_until(lambda: waiting(tmp_path / "gate"))
    cluster.run("scancel", "--batch", "--signal", "USR1", job.number)
    job.wait_until(lambda: asked_to_stop(tmp_path))
    open_gate(tmp_path / "gate")
    assert (job.wait(), job["Restarts"]) == ("COMPLETED", "0"), job.output


def test_the_script_passes_over_a_port_that_another_job_holds(cluster, settings, tmp_path):
    listen = "import socket, time; held = socket.create_server(('', 20002)); print('held', flush=True); time.sleep(900)"
    other = cluster.submit("--wrap", f'python -c "{listen}"', env={}, cwd=tmp_path)
    other.wait_until(lambda: "held" in other.output)
    job = submit(cluster, settings, tmp_path, "")
    assert job.number == "2"
    job.wait_until(lambda: any("127.0.0.1:20003" in process.cmdline() for process in cluster.trainers()))
    assert job.wait() == "COMPLETED", job.output


def test_the_script_refuses_to_resume_from_a_named_checkpoint(cluster, settings, tmp_path):
    job = submit(cluster, settings, tmp_path, "", "--resume_from_checkpoint", "checkpoint-2")
    assert job.wait() == "FAILED"
    assert "always resumes from the latest" in job.output


def test_plain_srun_equals_any_other_launcher(cluster, settings, tmp_path):
    output = cluster.run("srun", "--nodes", 2, "--ntasks", 2, "python", SCRIPT.with_name("train.py"), *flags(settings))
    assert "on 2 x cpu" in output
    assert_identical(stored(settings["output_dir"] / "checkpoint-6"), unbroken(settings, tmp_path))


def test_doctor_under_the_batch_script_with_variables_that_newer_slurm_would_die_of(cluster, tmp_path):
    check = "assert not {'SLURM_TRES_PER_TASK'} & set(os.environ)"
    env = {"PET_NPROC_PER_NODE": "1", "SLURM_TRES_PER_TASK": "cpu=7", **hooked_environment(tmp_path, check)}
    job = cluster.submit("--cpus-per-task", 1, SCRIPT, "doctor", "--output_dir", "report", env=env, cwd=tmp_path)
    assert job.wait() == "COMPLETED", job.output
    assert "AssertionError" not in job.output
    assert "across nodes" in json.loads((tmp_path / "report/doctor.json").read_text())["checks"]["bandwidth"]["details"]


def test_a_variable_chooses_the_container(cluster, settings, tmp_path):
    """With a stand-in for Apptainer, which records its arguments and runs the command."""
    (tmp_path / "apptainer").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nshift 5\nexec "$@"\n')
    (tmp_path / "apptainer").chmod(0o755)
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"SHARDTRAIN_CONTAINER": "my image.sif", "SHARDTRAIN_MOUNTS": "/data:/data", "PATH": path}
    job = submit(cluster, settings, tmp_path, "", env=env)
    assert job.wait() == "COMPLETED", job.output
    assert (tmp_path / "calls").read_text().count(
        f"exec --nv --bind {tmp_path}:{tmp_path},/data:/data my image.sif"
    ) == 2
