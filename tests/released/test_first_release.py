"""What was written against commit 5803ed6, or by it. The files in 5803ed6/ are never written again."""

import inspect
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

import shardtrain
from shardtrain.cli import _parser, main
from shardtrain.config.options import BY_SPELLING
from tests.support.ranks import on_ranks
from tests.support.runs import COMMON, assert_same_training, column, metrics, train

RELEASE = Path(__file__).parent / "5803ed6"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_each_function_takes_its_arguments_as_before(name):
    now = [
        [p.name, p.kind.name, repr(p.default)] for p in inspect.signature(getattr(shardtrain, name)).parameters.values()
    ]
    before = INTERFACE["functions"][name]
    assert [parameter for parameter in now if parameter in before] == before
    assert all("empty" not in default for parameter in now if parameter not in before for default in parameter[2:])


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_each_flag_still_parses(command):
    required, flags = INTERFACE["commands"][command]["required"], INTERFACE["commands"][command]["flags"]
    parser = _parser()
    for flag, values in flags.items():
        for value in values:
            parsed = vars(parser.parse_args([command, *required, flag, *value]))
            if option := "config" in parsed and BY_SPELLING.get(flag[2:]):
                assert option.name in parsed
    assert parser.parse_args([command, *required]).run


def test_a_program_that_uses_all_of_its_library_runs(base, tmp_path):
    arguments, program = ["program.py", str(base("sd")), str(tmp_path)], str(RELEASE / "program.py")

    def work():
        sys.argv = arguments
        return runpy.run_path(program)["USED"]

    assert on_ranks(2, work) == [sorted([*INTERFACE["functions"], "ShardtrainError"])] * 2


@pytest.mark.parametrize(("name", "ranks"), [("controlnet", 2), ("lora", 1)])
def test_its_checkpoints_resume_to_the_result_of_its_own_unbroken_run(name, ranks, tmp_path, monkeypatch):
    """They are of a ControlNet with buckets and an EMA, and of a LoRA with random crops, each at step 2 of 6."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
    expected, run = Path(f"{name}-finished"), Path(name)
    main(["gather", str(run), "--output_dir", "start", "--weights", "live"])
    output = train({**dict.fromkeys(COMMON), "config": run / "run.yaml", "resume_from_checkpoint": "latest"}, ranks)
    assert "warning" not in output
    assert column(run, "loss") == pytest.approx([row["loss"] for row in metrics(expected)[2:]], rel=1e-4)
    (result,) = expected.glob("*.safetensors")
    assert_same_training(
        load_file(run / result.name), load_file(result), load_file(next(Path("start").rglob(result.name)))
    )
    before, after = (yaml.safe_load((folder / name / "run.yaml").read_text()) for folder in (RELEASE, Path()))
    assert {key for key in before if before[key] != after.get(key)} <= {
        *("gradient_checkpointing", "caption_column", "aspect_ratio_buckets"),
        *("gradient_accumulation_steps", "conditioning_image_column"),
    }
