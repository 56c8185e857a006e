"""`plan` says how many devices a run needs, for how long, and how much disk."""

import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardtrain.cli import main
from shardtrain.commands.plan.hardware import Hardware, speeds_of
from shardtrain.planning.estimator import Traffic, Work
from shardtrain.planning.job import Cluster
from shardtrain.planning.layout import Layout
from shardtrain.planning.timing import Speeds, update_seconds
from shardtrain.training.setup.disk import most_checkpoints
from shardtrain.training.setup.settings import resolve_config
from shardtrain.utils.errors import ShardtrainError
from tests.planning.test_plan import GIB, estimator_for
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.models import write_data
from tests.support.runs import column, flags, train
from tests.support.tiers import full

OPEN = {"sharding_strategy": None, "shard_frozen": None, "max_train_steps": None, "train_batch_size": None}


def bytes_in(text):
    number, unit = text.split()
    return float(number) * {"KiB": 2**10, "MiB": 2**20}[unit]


def test_the_updates_and_the_disk_are_those_of_the_real_run(base, data, tmp_path, capsys):
    settings = {**OPEN, "pretrained_model_name_or_path": base("sd"), "method": "full", "global_batch_size": 4}
    settings |= {"num_train_epochs": 3, "checkpointing_steps": 2, "precompute": "on", "random_flip": True}
    settings |= {"train_data_dir": data, "output_dir": tmp_path / "run", "precompute_dir": tmp_path / "store"}
    settings |= {"milestone_steps": 3}
    main(["plan", *flags(settings), "--devices", "1", "--device_memory", "1GiB"])
    report = capsys.readouterr().out
    train(settings, ranks=1)
    updates, count, checkpoint, encodings = re.search(
        r"(\d+) updates of 4, from 7 samples.\nDisk: .*: (\d+) x (.*?) of.* about (.*?) of", report
    ).groups()

    def size(folder):
        return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))

    assert int(updates) == len(column(tmp_path / "run", "loss"))
    assert int(count) == len(list((tmp_path / "run").glob("checkpoint-*")))
    # The files have headers too, which a tiny model does not dwarf.
    assert bytes_in(checkpoint) == pytest.approx(size(tmp_path / "run/checkpoint-2"), rel=0.3)
    assert bytes_in(encodings) == pytest.approx(size(tmp_path / "store"), rel=0.15)


@pytest.mark.full
def test_the_encodings_count_with_the_real_captions_and_buckets(base, tmp_path, capsys):
    data = write_data(tmp_path / "data", sizes=((64, 64), (32, 64), (32, 64)))
    settings = {**OPEN, "pretrained_model_name_or_path": base("qwen_image"), "method": "lora", "train_data_dir": data}
    settings |= {"resolution": 64, "bucket_list": "64,64;64,32", "max_train_steps": 1, "precompute": "on"}
    settings |= {"output_dir": tmp_path / "run", "precompute_dir": tmp_path / "store", "train_batch_size": 1}
    main(["plan", *flags(settings), "--devices", "1", "--device_memory", "1GiB"])
    predicted = bytes_in(re.search(r"about (.*?) of encodings", capsys.readouterr().out)[1])
    train(settings, ranks=1)
    stored = sum(path.stat().st_size for path in (tmp_path / "store").rglob("*.safetensors"))
    assert predicted == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize(
    ("steps", "settings", "expected"),
    [
        (10, {}, len({4, 8, 10})),
        (12, {"milestone_steps": 6}, len({4, 6, 8, 12})),
        (40, {"milestone_steps": 20, "checkpoints_total_limit": 2}, len({20, 28, 32, 36, 40})),
        (
            40,
            {"checkpoints_total_limit": 2, "keep_best": "validation_loss", "validation_samples": 1},
            len({4, 32, 36, 40}),
        ),
        (8, {"milestone_steps": 4, "checkpoints_total_limit": 2}, len({4, 8})),
    ],
)
def test_each_checkpoint_counts_once(steps, settings, expected):
    assert most_checkpoints(resolve_config({"checkpointing_steps": 4, **settings}, None), steps) == expected


@pytest.mark.full
def test_a_plan_does_without_data_that_is_elsewhere(base, capsys):
    settings = {**OPEN, "pretrained_model_name_or_path": base("sd"), "method": "full", "train_data_dir": "/absent"}
    main(["plan", *flags(settings), "--devices", "1", "--device_memory", "1KiB", "--train_batch_size", "1"])
    output = capsys.readouterr()
    assert output.out.startswith("It does not fit on 1 x 1 KiB, and no change that was tried makes it fit.")
    assert "the plan is made without the data" in output.err


@pytest.mark.parametrize("recompute", [full("off"), "full"])
def test_flops_are_those_that_torch_counts_in_a_real_pass(base, recompute):
    settings = {"pretrained_model_name_or_path": str(base("flux")), "method": "full", "train_batch_size": 2}
    settings |= {"resolution": 16, "precompute": "off"}
    work = estimator_for(settings, Cluster(1, 1, GIB))[0].work(
        Layout("none", False, recompute=recompute, micro_batch=2)
    )
    method = method_for(settings)
    models = whole_models(method, recompute)
    # torch's counter knows attention on the CPU only as matrix products, which do not repeat one in the backward pass.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        method.loss(models, random_batch(), CPU).value.backward()
    assert work.model_flops + work.repeated_flops == pytest.approx(counter.get_total_flops(), rel=0.08)
    assert (work.repeated_flops > 0) == (recompute == "full")


def test_each_kind_of_traffic_takes_its_own_link():
    speeds, work = Speeds(tflops=100, within_node=100, across_nodes=10), Work(10e12, 3e12, 0)
    traffic, cluster = Traffic(shard=30e9, replica=1e9, context=5e9), Cluster(16, 8, GIB)
    hybrid = update_seconds(work, traffic, Layout("hybrid", True, 8, context=2), cluster, speeds)
    assert hybrid == pytest.approx([0.3 + 0.1, 0.65 + 0.05 + 0.3 + 0.1])
    assert update_seconds(work, traffic, Layout("full", True, context=16), cluster, speeds)[1] == pytest.approx(
        0.65 + 0.5 + 3.1
    )
    assert update_seconds(Work(0, 0, 1e4), Traffic(0, 0, 0), Layout("none", False), cluster, speeds) == pytest.approx(
        [0.05, 0.5]
    )


def test_speeds_come_from_flags_or_else_from_doctors_report(tmp_path):
    links = {
        "within a node": {"all-gather GB/s": 210, "reduce-scatter GB/s": 200},
        "across nodes": {"all-gather GB/s": 20},
    }
    details = {"bandwidth": links, "transport": ["P2P"], "speed": {"rank 0": {"tflops": 250}}}
    report = tmp_path / "doctor.json"
    report.write_text(json.dumps({"checks": {name: {"details": found} for name, found in details.items()}}))
    config = resolve_config({"mixed_precision": "bf16"}, None)
    assert speeds_of(Hardware(GIB, doctor_report=report), config) == Speeds(250, 200, 20)
    assert speeds_of(Hardware(GIB, doctor_report=report, across_nodes=5), config) == Speeds(250, 200, 5)
    report.write_text('{"checks": {"speed": {"passed": false}}}')
    with pytest.raises(ShardtrainError, match="is not the report of a `shardtrain doctor` that finished"):
        speeds_of(Hardware(GIB, doctor_report=report), config)
