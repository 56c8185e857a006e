import subprocess
import sys

import pytest

from shardtrain import ShardtrainError
from shardtrain.cli import _parser
from shardtrain.config.parsing import given_settings, read_yaml, recorded_settings, to_yaml
from shardtrain.config.schema import TrainConfig


def settings_of(*arguments):
    return given_settings(_parser().parse_args(["train", *map(str, arguments)]))


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "run.yaml"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_settings_own_type_decides_what_yaml_means(config, encoding):
    text = (
        "learning_rate: 1e-5\r\nmixed_precision: no\r\nshard_frozen: on\r\nmax_train_steps: 1e4\r\nuse_ema: Yes\r\n"
        "validation_prompt: [007, 'null', no, caf\u00e9]\r\nvalidation_image: a.png\r\nrevision: 1.10\r\nseed:\r\n"
        "rank:\u00a08\r\n"
    )
    assert read_yaml(config(text, encoding)) == {
        "learning_rate": 1e-5,
        "mixed_precision": "no",
        "shard_frozen": "on",
        "max_train_steps": 10000,
        "use_ema": True,
        "validation_prompt": ("007", "null", "no", "caf\u00e9"),
        "validation_image": ("a.png",),
        "revision": "1.10",
        "seed": None,
        "rank": 8,
    }


def test_the_command_line_wins(config):
    path = config("learning_rate: 1\nuse_ema: true\nrank: 2\nvalidation_prompt: [a, b]")
    found = settings_of("--learning_rate=2", "--config", path, "--use_ema", "false", "--validation_prompts", "c")
    assert found == {"learning_rate": 2, "use_ema": False, "rank": 2, "validation_prompt": ("c",)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlerning_rate: 1", r'line 2: unknown setting "lerning_rate" \(did you mean "learning_rate"'),
        ("rank: 1\nrank: 2", "line 2: rank is set twice"),
        ("rank: 2.5", "line 1: rank: .* not a whole number"),
        ("learning_rate: 0,001", "not a number"),
        ("train_batch_size: 0", "less than 1"),
        ("mixed_precision: bf15", 'did you mean "bf16"'),
        ("instance_prompt: {a: b}", "in quotes"),
        ('output_dir: "C:\\Users\\me"', "single quotes"),
        ("- a", "expected lines like"),
        ("rank: !!python/object/apply:os.getpid []", "expected a plain value"),
        ("#\n" * 600_000, "limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_in_yaml_name_the_line_and_the_cause(config, text, message):
    with pytest.raises(ShardtrainError, match=message):
        read_yaml(config(text))


def test_a_recorded_config_reads_back_the_same_without_its_token(config):
    original = TrainConfig(
        validation_prompt=("a: b", "null", "1e3", "\u732b\n"), seed=2**62 + 1, default_caption="", hub_token="hf_secret"
    )
    text = to_yaml(recorded_settings(original))
    assert "hf_secret" not in text + repr(original)
    assert TrainConfig(**read_yaml(config(text)), hub_token="hf_secret") == original


def test_help_and_mistakes_need_no_heavy_import():
    program = "import sys, shardtrain.cli as c\ntry: c.main(sys.argv[1:])\n"
    program += "finally: assert not {'torch', 'numpy'} & set(sys.modules)"
    for arguments, code, expected in (
        (["--help"], 0, "gather"),
        (["train", "--help"], 0, "--learning_rate"),
        (["train", "--lerning_rate", "1"], 1, 'did you mean "--learning_rate"'),
    ):
        result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=60)
        assert result.returncode == code
        assert expected in result.stdout + result.stderr
        assert "Traceback" not in result.stderr


def test_epochs_on_the_command_line_beat_steps_in_the_config(config):
    assert settings_of("--config", config("max_train_steps: 9"), "--num_train_epochs", 2) == {"num_train_epochs": 2}
