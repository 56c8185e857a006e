import subprocess
import sys

import pytest

from shardtrain import ShardtrainError
from shardtrain.config.options import BY_SPELLING
from shardtrain.config.stock import STOCK_FLAGS
from shardtrain.families.registry import FAMILIES
from shardtrain.training.setup.settings import resolve_config
from shardtrain.utils.log import show_messages
from tests.config.stock_flags import SCRIPTS
from tests.config.test_parsing import settings_of
from tests.support.pairs import WITH_LANGUAGE_MODELS, validation_settings
from tests.support.ranks import free_port
from tests.support.runs import flags, train

FLAGS = {script: dict(word.partition("=")[::2] for word in words.split()) for script, words in SCRIPTS.items()}
OLD_FSDP1 = """
distributed_type: FSDP
mixed_precision: bf16
fsdp_config:
  fsdp_auto_wrap_policy: SIZE_BASED_WRAP
  fsdp_min_num_params: 100000000
  fsdp_backward_prefetch_policy: BACKWARD_PRE
  fsdp_offload_params: false
  fsdp_sharding_strategy: 1
  fsdp_state_dict_type: FULL_STATE_DICT
"""


def test_every_flag_is_a_setting_or_gets_a_note_or_a_reason(capsys):
    show_messages()
    for name, default in {name: default for script in FLAGS.values() for name, default in script.items()}.items():
        if name in BY_SPELLING:
            assert not default or BY_SPELLING[name].name in settings_of("--method=full", f"--{name}={default}")
        elif default or STOCK_FLAGS[name].harmless is None:
            assert settings_of("--method=full", f"--{name}={default or 'true'}") == {"method": "full"}
            assert capsys.readouterr().err == f"--{name} is not needed: {STOCK_FLAGS[name].reason}\n"
        else:
            with pytest.raises(ShardtrainError, match=f"--{name} is not supported: ."):
                settings_of("--method=full", f"--{name}")


def test_all_52_flags_of_train_controlnet_work_and_keep_their_defaults():
    script = FLAGS["train_controlnet.py"]
    assert len(script) == 52
    assert all(name in BY_SPELLING or STOCK_FLAGS[name].harmless is None for name in script)
    stated = settings_of(*(f"--{name}={default}" for name, default in script.items() if default))
    config = resolve_config({}, FAMILIES["sd"]).flat()
    assert [name for name, value in stated.items() if config[name] != value] == ["tracker_project_name"]


@pytest.mark.parametrize(
    ("family", "method", "expected"),
    [
        ("sdxl", "controlnet", (512, 4, 5e-6, True)),
        ("sd", "full", (512, 16, 1e-4, False)),
        ("sdxl", "full", (1024, 16, 1e-4, False)),
        ("sdxl", "lora", (1024, 4, 1e-4, False)),
        ("sd3", "full", (512, 4, 1e-4, False, 77, "logit_normal")),
        ("flux", "full", (512, 4, 1e-4, False, 77, "none")),
        ("flux", "lora", (512, 4, 1e-4, False, 512, "none")),
        *((family, "lora", (512, 4, 1e-4, False, 512, "none")) for family in WITH_LANGUAGE_MODELS),
        ("sd", "textual_inversion", (512, 16, 1e-4, False)),
        ("unconditional", "full", (64, 16, 1e-4, False)),
    ],
)
def test_defaults_are_those_of_the_script_for_the_family_and_method(family, method, expected):
    config = resolve_config({"method": method}, FAMILIES[family]).flat()
    names = (
        "resolution",
        "train_batch_size",
        "learning_rate",
        "center_crop",
        "max_sequence_length",
        "weighting_scheme",
    )
    assert tuple(config[name] for name in names[: len(expected)]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            OLD_FSDP1,
            {"mixed_precision": "bf16", "sharding_strategy": "full", "wrap_policy": "size", "wrap_min_params": 10**8},
        ),
        (
            "distributed_type: MULTI_GPU\nmixed_precision: 'no'\ndynamo_config: {dynamo_backend: INDUCTOR}",
            {"compile": True},
        ),
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD, fsdp_offload_params: true,\n"
            "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP, fsdp_transformer_layer_cls_to_wrap: 'A, B'}",
            {"sharding_strategy": "hybrid", "cpu_offload": True, "wrap_policy": "classes", "wrap_classes": ("A", "B")},
        ),
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false,\n"
            "  fsdp_activation_checkpointing: true, fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP}",
            {"sharding_strategy": "grad_op", "gradient_checkpointing": True},
        ),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_reshard_after_forward: NO_SHARD}", {"sharding_strategy": "none"}),
    ],
    ids=["old FSDP1", "DDP", "FSDP1", "FSDP2", "newer FSDP1"],
)
def test_accelerate_configs_map_to_settings(tmp_path, text, expected):
    (tmp_path / "accelerate.yaml").write_text(text)
    assert settings_of("--accelerate_config", tmp_path / "accelerate.yaml") == expected


def test_the_users_own_flags_win_and_deepspeed_is_refused(tmp_path):
    path = tmp_path / "accelerate.yaml"
    path.write_text(OLD_FSDP1)
    own = {"mixed_precision": "no", "wrap_policy": "blocks"}
    found = settings_of("--accelerate_config", path, *(f"--{name}={value}" for name, value in own.items()))
    assert found == {**own, "sharding_strategy": "full"}
    path.write_text("distributed_type: DEEPSPEED")
    with pytest.raises(ShardtrainError, match="DEEPSPEED is not supported"):
        settings_of("--accelerate_config", path)


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["flag", "accelerate launch"])
def test_an_old_fsdp1_config_trains_and_validates(job, data, tmp_path, launcher):
    path = tmp_path / "accelerate.yaml"
    settings = {**job, **validation_settings("sd", "controlnet", data), "sharding_strategy": None}
    path.write_text(OLD_FSDP1)
    if launcher == "flag":
        output = train({**settings, "accelerate_config": path})
    else:
        launch = [
            "-m",
            "accelerate.commands.launch",
            "--config_file",
            path,
            "--num_processes=2",
            f"--main_process_port={free_port()}",
        ]
        result = subprocess.run(
            [sys.executable, *launch, "launch/train.py", *flags(settings)], capture_output=True, text=True, timeout=240
        )
        assert result.returncode == 0, result.stderr
        output = result.stderr
    assert "Layout: --sharding_strategy full" in output
    assert "on 2 x cpu" in output
    recorded = (job["output_dir"] / "run.yaml").read_text()
    assert all(
        line in recorded for line in ("mixed_precision: bf16", "wrap_policy: size", "wrap_min_params: 100000000")
    )
    assert (job["output_dir"] / "validation/step-3/contact-sheet.png").exists()


def test_an_unknown_optimizer_is_refused_and_the_stock_spelling_of_adamw_is_taken():
    assert resolve_config(settings_of("--optimizer", "AdamW"), None).optimizer == "adamw"
    with pytest.raises(ShardtrainError, match="--optimizer lion is not supported: choose from adamw"):
        resolve_config(settings_of("--optimizer", "lion"), None)


@pytest.mark.parametrize(
    ("in_file", "flags", "expected"),
    [
        ("gradient_checkpointing: true", [], ("full", 4, 1)),
        ("gradient_checkpointing: false", [], ("off", 4, 1)),
        ("gradient_checkpointing: true", ["--recompute", "selective"], ("selective", 4, 1)),
        ("recompute: off", ["--gradient_checkpointing"], ("full", 4, 1)),
        ("train_batch_size: 2", ["--global_batch_size", 64], ("auto", None, None)),
        ("global_batch_size: 64", ["--train_batch_size", 2], ("auto", 2, None)),
    ],
)
def test_two_ways_to_say_one_thing(tmp_path, in_file, flags, expected):
    (tmp_path / "job.yaml").write_text(in_file)
    config = resolve_config(settings_of("--config", tmp_path / "job.yaml", *flags), None)
    assert (config.recompute, config.train_batch_size, config.gradient_accumulation_steps) == expected
