import shutil

import pytest

from tests.support.damage import DAMAGE
from tests.support.reference import train_controlnet
from tests.support.runs import (
    COMMON,
    assert_identical,
    assert_same_training,
    column,
    refused,
    stored,
    stored_group,
    train,
)


@pytest.fixture
def resuming(finished_run, run):
    return {**finished_run, "output_dir": run, "resume_from_checkpoint": "latest"}


def keep_until(run, step):
    for later in range(step + 1, 5):
        shutil.rmtree(run / f"checkpoint-{later}")


def test_two_then_three_then_one_rank_equal_a_plain_unbroken_loop(resuming, run):
    keep_until(run, 1)
    output = train(
        {**resuming, "wrap_policy": "size", "wrap_min_params": 1000, "sharding_strategy": "grad_op"}, ranks=3
    )
    assert "--gradient_accumulation_steps 2, not 3, to keep the checkpoint's global batch of 6" in output
    assert "wrap_policy: blocks -> size" in output
    keep_until(run, 3)
    train({**resuming, "seed": None}, ranks=1)

    reference = train_controlnet({**COMMON, **resuming}, 6)
    assert_same_training(stored_group(run / "checkpoint-4"), reference["weights"], reference["start"])
    assert_same_training(stored_group(run / "checkpoint-4", "ema"), reference["ema"], reference["start"])
    state = stored_group(run / "checkpoint-4", "optimizer")
    moments = {name: state[f"{name}.exp_avg"] for name in reference["exp_avg"]}
    assert_same_training(moments, reference["exp_avg"], {name: 0 * tensor for name, tensor in moments.items()})
    assert {state[f"{name}.step"].item() for name in moments} == {4}
    assert column(run, "step") == [1, 2, 3, 4]
    assert column(run, "lr") == pytest.approx(reference["lr"])


def test_resuming_an_older_checkpoint_is_bit_identical_and_keeps_the_newer_ones(resuming, run, finished_run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    train({**resuming, "resume_from_checkpoint": "checkpoint-2", "checkpoints_total_limit": 1})
    assert_identical(stored(run / "checkpoint-4"), stored(finished_run["output_dir"] / "checkpoint-4"))
    assert column(run, "loss") == column(finished_run["output_dir"], "loss")
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-4"]
    assert sorted(path.name for path in (run / "set-aside").iterdir()) == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.full
def test_a_finished_run_is_exported_again_or_extended_from_its_own_config(resuming, run, tmp_path):
    weights = run / "diffusion_pytorch_model.safetensors"
    result = weights.read_bytes()
    weights.unlink()
    train(resuming)
    assert weights.read_bytes() == result

    unset = dict.fromkeys(COMMON)
    longer = {"max_train_steps": 5, "resume_from_checkpoint": run / "checkpoint-4", "output_dir": tmp_path / "longer"}
    output = train({**unset, "config": run / "run.yaml", **longer})
    assert "max_train_steps: 4 -> 5" in output
    assert output.count(" -> ") == 2
    assert column(tmp_path / "longer", "step") == [5]


def test_latest_falls_back_past_every_kind_of_damage(resuming, run, finished_run):
    for step, (damage, _) in enumerate(DAMAGE.values(), start=4):
        if step > 4:
            shutil.copytree(finished_run["output_dir"] / "checkpoint-4", run / f"checkpoint-{step}")
        damage(run / f"checkpoint-{step}")
    output = train(resuming)
    assert f"warning: falling back to {run / 'checkpoint-3'}" in output
    for step, (_, file) in enumerate(DAMAGE.values(), start=4):
        assert f"checkpoint-{step}/{file}" in output
    assert_identical(stored(run / "checkpoint-4"), stored(finished_run["output_dir"] / "checkpoint-4"))


@pytest.mark.full
def test_damage_with_nothing_to_fall_back_to_is_an_error(resuming, run):
    keep_until(run, 1)
    damage, file = DAMAGE["flipped data byte"]
    damage(run / "checkpoint-1")
    assert f"checkpoint-1/{file}" in refused(resuming, ranks=2)
    assert f"checkpoint-1/{file}" in refused({**resuming, "resume_from_checkpoint": "checkpoint-1"})


def test_what_cannot_continue_the_checkpoint_is_refused_with_the_way_out(resuming, base):
    assert "Pass --train_batch_size 3 --gradient_accumulation_steps 2" in refused({**resuming, "train_batch_size": 4})
    assert "divides it: 1, 2, 3, 6" in refused(resuming, ranks=4)
    assert "raise --max_train_steps" in refused({**resuming, "max_train_steps": 2})
    assert "checkpoint-9 does not exist" in refused({**resuming, "resume_from_checkpoint": "checkpoint-9"})
    other = {"pretrained_model_name_or_path": base("sdxl"), "controlnet_model_name_or_path": None}
    assert "is of another model: controlnet.add_embedding" in refused({**resuming, **other})


@pytest.mark.full
def test_a_fresh_run_replaces_an_earlier_one_only_when_told_to(resuming, run):
    fresh = {**resuming, "resume_from_checkpoint": None, "max_train_steps": 1}
    assert "--overwrite_output_dir" in refused(fresh)
    assert column(run, "step") == [1, 2, 3, 4]
    (run / "notes.txt").write_text("mine")
    overwriting = {**fresh, "overwrite_output_dir": True}
    own_weights = {"lora_model_name_or_path": run / "checkpoint-4/a.safetensors", "controlnet_model_name_or_path": None}
    assert "which this run may remove" in refused({**overwriting, **own_weights, "method": "lora"})
    refused({**overwriting, "learning_rate": 1e30, "adam_weight_decay": 1e30, "lr_scheduler": "constant"})
    assert len(list(run.glob("set-aside/overwritten/checkpoint-*"))) == 4, "a run that fails at once costs nothing"
    (run / "set-aside/overwritten/checkpoint-4").rename(run / "checkpoint-4")
    train(overwriting, ranks=1)
    assert not (run / "set-aside").exists()
    assert "--overwrite_output_dir" in refused({**dict.fromkeys(COMMON), "config": run / "run.yaml"})
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-1"]
    assert column(run, "step") == [1]
    assert (run / "notes.txt").exists()
