"""The command line of a script that shardtrain does not replace, or replaces under other flags, gets one sentence."""

from dataclasses import replace

import pytest

from shardtrain import ShardtrainError
from shardtrain.cli import main
from shardtrain.config.options import BY_SPELLING, OPTIONS
from shardtrain.config.scripts import NEEDING_A_METHOD, OTHER_SCRIPTS
from shardtrain.config.stock import STOCK_FLAGS
from tests.config.test_parsing import settings_of

NOT_REPLACED = ", which shardtrain does not replace"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--resolution=512 --hflip --modifier_token <new1>", f"diffusers' custom_diffusion{NOT_REPLACED}"),
        ("--lora_rank 64 --pretrained_teacher_model=x --loss_type=huber", f"distillation{NOT_REPLACED}; --algorithm"),
        ("--enable_tiling --height 480 --instance_data_root videos", f"cogvideo{NOT_REPLACED}"),
        ("--use_lora --lora_r 16 --instance_data_image a.png", f"amused{NOT_REPLACED}"),
        ("--dataset_name=cifar10 --validation_images a.jpg b.jpg", "scripts for VQGANs"),
        ("--image_encoder_path x --weight_decay=0.01", "as --method ip_adapter with --image_encoder_name_or_path"),
        ("--vae_precision fp32", "instruct_pix2pix, which runs here with --method full --concat_conditioning added"),
        ("--gaussian_init_lora --rank 64", "with --concat_conditioning and --method full or lora added"),
        ("--validation_image https://example.com/a.png", "download the picture"),
    ],
)
def test_the_whole_answer_is_one_line(line, expected, capsys):
    with pytest.raises(SystemExit):
        main(["train", *line.split()])
    (answer,) = capsys.readouterr().err.splitlines()
    assert expected in answer


def test_a_config_gets_the_same_sentence_with_its_place(tmp_path):
    (tmp_path / "job.yaml").write_text("seed: 1\ndetection_resolution: 512")
    with pytest.raises(ShardtrainError, match=f"job.yaml, line 2: --detection_resolution .* t2i_adapter{NOT_REPLACED}"):
        settings_of("--config", tmp_path / "job.yaml")


def test_the_flags_that_give_a_script_away_are_not_ours_and_the_advised_ones_are():
    assert not OTHER_SCRIPTS.keys() & {*BY_SPELLING, *STOCK_FLAGS}
    assert NEEDING_A_METHOD.keys() <= {*BY_SPELLING, *STOCK_FLAGS}
    words = (word for script in (OTHER_SCRIPTS | NEEDING_A_METHOD).values() for word in script.advice.split())
    assert {word.strip("-,") for word in words if word.startswith("--")} <= OPTIONS.keys()


@pytest.mark.parametrize("name", ["hflip", "use_lora_bias"])
def test_a_plugin_may_have_a_setting_of_such_a_name(name, monkeypatch, tmp_path):
    option = replace(OPTIONS["use_dora"], name=name)
    for table in (OPTIONS, BY_SPELLING):
        monkeypatch.setitem(table, name, option)
    (tmp_path / "job.yaml").write_text(f"{name}: true")
    assert settings_of(f"--{name}") == settings_of("--config", tmp_path / "job.yaml") == {name: True}
