import math
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import diffusers
import pytest

from benchmarks.architectures import write_pipeline
from shardtrain import ShardtrainError
from shardtrain.cli import main
from shardtrain.commands.plan import planned_job
from shardtrain.config.batch_size import BatchSplit
from shardtrain.distributed import device
from shardtrain.planning import auto
from shardtrain.planning.auto import choose_layout, predictions
from shardtrain.planning.candidates import candidates
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import USABLE_SHARE, Cluster
from shardtrain.planning.layout import Layout
from shardtrain.planning.tracing import SamplingTrace, Tracer
from shardtrain.sharding.shards import local_bytes
from shardtrain.training.hooks import add_update_hook
from shardtrain.training.setup.settings import resolve_config
from tests.support import models
from tests.support.faults import before_calls
from tests.support.measuring import measure_updates
from tests.support.pairs import validation_settings
from tests.support.runs import COMMON, column, flags, train
from tests.support.tiers import full

GIB = 2**30


def estimator_for(settings, cluster):
    job, config = planned_job(settings, cluster)
    return Estimator(job, config, cluster), config


@pytest.fixture(scope="module")
def mid_size(tmp_path_factory):
    """Large enough that weights, activations and gathered units all matter."""
    return models.write("sd", tmp_path_factory.mktemp("mid"), unet={"block_out_channels": [64, 128]})


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_checkpointing": True, "use_ema": True},
        full({"sharding_strategy": "none", "shard_frozen": "off", "precompute": "on"}),
        full(
            {
                "method": "full",
                "sharding_strategy": "grad_op",
                "gradient_accumulation_steps": 3,
                "defer_gradient_sync": "on",
            }
        ),
        full({"method": "lora", "gradient_accumulation_steps": 3}),
        full({"method": "full", "recompute": "selective"}),
        full({"method": "full", "recompute": "all_but_attention", "recompute_blocks": 6}),
        full(
            {"method": "full", "sharding_strategy": "none", "shard_frozen": "off", "recompute": "full", "use_ema": True}
        ),
    ],
    ids=["sharded", "whole", "deferred", "lora", "selective", "some blocks", "whole, recomputing"],
)
def test_predictions_are_within_a_tenth_of_a_real_run(mid_size, data, tmp_path, settings):
    settings = {**COMMON, "pretrained_model_name_or_path": str(mid_size), "resolution": 48, **settings}
    output = train({**settings, "train_data_dir": data, "output_dir": tmp_path}, before=measure_updates)
    measured = {name: int(value) for name, value in re.findall(r"measured (\w+) (\d+)", output)}
    predicted = next(predictions(*estimator_for({**settings, "report_to": ()}, Cluster(2, 2, GIB))))
    print("predicted / measured peak:", predicted.peak / (measured["resident"] + measured["extra"]))
    assert predicted.held.resident == pytest.approx(measured["resident"], rel=0.01)
    assert predicted.peak == pytest.approx(measured["resident"] + measured["extra"], rel=0.1)
    assert predicted.sent_bytes == pytest.approx(measured["sent"], rel=0.02)


@pytest.mark.parametrize("ranks", [2, full(4), full(8)])
def test_each_rank_holds_its_share_of_weights_gradients_optimizer_and_ema(mid_size, data, tmp_path, ranks):
    def share(name, tensors):
        print(f"\nshare {name} {sum(map(local_bytes, tensors)) / sum(t.nbytes for t in tensors)}")

    @contextmanager
    def report_shares(state):
        take, whole = (
            state.roles["model"].parallel.take_gradients,
            sum(p.numel() for p in state.roles["model"].parallel.parameters.values()),
        )
        gradients = {}
        state.roles["model"].parallel.take_gradients = lambda: gradients.update(take()) or gradients
        yield
        print(f"\nshare gradients {sum(gradient.numel() for gradient in gradients.values()) / whole}")
        for name in ("unet", "controlnet"):
            share(name, list(state.models.loaded[name].parameters()))
        for group in ("optimizer", "ema"):
            members = [part for name, part in state.parts().items() if name.startswith(group)]
            print(f"\nshare {group} {sum(p.rows.numel() for p in members) / sum(p.shape.numel() for p in members)}")

    settings = {
        "pretrained_model_name_or_path": mid_size,
        "train_data_dir": data,
        "output_dir": tmp_path,
        "use_ema": True,
    }
    output = train(
        {**settings, "max_train_steps": 1, "train_batch_size": 1},
        ranks,
        before=lambda rank: add_update_hook(report_shares),
    )
    shares = re.findall(r"share \w+ ([\d.]+)", output)
    assert [float(share) for share in shares] == pytest.approx([1 / ranks] * 5 * ranks, rel=0.05)


@pytest.fixture(scope="module")
def sd15(tmp_path_factory):
    folder = write_pipeline("sd15", tmp_path_factory.mktemp("sd15"), weights=False)
    return {"pretrained_model_name_or_path": str(folder), "mixed_precision": "bf16", "train_batch_size": 1}


@pytest.fixture
def chosen(sd15, monkeypatch):
    """`chosen(gib, ...)` is the layout for SD 1.5, with all blocks or none recomputed.

    Each trace is made once, since the device does not affect it.
    """
    monkeypatch.setattr(auto, "_MOST_TRIES", 0)
    traces, trace = {}, Tracer.training_pass
    monkeypatch.setattr(Tracer, "sampling", lambda self, bucket: SamplingTrace(GIB, GIB, GIB))
    monkeypatch.setattr(
        Tracer,
        "training_pass",
        lambda self, *key: traces.get(key) or traces.setdefault(key, trace(self, *key)),
    )

    @cache
    def estimator(ranks, **settings):
        return estimator_for({**sd15, "validation_prompt": ("a",), **settings}, Cluster(ranks, 8, GIB))

    def choose(gib, ranks=8, earlier=None, **settings):
        estimator(ranks, **settings)[0].cluster = Cluster(ranks, 8, int(gib * GIB))
        return choose_layout(*estimator(ranks, **settings), earlier)[0]

    return choose


@pytest.mark.full
def test_auto_shards_and_recomputes_no_more_than_memory_demands(chosen):
    assert chosen(80) == Layout("none", False)
    layouts = [chosen(gib / 4) for gib in range(56, 3, -1)]
    seen = list(dict.fromkeys((layout.recompute, layout.strategy, layout.shard_frozen) for layout in layouts))
    assert seen[:4] == [
        ("off", "none", False),
        ("off", "grad_op", False),
        ("off", "full", False),
        ("off", "full", True),
    ]
    assert seen[-1] == ("full", "full", True)
    crowded = [chosen(gib / 4, train_batch_size=8, sharding_strategy="none").recompute for gib in range(160, 32, -1)]
    assert list(dict.fromkeys(crowded)) == ["off", "selective", "all_but_attention", "full"]
    assert layouts[-1].validation_mode == "sharded"
    assert chosen(8, ranks=64) == Layout("hybrid", False, 8)
    assert chosen(10, gradient_accumulation_steps=4).defer_gradient_sync
    assert chosen(80, shard_frozen="on") == Layout("full", True)
    earlier = Layout("full", True, None, "sharded", recompute="full")
    assert chosen(80, earlier=earlier) == earlier
    assert chosen(80, earlier=earlier, sharding_strategy="grad_op").strategy == "grad_op"


@pytest.mark.full
def test_auto_recomputes_few_more_blocks_than_it_must_and_a_resume_keeps_them(base):
    settings = {"pretrained_model_name_or_path": str(base("flux")), "method": "lora", "resolution": 128}
    estimator, config = estimator_for({**settings, "max_sequence_length": 8, "train_batch_size": 8}, Cluster(1, 1, GIB))
    whole = Layout("none", False, recompute="all_but_attention", micro_batch=8)
    needs = [estimator.predict(replace(whole, recompute_blocks=n + 1)).peak for n in range(estimator.blocks)]
    fewest = next(
        n for n, need in enumerate(needs, 1) if need < estimator.predict(replace(whole, recompute="selective")).peak
    )
    estimator.cluster = Cluster(1, 1, math.ceil(needs[fewest - 1] / USABLE_SHARE) + 1)
    layout = choose_layout(estimator, config)[0]
    assert layout.recompute == "all_but_attention"
    assert fewest <= layout.recompute_blocks <= fewest + 1
    stored = Layout.from_manifest(layout.to_manifest(), config.flat())
    assert choose_layout(estimator, config, stored) == (layout, "as in the checkpoint")


@pytest.mark.full
def test_graphs_and_kept_float8_weights_count_and_the_latter_only_if_they_fit(base):
    settings = {"pretrained_model_name_or_path": str(base("flux")), "method": "lora", "resolution": 64}
    settings |= {"max_sequence_length": 8, "train_batch_size": 2, "recompute": "off"}
    plain, whole = estimator_for(settings, Cluster(1, 1, GIB))[0], Layout("none", False, micro_batch=2)
    eager, graphed = (
        each.predict(whole) for each in (plain, estimator_for({**settings, "cuda_graphs": "on"}, plain.cluster)[0])
    )
    assert graphed.peak - graphed.held.resident == pytest.approx(2 * (eager.peak - eager.held.resident), rel=0.05)

    estimator, config = estimator_for({**settings, "fp8_training": True}, plain.cluster)
    without, keeping = (estimator.predict(replace(whole, keeps_float8=keeps)).peak for keeps in (False, True))
    for room, keeps in ((keeping, True), ((keeping + without) // 2, False)):
        estimator.cluster = Cluster(1, 1, math.ceil(room / USABLE_SHARE) + 1)
        assert choose_layout(estimator, config)[0] == replace(whole, keeps_float8=keeps)


@pytest.mark.full
def test_the_ranks_share_the_traces_out_and_none_is_made_twice_or_on_a_resume(mid_size, data, tmp_path):
    def report_traces(rank):
        device.memory_bytes = lambda *_: 2**30
        for name in ("training_pass", "forward_pass", "sampling", "encoding_bytes"):
            before_calls(Tracer, name, lambda _, __, *given, name=name: print(f"\ntraced {rank} {name}{given}"))

    settings = {"pretrained_model_name_or_path": mid_size, "train_data_dir": data, "output_dir": tmp_path / "out"}
    settings |= {"resolution": 48, "peak_tflops": 1, "precompute": "on", "max_train_steps": 1}
    settings |= validation_settings("sd", "controlnet", data)
    output = train(settings, before=report_traces, env={"SHARDTRAIN_CACHE": tmp_path / "cache"})
    assert sorted(re.findall(r"traced (.*)", output)) == [
        "0 training_pass(0, 'off', None, 2, 1)",
        "1 sampling(Bucket(size=(48, 48), frames=1, references=()),)",
    ]

    resumed = {**settings, "resume_from_checkpoint": "latest", "max_train_steps": 2}
    resumed["precompute_dir"] = tmp_path / "cache/encodings"
    assert "traced" not in train(resumed, before=report_traces, env={"SHARDTRAIN_CACHE": tmp_path / "empty"})
    assert all(column(tmp_path / "out", "model_flops_utilization"))


@pytest.mark.full
def test_a_global_batch_gets_the_largest_micro_batch_that_fits(chosen):
    settings = {"global_batch_size": 96, "train_batch_size": None}
    splits = [
        (layout.micro_batch, layout.accumulation) for gib in range(40, 12, -1) for layout in [chosen(gib, **settings)]
    ]
    assert list(dict.fromkeys(splits))[:4] == [(12, 1), (6, 2), (4, 3), (3, 4)]
    assert chosen(80, **{**settings, "train_batch_size": 2}).accumulation == 6
    assert chosen(80, **settings, gradient_accumulation_steps=3).micro_batch == 4


def test_the_stand_in_for_sd_15_has_its_published_size(sd15):
    estimator, _ = estimator_for({**sd15, "method": "full", "mixed_precision": "no"}, Cluster(1, 1, GIB))
    assert estimator.held(Layout("none", False)).gradients == 4 * 859_520_964


@pytest.mark.full
def test_a_run_short_of_memory_takes_the_layout_that_plan_recommends_and_builds_each_model_once(
    mid_size, data, tmp_path, capsys
):
    def plant(rank):
        device.memory_bytes = lambda *_: 120 * 2**20
        for model_class in (diffusers.UNet2DConditionModel, diffusers.ControlNetModel, diffusers.AutoencoderKL):
            before_calls(model_class, "__init__", lambda count, model, *_: print("\nbuilt", type(model).__name__))

    left_open = dict.fromkeys(("sharding_strategy", "shard_frozen", "train_batch_size"))
    settings = {**left_open, "pretrained_model_name_or_path": mid_size, "resolution": 48, "global_batch_size": 16}
    settings |= {"async_checkpointing": False, "peak_tflops": 1, "max_train_steps": 1}
    main(["plan", *flags(settings), "--devices", "2", "--device_memory", "120MiB"])
    recommended = re.search("Recommended: (.*)", capsys.readouterr().out)[1]
    assert "--train_batch_size 8" not in recommended
    output = train({**settings, "train_data_dir": data, "output_dir": tmp_path}, before=plant)
    assert f"Layout: {recommended} (the fastest that fits" in output
    assert list(Counter(re.findall(r"built (\w+)", output)).values()) == [2, 2, 2], "once on each rank"


def test_plan_prints_each_layout_and_a_recommendation_that_trains(job, capsys):
    cluster = ["--devices", "4", "--devices_per_node", "2", "--resolution", "16", "--validation_prompt", "a"]
    arguments = ["plan", "--pretrained_model_name_or_path", str(job["pretrained_model_name_or_path"]), *cluster]
    main([*arguments, "--device_memory", "1GiB", "--all_layouts"])
    report = capsys.readouterr().out
    assert len(re.findall(r"^(?:none|grad_op|hybrid|full), frozen .* fits$", report, re.MULTILINE)) == 6
    flags = re.search("Recommended: (.*)", report)[1]
    words = flags.replace("--", "").split()
    assert f"Layout: {flags}" in train({**job, **dict(zip(words[::2], words[1::2], strict=True))}, ranks=1)


@pytest.mark.parametrize("obstacle", [{"compile": True}, {"wrap_policy": "size"}])
def test_selective_recomputation_is_neither_chosen_nor_accepted_where_it_would_go_wrong(obstacle):
    layouts = candidates(resolve_config(obstacle, None), [BatchSplit(1, 1)], Cluster(2, 2, GIB))
    assert {layout.recompute for layout in layouts} == {"off", "all_but_attention", "full"}
    with pytest.raises(ShardtrainError, match=f"selective does not work with --{next(iter(obstacle))}"):
        resolve_config({**obstacle, "recompute": "selective"}, None)
