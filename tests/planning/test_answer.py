"""`plan` answers first, and every flag that it offers makes the run fit."""

import re
import shlex

import pytest

from benchmarks.architectures import narrowed, write_pipeline
from shardtrain.cli import main
from tests.support.tiny import TINY


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A skeleton whose weights dwarf its activations, unless the resolution is high."""
    sizes = {"num_attention_heads": 32, "attention_head_dim": 32, "num_layers": 8, "cross_attention_dim": 1024}
    sizes |= {"num_cross_attention_heads": 32, "cross_attention_head_dim": 32}
    return write_pipeline(narrowed(TINY["sana"], transformer=sizes), tmp_path_factory.mktemp("wide"), weights=False)


@pytest.fixture
def plan(wide, capsys):
    def run(flags):
        usual = "--method lora --mixed_precision bf16 --resolution 32 --max_sequence_length 8 --train_batch_size 1"
        main(["plan", "--pretrained_model_name_or_path", str(wide), *shlex.split(f"{usual} {flags}")])
        return capsys.readouterr()

    return run


def offers(report):
    return dict(re.findall(r"^- (.*): (--.*)", report, re.MULTILINE))


def test_a_run_that_does_not_fit_is_told_first_what_would(plan):
    asked = "--devices 1 --device_memory 280MiB"
    output = plan(asked)
    answer, recommended, *_ = output.out.splitlines()
    assert answer.startswith("It fits on 1 x 280 MiB only with an int8 base")
    assert offers(output.out) == {"An int8 base": "--quantize_frozen int8", "Offloading": "--cpu_offload"}
    assert "of host memory" in output.out
    assert "planning: offloading" in output.err
    assert "planning: 2 x" not in output.err, "--devices rules other numbers out"
    assert "activ" not in output.out, "the table of layouts was not asked for"
    again = plan(f"{asked} {recommended.removeprefix('Recommended: ')}").out
    assert again.splitlines()[0] == answer.replace(" only with an int8 base, and then", ", and")


@pytest.mark.full
@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("--device_memory 1GiB --resolution 128 --train_batch_size 16 --recompute off", ["Another layout"]),
        ("--device_memory 400MiB --mixed_precision no", ["Half precision"]),
        ("--device_memory 2400MiB --method full --use_ema --offload_ema", ["8-bit Adam", "Offloading"]),
        ("--device_memory 200MiB --resolution 256 --bucket_list '256,256;192,320'", ["and a lower resolution"]),
    ],
)
def test_each_offer_fits_once_it_is_pasted(plan, asked, expected):
    offered = offers(plan(f"--devices 1 {asked}").out)
    assert len(offered) == len(expected)
    for (name, flags), ending in zip(offered.items(), expected, strict=True):
        assert name.endswith(ending)
        assert re.match(r"It fits on 1 x [^,]*B, and takes", plan(f"--devices 1 {asked} {flags}").out)


@pytest.mark.full
def test_more_devices_train_on_the_same_samples_in_fewer_hours(plan):
    asked = "--device_memory 280MiB --gradient_accumulation_steps 4 --max_train_steps 1000 --num_samples 64"
    report = plan(asked).out
    answer, recommended, *_ = report.splitlines()
    assert re.fullmatch(r"It needs 4 x 280 MiB, .* It fits on 1 with --quantize_frozen int8", answer)
    rows = re.findall(r"^ +(\d+) +(\d+) +([\d,]+) +[\d.]+ to ([\d.]+) ", report, re.MULTILINE)
    assert [row[:3] for row in rows] == [
        *[("4", "4", "1,000"), ("8", "8", "500")],
        *[("16", "16", "250"), ("32", "32", "125"), ("64", "64", "63")],
    ]
    hours = [float(row[3]) for row in rows]
    assert hours == sorted(set(hours), reverse=True)
    again = plan(f"{asked} --devices 4 {recommended.removeprefix('Recommended: ')}").out
    assert again.startswith("It fits on 4 x 280 MiB, and takes")
    assert "1,000 updates of 4" in again


@pytest.mark.full
def test_encodings_that_the_run_is_too_short_to_use_again_take_no_disk(plan):
    asked = "--devices 1 --device_memory 1GiB --recompute full --center_crop --max_train_steps 100"
    assert "of encodings" in plan(f"{asked} --num_samples 10").out
    assert "encodings" not in plan(f"{asked} --num_samples 1000000").out
