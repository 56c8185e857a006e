import errno
import os
import re
import threading
import time
from pathlib import Path

import diffusers
import pytest

from shardtrain.checkpoint import saver, storage
from shardtrain.checkpoint.folder import checkpoints_in
from shardtrain.cli import main
from shardtrain.distributed.host import available_host_bytes
from shardtrain.utils.files import atomic_replace_entries
from tests.support.faults import before_calls, before_updates
from tests.support.runs import assert_identical, metrics, refused, start, stored, stored_group, train
from tests.support.tiers import full


def steps_in(run):
    return list(checkpoints_in(run))


def on_write(action):
    """A `before` for `start`: calls `action(rank, path)` ahead of each shard file's write."""

    def plant(rank):
        write = storage.write_file
        storage.write_file = lambda path, *rest: (action(rank, path), write(path, *rest))

    return plant


def test_rotation_milestones_time_and_the_last_step(job, capsys):
    run = job["output_dir"]
    every_moment = {"checkpointing_minutes": 1e-9, "checkpoints_total_limit": 2, "milestone_steps": 3}
    assert "starting afresh" in train({**job, **every_moment, "max_train_steps": 7, "resume_from_checkpoint": "latest"})
    assert steps_in(run) == [3, 5, 6, 7]
    main(["gather", str(run / "checkpoint-3")])
    assert "will remove" not in capsys.readouterr().err
    main(["gather", str(run / "checkpoint-5")])
    assert "will remove" in capsys.readouterr().err


def test_training_goes_on_during_a_save_which_holds_the_weights_of_its_own_step(finished_run, tmp_path):
    def wait_for_later_steps(rank, path):
        while len(metrics(tmp_path)) < 4:
            time.sleep(0.01)

    settings = {**finished_run, "output_dir": tmp_path, "checkpointing_steps": 2, "checkpoint_format": "diffusers"}
    train(settings, before=on_write(wait_for_later_steps))
    checkpoint = tmp_path / "checkpoint-2"
    assert_identical(stored(checkpoint), stored(finished_run["output_dir"] / "checkpoint-2"))
    for folder, group in (("controlnet", "model"), ("controlnet_ema", "ema")):
        model = diffusers.ControlNetModel.from_pretrained(checkpoint, subfolder=folder)
        assert_identical({f"controlnet.{k}": v for k, v in model.state_dict().items()}, stored_group(checkpoint, group))

    train({**settings, "resume_from_checkpoint": "checkpoint-2"})
    assert_identical(stored(tmp_path / "checkpoint-4"), stored(finished_run["output_dir"] / "checkpoint-4"))


@pytest.mark.full
def test_saving_blocks_when_one_host_has_no_room(job):
    def plant(rank):
        if rank == 1:
            saver.available_host_bytes = lambda: 1000
        on_write(lambda *_: print("written by", threading.current_thread().name))(rank)

    output = train({**job, "checkpointing_steps": 1}, before=plant)
    assert "no room for a staging copy" in output
    assert {line.split()[-1] for line in output.splitlines() if "written by" in line} == {"MainThread"}


def test_free_host_memory_heeds_a_limit_further_up_the_cgroup_tree(tmp_path):
    (tmp_path / "membership").write_text("0::/job/step\n")
    for group, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / group).mkdir()
        for name, text in (("max", limit), ("current", "700"), ("stat", "anon 500\ninactive_file 200\n")):
            (tmp_path / group / f"memory.{name}").write_text(text)
    assert available_host_bytes(tmp_path / "membership", tmp_path) == 500


@pytest.mark.parametrize("fault", ["full disk", full("killed rank")])
def test_a_save_that_fails_on_one_rank_ends_the_job_and_costs_no_checkpoint(finished_run, tmp_path, fault):
    def fail(rank, path):
        if rank == 1 and steps_in(tmp_path) == [1] and path.name.startswith("optimizer"):
            if fault == "killed rank":
                os.kill(os.getpid(), 9)
            path.symlink_to("/dev/full")

    settings = {
        **finished_run,
        "output_dir": tmp_path,
        "checkpoints_total_limit": 1,
        "resume_from_checkpoint": "latest",
    }
    with start(settings, before=on_write(fail)) as job:
        assert 0 not in job.wait()
        if fault == "full disk":
            assert job.output.count(f"error: could not save {tmp_path / 'checkpoint-2'}: rank 1") == 1
            assert os.strerror(errno.ENOSPC) in job.output
            assert not list(tmp_path.glob(".incomplete-*"))
    assert steps_in(tmp_path) == [1]
    train(settings)
    assert_identical(stored(tmp_path / "checkpoint-4"), stored(finished_run["output_dir"] / "checkpoint-4"))
    assert not list(tmp_path.glob(".incomplete-*"))


def test_two_runs_cannot_share_a_folder(job):
    with start({**job, "max_train_steps": 10**6}, ranks=1) as first:
        first.wait_until(lambda: metrics(job["output_dir"]))
        assert f"in use by another run (process {first.processes[0].pid}" in refused(job)


def test_a_kill_while_the_result_is_replaced_never_leaves_a_mixture(tmp_path, monkeypatch):
    def publish(version):
        with atomic_replace_entries(tmp_path) as scratch:
            for name in ("unet/weights", "text_encoder/weights", "model_index.json"):
                (scratch / name).parent.mkdir(exist_ok=True)
                (scratch / name).write_text(version)

    def check_then(operation):
        def checked(*arguments):
            if (tmp_path / "model_index.json").exists():
                seen.append({(tmp_path / name / "weights").read_text() for name in ("unet", "text_encoder")})
            return operation(*arguments)

        return checked

    publish("old")
    seen = []
    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, check_then(getattr(Path, name)))
    publish("new")
    assert seen == [{"old"}]
    assert (tmp_path / "unet/weights").read_text() == "new"


@pytest.mark.full
def test_the_staging_copy_is_allocated_in_the_background_before_the_first_save(job):
    def report(rank):
        before_calls(saver, "host_buffers", lambda *_: print(f"\nallocated by {threading.current_thread().name}\n"))

    def report_and_wait(rank):
        allocated = threading.Event()

        def announce(step):
            assert step == 1 or allocated.wait(60)
            print(f"\nupdate {step}\n")

        before_calls(saver, "host_buffers", lambda *_: allocated.set())
        report(rank)
        before_updates(announce)

    output = train({**job, "max_train_steps": 5, "checkpointing_steps": 2}, ranks=1, before=report_and_wait)
    assert re.findall(r"allocated by \w+|update [12]", output) == ["update 1", "allocated by staging", "update 2"]
    assert "allocated" not in train({**job, "overwrite_output_dir": True}, ranks=1, before=report)
