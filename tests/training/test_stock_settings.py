"""Flags of diffusers' scripts have the effect that they have there."""

import json
import re
import shutil
import textwrap

import pytest
import torch
from diffusers.optimization import get_scheduler
from safetensors.torch import load_file

from tests.support.faults import alter_losses
from tests.support.pairs import validation_settings
from tests.support.reference import train_controlnet
from tests.support.runs import COMMON, assert_same_training, column, stored_group, train
from tests.support.tiers import full


@pytest.mark.parametrize("scheduler", ["polynomial", full("cosine_with_restarts")])
def test_scaled_learning_rate_curves(job, scheduler):
    curve = {"lr_scheduler": scheduler, "lr_warmup_steps": 1, "lr_power": 2, "lr_num_cycles": 2, "max_train_steps": 5}
    train({**job, **curve, "scale_lr": True, "learning_rate": 1e-3, "gradient_accumulation_steps": 2})
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3 * 2 * 2 * 2)
    schedule, expected = get_scheduler(scheduler, optimizer, None, 1, 5, num_cycles=2, power=2), []
    for _ in range(5):
        expected += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert column(job["output_dir"], "lr") == pytest.approx(expected)


def test_result_dtype_validation_by_epochs_and_idle_flags(job, data):
    validation = {**validation_settings("sd", "controlnet", data), "validation_steps": None, "validation_epochs": 2}
    epochs = {"max_train_samples": 4, "max_train_steps": None, "num_train_epochs": 3}
    output = train({**job, **validation, **epochs, "save_weight_dtype": "bf16", "ema_power": 0.5}, ranks=1)
    run = job["output_dir"]
    assert {path.name for path in (run / "validation").iterdir()} == {"step-4", "step-6"}
    result = load_file(run / "diffusion_pytorch_model.safetensors")
    assert {tensor.dtype for tensor in result.values()} == {torch.bfloat16}
    assert "--ema_power has no effect without --use_ema" in output


@pytest.mark.full
def test_the_printed_snippet_predicts_what_was_trained(job, data):
    settings = {**job, **validation_settings("sd", "controlnet", data), "prediction_type": "v_prediction"}
    output, namespace = train({**settings, "max_train_steps": 1}, ranks=1), {}
    exec(textwrap.dedent(re.search(r"loads with:\n\n((    .*\n)+)", output)[1]), namespace)
    assert namespace["pipeline"].scheduler.config.prediction_type == "v_prediction"


def show_captions(rank):
    alter_losses(lambda loss, batch: print(*(f"\ncaption: {caption}\n" for caption in batch.raw["caption"])) or loss)


@pytest.mark.parametrize(("caption_column", "expected"), [("text", {"a cat", "sks"}), full(None, {"sks"})])
def test_a_named_caption_column_wins_over_the_instance_prompt(base, data, tmp_path, caption_column, expected):
    folder = shutil.copytree(data, tmp_path / "data")
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    (folder / "metadata.jsonl").write_text(
        "".join(json.dumps(row | {"text": text}) + "\n" for row, text in zip(rows, ["a cat", None], strict=False))
    )
    run = {"pretrained_model_name_or_path": base("sd"), "method": "lora", "train_data_dir": folder}
    run |= {"instance_prompt": "sks", "caption_column": caption_column, "output_dir": tmp_path / "first"}
    replay = {"config": tmp_path / "first/run.yaml", "output_dir": tmp_path / "second"}
    for settings in (run, replay):
        output = train({**settings, "max_train_steps": 1}, ranks=1, before=show_captions)
        assert set(re.findall(r"caption: (.*)", output)) == expected


@pytest.mark.full
def test_tf32_is_allowed_and_follows_fp32(job):
    def show_precision(rank):
        alter_losses(lambda loss, batch: print(f"<{torch.get_float32_matmul_precision()}>") or loss)

    assert "<high>" in train({**job, "allow_tf32": True}, before=show_precision)
    reference = train_controlnet({**COMMON, **job}, 4)
    trained = stored_group(job["output_dir"] / "checkpoint-3")
    assert_same_training(trained, reference["weights"], reference["start"], 0.05)
