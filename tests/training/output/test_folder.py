"""A run's records describe only training that happened, and only what a run wrote is ever deleted."""

import os
import shutil

import pytest
import torch
import yaml

from shardtrain import ShardtrainError
from shardtrain.checkpoint.folder import checkpoints_in, moved_output_dir, rotate, set_aside
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.cli import main
from shardtrain.export import gather, writer
from shardtrain.utils.files import remove
from tests.support import models
from tests.support.faults import before_updates
from tests.support.pairs import validation_settings
from tests.support.ranks import on_ranks
from tests.support.runs import column, refused, start, train


@pytest.fixture
def again(finished_run, run):
    """The settings that resume a copy of the finished run, on one rank."""
    return {**finished_run, "output_dir": run, "resume_from_checkpoint": "latest"}


def test_a_finished_run_refuses_changes_that_nothing_would_be_trained_with(again, run, data, tmp_path):
    recorded = (run / "run.yaml").read_text()
    other = models.write_data(tmp_path / "other", count=5)
    output = refused({**again, "train_data_dir": other, "learning_rate": 0.5})
    assert "train_data_dir, learning_rate, the training data. To go on with the changes, raise" in output
    assert (run / "run.yaml").read_text() == recorded
    moved = shutil.copytree(data, tmp_path / "moved")
    assert "Finished" in train({**again, "train_data_dir": moved, "save_weight_dtype": "bf16"}, 1)


@pytest.mark.full
def test_changes_on_resuming_are_recorded_and_a_replaced_base_model_is_one(again, run, base, tmp_path):
    replaced = shutil.copytree(base("sd"), tmp_path / "base")
    torch.manual_seed(5)
    models.unet().save_pretrained(replaced / "unet")
    changes = {"pretrained_model_name_or_path": replaced, "learning_rate": 0.5, "max_train_steps": 5}
    assert "the base model's files have changed since this checkpoint: unet\n" in train({**again, **changes}, 1)
    note, settings = (run / "run.yaml").read_text().split("\n", 1)
    assert note.startswith("# Up to update 4")
    assert '"learning_rate": 0.01' in note
    assert "the base model's unet" in note
    assert yaml.safe_load(settings)["learning_rate"] == 0.5
    assert "changed_after_update:\n  4:" in (run / "README.md").read_text()


@pytest.mark.full
def test_a_moved_run_continues_where_its_config_is(finished_run, run):
    arguments = ["train", "--config", str(run / "run.yaml"), "--resume_from_checkpoint=latest", "--max_train_steps=5"]
    on_ranks(1, lambda: main(arguments))
    assert column(run, "step") == [1, 2, 3, 4, 5]
    assert column(finished_run["output_dir"], "step") == [1, 2, 3, 4]
    assert moved_output_dir(run / "run.yaml", "a folder that the user has written into it") == {}


@pytest.mark.full
def test_a_checkpoint_that_links_to_an_archive_resumes_and_is_never_deleted(again, run, tmp_path):
    archived = (run / "checkpoint-4").rename(tmp_path / "archived")
    (run / "checkpoint-4").symlink_to("../archived")
    train({**again, "max_train_steps": 5, "overwrite_output_dir": True}, 1)
    assert list(checkpoints_in(run)) == [1, 2, 3, 4, 5]
    rotate(run, 1, proven_step=5)
    assert list(checkpoints_in(run)) == [4, 5]
    assert set_aside(run / "checkpoint-4").resolve() == archived


@pytest.mark.full
def test_an_overwrite_that_is_killed_before_its_first_save_goes_on_with_latest(again, run, data):
    mine = ["samples.png", "validation/step-by-step/a.png", "validation/step-1/notes.txt", "checkpoint-9/notes.txt"]
    for name in (*mine, "validation/step-1/contact-sheet.png", "run.yaml", "metrics.jsonl"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("# mine\n")
    settings = {**again, **validation_settings("sd", "controlnet", data), "max_train_steps": 2}
    overwriting = {**settings, "overwrite_output_dir": True, "resume_from_checkpoint": None}
    with start(overwriting, 1, before=lambda rank: before_updates(lambda step: os._exit(9))) as killed:
        assert killed.wait() == [9], killed.output
    advice = f"--resume_from_checkpoint {run / 'set-aside/overwritten/checkpoint-4'}"
    assert advice in refused({**settings, "resume_from_checkpoint": None})

    assert "set-aside holds what earlier starts" in train(settings, 1)
    assert list(checkpoints_in(run)) == [1, 2]
    kept = [*mine[:3], *(f"set-aside/{name}" for name in (mine[3], "run.yaml", "metrics.jsonl"))]
    assert [(run / name).read_text() for name in kept] == ["# mine\n"] * 6
    assert not (run / "set-aside/overwritten").exists()
    assert not (run / "validation/step-1/contact-sheet.png").exists()
    assert "(validation/step-2/contact-sheet.png)" in (run / "README.md").read_text()


def test_a_result_with_no_checkpoint_is_not_advised_to_resume(again, run):
    for path in checkpoints_in(run).values():
        remove(path)
    assert "It has no checkpoint to continue from. Replace it with --overwrite_output_dir" in refused(again)


def test_rotation_during_a_gather_leaves_no_empty_checkpoint(run, monkeypatch):
    checkpoint, start_files = run / "checkpoint-1", writer.start_files
    monkeypatch.setattr(writer, "start_files", lambda *given: (remove(checkpoint), start_files(*given)))
    with pytest.raises(ShardtrainError, match="removed while it was being gathered"):
        gather.gather(checkpoint)
    assert not checkpoint.exists()


@pytest.mark.parametrize(
    ("component", "place", "message"),
    [
        ("text_encoder", {"name_or_path": "private"}, "outside the base model"),
        ("vae", {"name_or_path": "private", "subfolder": ""}, "there is none there"),
        ("vae", {"subfolder": "../private"}, "leads out of its folder"),
    ],
)
def test_a_manifest_cannot_have_other_folders_copied(run, base, tmp_path, monkeypatch, component, place, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("secret")
    manifest = Manifest.read(run / "checkpoint-4")
    copies = manifest.pipeline.copies
    copies[component] = type(copies[component])(**{**vars(copies[component]), **place})
    manifest.write(run / "checkpoint-4")
    with pytest.raises(ShardtrainError, match=message):
        gather.gather(run, tmp_path / "result", pipeline=True, base_model=str(base("sd")))
    assert not list((tmp_path / "result").rglob("key"))


def test_a_deeply_nested_manifest_is_damage(run):
    (run / "checkpoint-4/manifest.json").write_text('{"a":' * 100_000)
    with pytest.raises(ShardtrainError, match=r"manifest\.json: not valid JSON"):
        Manifest.read(run / "checkpoint-4")
