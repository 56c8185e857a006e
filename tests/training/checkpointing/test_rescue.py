"""A failure saves first, trouble with a log is only a warning, and a diverged run can go on from before it did."""

import os
import shutil
import signal
import time

import pytest
import torch
from diffusers import UNet2DConditionModel
from huggingface_hub import HfApi

from shardtrain.checkpoint import saver, storage
from shardtrain.checkpoint.folder import checkpoints_in
from shardtrain.families.base.family import Family
from shardtrain.optim.adamw import AdamW
from shardtrain.training.checkpointing import rescue
from shardtrain.training.evaluation import sampling
from tests.support.faults import alter_losses, before_calls, before_updates, excuse_start_up, fail_at
from tests.support.hub import TOKEN
from tests.support.pairs import validation_settings
from tests.support.runs import assert_identical, column, refused, start, stored, train
from tests.support.tiers import full

WHOLE = {"sharding_strategy": "none", "shard_frozen": "off"}


def steps_in(run):
    return list(checkpoints_in(run))


def test_validation_that_fails_on_one_replica_saves_the_weights_and_not_their_average(job, data, tmp_path):
    settings = {**job, **WHOLE, **validation_settings("sd", "controlnet", data), "use_ema": True}
    settings |= {"num_validation_images": 2, "max_train_steps": 5, "validation_steps": 3}
    output = refused(settings, 2, before=lambda rank: rank == 1 and fail_at(Family, "write_sample", 1))
    assert "all of its 3 updates are saved" in output
    assert "a fault in write_sample" in output
    train({**settings, "output_dir": tmp_path / "short", "max_train_steps": 3, "num_validation_images": 0})
    assert_identical(stored(job["output_dir"] / "checkpoint-3"), stored(tmp_path / "short/checkpoint-3"))


@pytest.mark.parametrize("lost", [full("base"), "data"])
def test_files_that_vanish_mid_run_cost_no_update(job, base, data, tmp_path, lost):
    copies = {"base": shutil.copytree(base("sd"), tmp_path / "base"), "data": shutil.copytree(data, tmp_path / "data")}
    settings = {**job, **validation_settings("sd", "controlnet", data), "max_train_steps": 9, "validation_steps": 5}
    settings |= {"pretrained_model_name_or_path": copies["base"], "train_data_dir": copies["data"], "precompute": "on"}

    def move(rank):
        before_updates(lambda step: step == 2 and rank == 0 and copies[lost].rename(tmp_path / "moved"))

    output = refused(settings, 2, before=move)
    assert "Traceback" not in output
    assert steps_in(job["output_dir"]) == column(job["output_dir"], "step")[-1:]
    assert steps_in(job["output_dir"])[0] >= 2


def test_a_failure_within_an_update_saves_only_while_the_weights_are_untouched(job, tmp_path):
    out_of_memory = torch.OutOfMemoryError("out of memory")
    output = refused(job, 2, before=lambda rank: fail_at(UNet2DConditionModel, "forward", 3, out_of_memory))
    assert "ran out of memory" in output
    assert steps_in(job["output_dir"]) == [2]
    refused({**job, "output_dir": tmp_path / "half"}, before=lambda rank: fail_at(AdamW, "update", 3))
    assert steps_in(tmp_path / "half") == []


@pytest.mark.full
def test_a_rank_that_the_others_cannot_join_still_ends_the_job_with_its_cause(job, data):
    def plant(rank):
        rescue._PATIENCE_SECONDS = 1
        if rank == 1:
            fail_at(sampling.Sampler, "_generate", 1)

    settings = {**job, **validation_settings("sd", "controlnet", data), "validation_mode": "sharded"}
    assert "error: RuntimeError: a fault in _generate" in refused(settings, 2, before=plant)


@pytest.mark.full
@pytest.mark.parametrize(("owner", "name"), [(saver, "host_buffers"), (storage, "write_file")])
def test_a_background_save_that_fails_on_one_rank_is_made_again(job, owner, name):
    settings = {**job, "max_train_steps": 4, "checkpointing_steps": 2}
    assert f"a fault in {name}" in refused(settings, 2, before=lambda rank: rank == 1 and fail_at(owner, name, 1))
    assert steps_in(job["output_dir"]) == column(job["output_dir"], "step")[-1:]


@pytest.mark.full
def test_a_closed_log_and_a_full_disk_under_the_records_end_nothing(job):
    run = job["output_dir"]

    def close_the_log(step):
        if step == 2:
            reader, writer = os.pipe()
            os.close(reader)
            for stream in (1, 2):
                os.dup2(writer, stream)
        if step == 3:
            os.kill(os.getpid(), signal.SIGHUP)

    def lose_the_terminal(rank):
        # Under nohup the tests would inherit an ignored SIGHUP, which a run respects.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        before_updates(close_the_log)

    train({**job, "max_train_steps": 9, "checkpointing_steps": 2}, 1, before=lose_the_terminal)
    assert steps_in(run) == [2, 3]

    def fill_the_disk(step):
        if step == 4:
            for path in (run / "metrics.jsonl", *run.rglob("events.*")):
                path.unlink(missing_ok=True)
                path.symlink_to("/dev/full")
        time.sleep(0.05)

    resumed = {**job, "max_train_steps": 7, "resume_from_checkpoint": "latest", "report_to": "tensorboard"}
    output = train(resumed, 1, before=lambda rank: before_updates(fill_the_disk))
    assert output.count("rows will be missing") == output.count("tensorboard has failed") == 1
    assert "Traceback" not in output
    assert "Finished" in output


@pytest.mark.full
def test_a_slow_upload_and_another_ranks_slow_save_are_no_stalls(job, hub):
    def slowly(count, *arguments):
        for _ in range(28 if count == 1 else 0):
            time.sleep(0.25)
            storage.sync(job["output_dir"])

    def slow_down(rank):
        hub[0](rank)
        excuse_start_up()
        before_calls(HfApi, "create_commit", lambda *call: time.sleep(7))
        if rank == 1:
            before_calls(storage, "write_file", slowly)

    settings = {**job, "max_train_steps": 2, "checkpointing_steps": 1, "timeout_seconds": 5}
    assert "Uploaded" in train({**settings, "push_to_hub": True, "hub_token": TOKEN}, before=slow_down)
    assert steps_in(job["output_dir"]) == [1, 2]


@pytest.mark.full
def test_a_run_that_ends_on_skipped_updates_reports_each_and_fails(base, data, run, tmp_path):
    settings = {"pretrained_model_name_or_path": base("sd"), "train_data_dir": data, "output_dir": run}
    settings["overwrite_output_dir"] = True
    output = refused({**settings, "method": "full", "learning_rate": 1e12, "max_train_steps": 8})
    assert [f"update {step} was skipped" in output for step in range(1, 9)] == [False] + [True] * 7
    assert "latest starts afresh" in output
    assert "Finished" not in output
    assert not (run / "model_index.json").exists()
    assert steps_in(run / "set-aside/overwritten") == [1, 2, 3, 4]
    once = {"method": "full", "learning_rate": 1e12, "max_train_steps": 1, "output_dir": tmp_path / "once"}
    assert "not finite after the last update" in refused({**settings, **once})


@pytest.mark.full
def test_a_diverged_run_keeps_its_last_sound_checkpoint_and_goes_on_from_there(job, tmp_path):
    def diverge(rank):
        steps = []
        before_updates(steps.append)
        alter_losses(lambda loss, batch: loss * (torch.nan if steps[-1] > 3 else 1))

    run = job["output_dir"]
    settings = {**job, "max_train_steps": 15, "checkpointing_steps": 1, "checkpoints_total_limit": 1}

    def diverge_and_stop(rank):
        diverge(rank)
        before_updates(lambda step: step == 12 and os.kill(os.getpid(), signal.SIGTERM))

    train(settings, 1, before=diverge_and_stop)
    settings["resume_from_checkpoint"] = "latest"
    # Update 3 gave a finite loss on the weights of step 2, and no update has on later ones.
    assert f"latest continues from {run / 'checkpoint-2'}" in refused(settings, before=diverge)
    assert steps_in(run) == [2]
    assert steps_in(run / "set-aside") == [13]
    train({**settings, "max_train_steps": 4, "learning_rate": 1e-4, "resume_from_checkpoint": "latest"}, 1)
    assert steps_in(run) == [4]
    assert column(run, "lr") == [1e-2, 1e-2, 1e-4, 1e-4]
    # Settings that spoil a sound checkpoint do not send the run back to its start.
    again = {**settings, "max_train_steps": 5, "resume_from_checkpoint": "latest"}
    assert f"tries {run / 'checkpoint-4'} again" in refused(again, before=diverge)
    assert steps_in(run) == [4]


@pytest.mark.full
def test_an_fp16_run_that_only_overflowed_has_not_trained(job):
    with start(
        {**job, "mixed_precision": "fp16", "max_train_steps": 2},
        1,
        before=lambda rank: alter_losses(lambda loss, batch: loss * 1e9),
    ) as running:
        assert running.wait() == [1]
        assert "all 2 updates were skipped" in running.output
