import re
from dataclasses import replace

import pytest
import torch
from torch import profiler

from benchmarks.architectures import write_pipeline
from shardtrain.cli import main
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.choice import Cluster
from shardtrain.planning.footprint import footprint
from shardtrain.planning.layout import Layout
from shardtrain.planning.meter import metering
from shardtrain.planning.plan import planned_method, predictions
from shardtrain.planning.tracing import Tracer
from shardtrain.sharding.shards import local_bytes
from shardtrain.training import loop
from shardtrain.training.optimizer import Optimizer
from shardtrain.training.state import TrainState
from tests.support import models
from tests.support.runs import COMMON, train

GIB = 2**30


@pytest.fixture(scope="module")
def mid_size(tmp_path_factory):
    """Large enough that weights, activations and gathered units all matter."""
    folder = tmp_path_factory.mktemp("mid")
    pipeline = models.sd()
    pipeline.register_modules(unet=models.unet(block_out_channels=(64, 128)))
    pipeline.save_pretrained(folder)
    return folder


def measure_updates(rank):
    """Prints the bytes held between updates, and the allocator's peak beyond them, as torch's profiler saw it."""

    step = loop.train_step

    def measured(state, *arguments):
        if state.progress.step == 0 or rank:
            return step(state, *arguments)
        if state.progress.step == 2:
            with metering() as meter:
                result = step(state, *arguments)
            print(f"\nmeasured sent {meter.sent_bytes:.0f}")
            return result
        with profiler.profile(profile_memory=True) as recording:
            result = step(state, *arguments)
        events = sorted(
            (e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"),
            key=lambda e: e.start_ns(),
        )
        weights = sum(local_bytes(t) for m in state.models.loaded.values() for t in (*m.parameters(), *m.buffers()))
        rest = sum(part.rows.nbytes for name, part in state.parts().items() if not name.startswith("model/"))
        print(f"\nmeasured resident {weights + rest}")
        print(f"measured extra {torch.tensor([e.nbytes() for e in events]).cumsum(0).max()}")
        return result

    loop.train_step = measured


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_checkpointing": True, "use_ema": True},
        {"sharding_strategy": "none", "shard_frozen": "off", "precompute": "on"},
        {
            "method": "full",
            "sharding_strategy": "grad_op",
            "gradient_accumulation_steps": 3,
            "defer_gradient_sync": "on",
        },
        {"method": "lora", "gradient_accumulation_steps": 3},
    ],
    ids=["sharded", "whole", "deferred", "lora"],
)
def test_predictions_are_within_a_tenth_of_a_real_run(mid_size, data, tmp_path, settings):
    settings = {**COMMON, "pretrained_model_name_or_path": str(mid_size), "resolution": 48, **settings}
    output = train({**settings, "train_data_dir": data, "output_dir": tmp_path}, before=measure_updates)
    measured = {name: int(value) for name, value in re.findall(r"measured (\w+) (\d+)", output)}
    predicted, *_ = predictions(planned_method({**settings, "report_to": ()}), Cluster(2, 2, GIB))
    print("predicted / measured peak:", predicted.peak / (measured["resident"] + measured["extra"]))
    assert predicted.held.resident == pytest.approx(measured["resident"], rel=0.01)
    assert predicted.peak == pytest.approx(measured["resident"] + measured["extra"], rel=0.1)
    assert predicted.trace.sent_bytes == pytest.approx(measured["sent"], rel=0.02)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_each_rank_holds_its_share_of_weights_gradients_optimizer_and_ema(mid_size, data, tmp_path, ranks):
    def report_shares(rank):
        step, parts = Optimizer.step, TrainState.parts

        def share(name, tensors):
            print(f"\nshare {name} {sum(map(local_bytes, tensors)) / sum(t.nbytes for t in tensors)}")

        def stepping(optimizer, *arguments):
            share("gradients", [parameter.grad for parameter in optimizer.parameters.values()])
            step(optimizer, *arguments)

        def saving(state):
            for name in ("unet", "controlnet"):
                share(name, list(state.models.loaded[name].parameters()))
            for group in ("optimizer", "ema"):
                members = [part for name, part in parts(state).items() if name.startswith(group)]
                print(f"\nshare {group} {sum(p.rows.numel() for p in members) / sum(p.shape.numel() for p in members)}")
            return parts(state)

        Optimizer.step, TrainState.parts = stepping, saving

    settings = {
        "pretrained_model_name_or_path": mid_size,
        "train_data_dir": data,
        "output_dir": tmp_path,
        "use_ema": True,
    }
    output = train({**settings, "max_train_steps": 1, "train_batch_size": 1}, ranks, before=report_shares)
    shares = re.findall(r"share \w+ ([\d.]+)", output)
    assert [float(share) for share in shares] == pytest.approx([1 / ranks] * 5 * ranks, rel=0.05)


@pytest.fixture(scope="module")
def sd15(tmp_path_factory):
    folder = write_pipeline("sd15", tmp_path_factory.mktemp("sd15"), weights=False)
    return {"pretrained_model_name_or_path": str(folder), "mixed_precision": "bf16", "train_batch_size": 1}


def test_auto_shards_no_more_than_memory_demands(sd15, monkeypatch):
    family = planned_method({**sd15, "validation_prompt": ("a",), "gradient_checkpointing": True}).family
    config, tracer = family.config, Tracer(family.config, family.base, set())
    traced = {name: getattr(tracer, name)() for name in ("unsharded_pass", "sampling_bytes", "empty_models")}
    for name, result in traced.items():
        monkeypatch.setattr(Tracer, name, lambda self, result=result: result)

    def chosen(gib, ranks=8, earlier=None, **settings):
        family.config = replace(config, **settings)
        layout, _ = choose_layout(family, set(), Cluster(ranks, 8, int(gib * GIB)), earlier or {})
        return layout

    assert chosen(80) == Layout("none", False)
    layouts = map(chosen, (12, 8, 6, 5.5, 5, 4.5, 4, 3, 2))
    seen = list(dict.fromkeys((layout.strategy, layout.shard_frozen) for layout in layouts))
    assert seen == [("none", False), ("grad_op", False), ("full", False), ("full", True)]
    assert chosen(3).validation_mode == "sharded"
    assert chosen(8, ranks=64) == Layout("hybrid", False, 8)
    assert chosen(9, gradient_accumulation_steps=4).defer_gradient_sync
    assert chosen(80, shard_frozen="on") == Layout("full", True)
    assert chosen(80, earlier=vars(Layout("full", True, None, "sharded"))) == Layout("full", True, None, "sharded")
    assert chosen(80, earlier=vars(Layout("full", True)), sharding_strategy="grad_op").strategy == "grad_op"


def test_the_stand_in_for_sd_15_has_its_published_size(sd15):
    method = planned_method({**sd15, "method": "full", "mixed_precision": "no"})
    family, empty = Tracer(method.config, method.family.base, set()).empty_models()
    assert footprint(family, empty, set(), Layout("none", False), 1).gradients == 4 * 859_520_964


def test_plan_prints_each_layout_and_a_recommendation_that_trains(job, capsys):
    cluster = ["--devices", "4", "--devices_per_node", "2", "--resolution", "16", "--validation_prompt", "a"]
    arguments = ["plan", "--pretrained_model_name_or_path", str(job["pretrained_model_name_or_path"]), *cluster]
    main([*arguments, "--device_memory", "1GiB"])
    report = capsys.readouterr().out
    assert len(re.findall(r"^(?:none|grad_op|hybrid|full), frozen .* fits$", report, re.MULTILINE)) == 6
    flags = re.search("Recommended: (.*)", report)[1]
    words = flags.replace("--", "").split()
    assert f"Layout: {flags}" in train({**job, **dict(zip(words[::2], words[1::2], strict=True))}, ranks=1)

    main([*arguments, "--device_memory", "100KB"])
    assert "Plan again with --mixed_precision bf16" in capsys.readouterr().out
