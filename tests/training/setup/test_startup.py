"""A mistake gets one clear message, before any model loads."""

import json
import re
import shutil

import pytest

from shardtrain.training.setup import run_plan
from shardtrain.training.setup.disk import disk_use
from shardtrain.utils.files import scratch_path
from tests.support.faults import before_calls
from tests.support.runs import refused, train
from tests.support.tiers import tiered_cases

MISTAKES = {
    "no model": ({"pretrained_model_name_or_path": None}, "pass --pretrained_model_name_or_path"),
    "missing model": ({"pretrained_model_name_or_path": "./absent"}, "./absent: no such folder"),
    "missing data": ({"train_data_dir": "absent"}, "absent does not exist"),
    "missing variant": ({"variant": "fp16"}, 'no weights of the variant "fp16"'),
    "missing validation image": (
        {"validation_prompt": "a", "validation_image": "absent.png"},
        '"absent.png" not found',
    ),
    "prompt without image": ({"validation_prompt": "a"}, "1 --validation_prompt and 0 --validation_image"),
    "wrap class": ({"wrap_policy": "classes", "wrap_classes": "Resnet"}, "The classes there: Attention, BasicTrans"),
    "shard group": ({"sharding_strategy": "hybrid", "shard_group_size": 3}, "does not divide the number of ranks, 2"),
    "resolution": ({"resolution": 20}, "multiple of 8"),
    "another method's flag": ({"rank": 8}, "--rank is for --method lora"),
    "another family's flag": ({"flow_shift": 2}, "--flow_shift is for the family sd3 or flux"),
    "contradiction": ({"sharding_strategy": "none"}, "--shard_frozen cannot be on"),
}
QUICK = ("missing model", "missing data", "shard group", "another method's flag")


def assert_early(output, message):
    assert message in output
    assert "Traceback" not in output
    assert "a rank" not in output, "a model was loaded"


@pytest.mark.parametrize(("settings", "message"), tiered_cases(MISTAKES, quick=QUICK))
def test_mistake(job, settings, message):
    assert_early(refused({**job, **settings}, ranks=2), message)


def test_wrong_models(job, base, tmp_path):
    assert_early(refused({**job, "pretrained_model_name_or_path": base("sd") / "unet"}), "pass the pipeline around it")
    assert_early(refused({**job, "pretrained_model_name_or_path": base("sdxl")}), "made for another model")
    assert_early(refused({**job, "controlnet_model_name_or_path": base("sd") / "unet"}), "takes a ControlNetModel")
    empty_cell = {
        "pretrained_model_name_or_path": base("flux"),
        "method": "textual_inversion",
        "controlnet_model_name_or_path": None,
    }
    assert_early(refused({**job, **empty_cell}), "FluxPipeline: controlnet, full, lora\n")

    unknown = shutil.copytree(base("sd"), tmp_path / "unknown")
    index = json.loads((unknown / "model_index.json").read_text())
    (unknown / "model_index.json").write_text(json.dumps({**index, "_class_name": "KandinskyPipeline"}))
    assert_early(
        refused({**job, "pretrained_model_name_or_path": unknown}), "is a KandinskyPipeline. What can be trained"
    )


def test_a_disk_too_small_for_one_checkpoint_is_found_before_training(job):
    def shrink_disk(rank):
        usage = shutil.disk_usage("/")._replace(free=1000)
        shutil.disk_usage = lambda path: usage

    assert_early(refused(job, before=shrink_disk), "a checkpoint takes")


@pytest.mark.full
def test_what_a_killed_save_left_does_not_count_against_the_disk(job):
    leftover = scratch_path(job["output_dir"])
    leftover.mkdir(parents=True)

    def fill_disk(rank):
        usage = shutil.disk_usage("/")
        shutil.disk_usage = lambda path: usage._replace(free=1000) if leftover.exists() else usage

    train({**job, "max_train_steps": 1}, ranks=1, before=fill_disk)
    assert (job["output_dir"] / "checkpoint-1").is_dir()


def test_a_full_run_does_not_replace_a_gathered_model_unasked(job):
    (job["output_dir"] / "unet").mkdir(parents=True)
    assert_early(refused({**job, "method": "full", "controlnet_model_name_or_path": None}), "an earlier run (unet)")


@pytest.mark.full
def test_an_ema_is_dropped_only_on_purpose(job):
    train({**job, "use_ema": True, "max_train_steps": 1}, ranks=1)
    resumed = {**job, "resume_from_checkpoint": "latest", "max_train_steps": 2}
    assert_early(refused(resumed), "has an EMA: pass --use_ema")
    assert "use_ema: True -> False" in train({**resumed, "use_ema": False}, ranks=1)


@pytest.mark.full
def test_another_methods_result_is_left_whole(job):
    train({**job, "max_train_steps": 1}, ranks=1)
    lora = {"method": "lora", "controlnet_model_name_or_path": None, "overwrite_output_dir": True}
    train({**job, **lora, "max_train_steps": 1}, ranks=1)
    names = {path.name for path in job["output_dir"].iterdir()}
    assert {"config.json", "diffusion_pytorch_model.safetensors", "pytorch_lora_weights.safetensors"} <= names


@pytest.mark.full
def test_the_disk_check_counts_the_frozen_components_that_a_whole_pipeline_has_copies_of(job):
    def report(rank):
        before_calls(run_plan, "check_disk_space", lambda _, *given: print(f"\nresult {disk_use(*given).result_bytes}"))

    output = train(
        {**job, "method": "full", "controlnet_model_name_or_path": None, "max_train_steps": 1}, 1, before=report
    )
    written = sum(path.stat().st_size for path in job["output_dir"].glob("*/*") if "checkpoint" not in path.parent.name)
    assert int(re.search(r"result (\d+)", output)[1]) == pytest.approx(written, rel=0.15)
