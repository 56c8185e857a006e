"""No setting that the user gave is dropped in silence, and none means something else than it looks."""

import logging

import pytest
import yaml

from shardtrain import ShardtrainError
from shardtrain.cli import _parser
from shardtrain.config.idle import idle_notes
from shardtrain.config.parsing import given_settings, read_yaml, recorded_settings
from shardtrain.training.setup.settings import resolve_config
from shardtrain.utils.log import log
from tests.support import models
from tests.support.inprocess import method_for
from tests.support.runs import column, train


def notes(config):
    return idle_notes(config, config.given)


def settings_of(*arguments):
    return given_settings(_parser().parse_args(["train", *map(str, arguments)]))


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(log, "warning", said.append)
    return said


def test_repeats_lengthen_any_methods_epoch(base, tmp_path):
    images = models.write_data(tmp_path / "data", count=2) / "images"
    settings = {"pretrained_model_name_or_path": base("sd"), "method": "lora", "output_dir": tmp_path / "out"}
    settings |= {"instance_data_dir": images, "instance_prompt": "a", "max_train_steps": None, "num_train_epochs": 1}
    train({**settings, "train_batch_size": 20, "repeats": 100}, 1)
    assert len(column(tmp_path / "out", "step")) == 10
    assert resolve_config({"method": "lora", "repeats": 1}, None).repeats == 1
    assert resolve_config({"method": "textual_inversion"}, None).repeats == 100


def test_a_flag_given_twice(warnings):
    with pytest.raises(ShardtrainError, match=r"--train_data_dir is given twice \(a and b\)"):
        settings_of("--train_data_dir", "a", "--train_data_dir", "b")
    assert (
        settings_of("--seed=1", "--seed=2", "--hub_token=x", "--hub_token=secret", "--rank=8", "--rank=8")["seed"] == 2
    )
    assert warnings == ["--seed is given twice, and the last wins: 2", "--hub_token is given twice, and the last wins"]


def test_an_idle_setting_is_noted_even_at_its_default_and_is_recorded_only_if_given(warnings):
    config = resolve_config({"method": "full", "lr_warmup_steps": 500, "lr_power": 1.0, "rank": 4}, None)
    assert [note.split()[0] for note in notes(config)] == ["--lr_warmup_steps", "--lr_power"]
    assert warnings == ["--rank is for --method lora, and this run is full with adamw, so it has no effect"]
    assert "lr_power" in recorded_settings(config)
    assert "ema_power" not in recorded_settings(config)
    assert notes(resolve_config({"lr_warmup_steps": 0}, None)) == []
    assert notes(resolve_config(recorded_settings(resolve_config({"max_train_steps": 5}, None)), None)) == []


def test_paths_are_expanded_and_prompts_are_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.delenv("NOWHERE", raising=False)
    file = tmp_path / "config.yaml"
    typed = {"output_dir": "~/runs/x", "precompute_dir": "$SCRATCH/enc", "validation_image": ["${SCRATCH}/$5$$.png"]}
    file.write_text(yaml.safe_dump({**typed, "validation_prompt": "~ $SCRATCH"}))
    assert read_yaml(file) == {
        "output_dir": "/home/me/runs/x",
        "precompute_dir": "/scratch/enc",
        "validation_image": ("/scratch/$5$.png",),
        "validation_prompt": ("~ $SCRATCH",),
    }
    assert settings_of("--output_dir=~/$SCRATCH")["output_dir"] == "/home/me/$SCRATCH"
    # Commit 5803ed6 took the name literally, and its run must still be found.
    (tmp_path / "~/runs/x").mkdir(parents=True)
    assert read_yaml(file)["output_dir"] == "~/runs/x"
    file.write_text("seed: 1\noutput_dir: $NOWHERE/x\n")
    with pytest.raises(ShardtrainError, match="line 2: output_dir: the variable NOWHERE is not set"):
        read_yaml(file)


@pytest.mark.parametrize("flag", ["--rank=1e9", "--lora_dropout=1", "--learning_rate=1e39", "--resolution=1e9"])
def test_a_value_that_cannot_work_is_refused(flag):
    with pytest.raises(ShardtrainError, match=f"argument {flag.partition('=')[0]}"):
        settings_of(flag)


@pytest.mark.parametrize("template", ["local_rank: {}", "? {}\n: 1"])
@pytest.mark.parametrize("flag", ["--config", "--accelerate_config"])
def test_an_alias_bomb_is_refused_without_being_expanded(tmp_path, template, flag):
    levels = ", ".join(f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))
    (tmp_path / "bomb.yaml").write_text(template.format(f"[&a0 [x], {levels}]"))
    with pytest.raises(ShardtrainError, match="with its aliases spelled out, larger than the limit"):
        settings_of(flag, tmp_path / "bomb.yaml")


def test_flux_samples_with_its_own_guidance(base):
    def guidance(**settings):
        family = method_for({"pretrained_model_name_or_path": base("flux"), "method": "lora", **settings}).family
        return family.call_arguments("a", 16, 16)["guidance_scale"]

    assert guidance(guidance_scale=1) == 3.5
    assert guidance(guidance_scale=1, validation_guidance_scale=2) == 2


def test_a_librarys_warning_about_the_users_input_is_passed_on_once(warnings):
    for _ in range(2):
        logging.getLogger("diffusers.loaders").warning("Some keys of\n  your file were not used")
    assert warnings == ["diffusers: Some keys of your file were not used"]
