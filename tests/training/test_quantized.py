"""Runs with --quantize_frozen."""

import re
from contextlib import contextmanager

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch.torch_version import TorchVersion

from shardtrain import ShardtrainError
from shardtrain.commands.plan import planned_job
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.candidates import candidates
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Cluster
from shardtrain.sharding.shards import local_bytes
from shardtrain.training.hooks import add_update_hook
from tests.support import emulated_gpu, models
from tests.support.inprocess import method_for
from tests.support.pairs import pair_settings, validation_settings
from tests.support.quantized import rounded_base
from tests.support.reference import train_controlnet
from tests.support.runs import COMMON, assert_same_training, column, stored_group, train
from tests.support.tiers import full, slow, tiered_pairs
from tests.support.traffic import Traffic

WHOLE = {"sharding_strategy": "none", "shard_frozen": "off"}


def weights(run, step=3):
    return stored_group(run / f"checkpoint-{step}")


def sample(run, step):
    return np.asarray(Image.open(run / f"validation/step-{step}/prompt-0-image-0.png"), dtype=float)


@pytest.mark.parametrize(
    ("format_name", "ranks", "layout"),
    [
        ("int8", 2, {}),
        slow("fp8", 4, {"sharding_strategy": "hybrid", "shard_group_size": 2, "recompute": "selective"}),
        slow("nf4", 3, {"cpu_offload": True, "recompute": "full"}),
    ],
)
def test_a_controlnet_trains_as_in_a_plain_loop_on_rounded_weights(job, tmp_path, format_name, ranks, layout):
    quantized = {"quantize_frozen": format_name}
    output = train({**job, **layout, **quantized}, ranks)
    assert re.search(rf"unet \(frozen\).*layers stored in {format_name}", output)
    base = rounded_base(job["pretrained_model_name_or_path"], tmp_path / "rounded", quantized)
    reference = train_controlnet({**COMMON, **job, "pretrained_model_name_or_path": base}, 2 * ranks)
    # The reference's nf4 levels have only four digits, so a few weights round the other way.
    tolerance = 1e-2 if format_name == "nf4" else 1e-3
    assert_same_training(weights(job["output_dir"]), reference["weights"], reference["start"], tolerance)


@pytest.mark.parametrize(
    "extra", [full({"use_dora": True}), slow({"lora_layers": "all-linear", "context_parallel_size": 2})]
)
def test_a_lora_is_that_of_the_rounded_base_and_loads_on_the_plain_one(base, data, tmp_path, extra):
    settings = {**pair_settings("flux", "lora", base, data), **validation_settings("flux", "lora", data), **extra}
    settings |= {"checkpointing_steps": 1, "train_batch_size": 2 * extra.get("context_parallel_size", 1)}
    found, expected = tmp_path / "quantized", tmp_path / "plain"
    train({**settings, "quantize_frozen": "int8", "output_dir": found, "validation_mode": "summon"})

    # DoRA's magnitudes start from the weights as they were read, so the reference continues from the same adapter.
    rounded = rounded_base(base("flux"), tmp_path / "rounded", {"method": "lora", "quantize_frozen": "int8"})
    settings |= {**WHOLE, "pretrained_model_name_or_path": rounded, "train_batch_size": 4, "context_parallel_size": 1}
    train({**settings, "output_dir": expected, "resume_from_checkpoint": found / "checkpoint-1"}, ranks=1)
    assert_same_training(weights(found), weights(expected), weights(found, 1))
    for step in (2, 3):
        assert np.abs(sample(found, step) - sample(expected, step)).max() <= 1
    assert all(".lora_" in name and tensor.dtype == torch.float32 for name, tensor in weights(found).items())
    diffusers.DiffusionPipeline.from_pretrained(base("flux")).load_lora_weights(
        found, weight_name="pytorch_lora_weights.safetensors"
    )


@pytest.mark.parametrize("pair", tiered_pairs())
def test_every_pair_trains_alike_sharded_and_whole(base, data, tmp_path, pair):
    family, method = pair
    if family == "unconditional":
        pytest.skip("nothing in it is frozen")
    settings = {**pair_settings(family, method, base, data), **validation_settings(family, method, data)}
    settings |= {
        "quantize_frozen": "nf4",
        "checkpointing_steps": 1,
        "train_text_encoder": None,
        "text_encoder_lr": None,
    }
    train({**settings, "output_dir": tmp_path / "sharded", "validation_mode": "sharded", "recompute": "full"})
    train({**settings, **WHOLE, "output_dir": tmp_path / "whole", "train_batch_size": 4}, ranks=1)
    assert_same_training(weights(tmp_path / "sharded"), weights(tmp_path / "whole"), weights(tmp_path / "whole", 1))


@pytest.mark.slow
def test_encodings_of_another_format_are_not_reused_but_latents_are(job, tmp_path):
    settings = {**job, **WHOLE, "precompute": "on", "precompute_dir": tmp_path / "encodings", "max_train_steps": 1}
    train({**settings, "output_dir": tmp_path / "plain"}, ranks=1)
    output = train({**settings, "quantize_frozen": "nf4"}, ranks=1)
    assert "captions yes (8 of 8 to encode" in output
    assert "images yes (0 of 7 to encode" in output


def test_a_run_with_nothing_frozen_is_refused(base):
    settings = {"pretrained_model_name_or_path": base("sd"), "method": "full", "train_text_encoder": True}
    with pytest.raises(ShardtrainError, match="--quantize_frozen int8 has nothing to quantise"):
        method_for({**settings, "quantize_frozen": "int8"}).make_blueprints()


@pytest.mark.full
def test_one_device_copies_each_offloaded_block_while_the_one_before_it_computes(base, data, tmp_path):
    """On the emulated GPU. The copies are told apart by the stream that they are on."""

    def watch(rank):
        emulated_gpu.install()
        events, streams = [], []
        move = torch.Tensor.to

        @contextmanager
        def on_stream(stream):
            streams.append(stream)
            yield
            streams.pop()

        def noting(tensor, *args, **kwargs):
            moved = move(tensor, *args, **kwargs)
            if tensor.dtype == torch.uint8 and tensor.is_pinned() and moved.is_cuda:
                events.append("copy" if streams and kwargs.get("non_blocking") else "late copy")
            return moved

        @contextmanager
        def check(state):
            transformer = state.models.loaded["transformer"]
            blocks = [*transformer.transformer_blocks, *transformer.single_transformer_blocks]
            hooks = [block.attn.register_forward_pre_hook(lambda *_: events.append("compute")) for block in blocks]
            events.clear()
            yield
            for hook in hooks:
                hook.remove()
            assert "late copy" not in events
            if state.progress.step > 1:
                sizes = [sum(p.dtype == torch.uint8 for p in block.parameters()) for block in blocks]
                before = [events[:at].count("copy") for at, event in enumerate(events) if event == "compute"]
                assert before[:3] == [sum(sizes[: number + 2]) for number in range(3)]
                assert events.count("copy") == 2 * sum(sizes)
                print("prefetched")

        torch.cuda.stream, torch.Tensor.to = on_stream, noting
        add_update_hook(check)

    settings = {**pair_settings("flux", "lora", base, data), "train_text_encoder": None, "text_encoder_lr": None}
    settings |= {"quantize_frozen": "nf4", "precompute": "on", "checkpointing_steps": 1}
    offloaded = {"cpu_offload": True, "sharding_strategy": None, "shard_frozen": None}
    offloaded |= {**validation_settings("flux", "lora", data), "validation_steps": 3, "validation_inference_steps": 1}
    assert "prefetched" in train({**settings, **offloaded, "output_dir": tmp_path / "streamed"}, ranks=1, before=watch)
    train({**settings, **WHOLE, "output_dir": tmp_path / "whole"}, ranks=1)
    assert_same_training(weights(tmp_path / "streamed"), weights(tmp_path / "whole"), weights(tmp_path / "whole", 1))


@pytest.fixture(scope="module")
def wide_flux(tmp_path_factory):
    """In the tiny one, a row's scale takes a quarter as much as its codes."""
    sizes = {"attention_head_dim": 64, "num_attention_heads": 4, "axes_dims_rope": (16, 24, 24), "num_layers": 12}
    return models.write("flux", tmp_path_factory.mktemp("wide"), transformer=sizes)


def measure_update(rank):
    @contextmanager
    def measured(state):
        with Traffic() as traffic:
            yield
        held = sum(local_bytes(t) for m in state.models.loaded.values() for t in (*m.parameters(), *m.buffers()))
        if state.progress.step == 2 and not rank:
            print(f"\nmeasured {held} {traffic.sent_bytes:.0f}")

    add_update_hook(measured)


@pytest.mark.slow
def test_bytes_and_traffic_shrink_as_planned(wide_flux, data, tmp_path):
    settings = {"pretrained_model_name_or_path": str(wide_flux), "method": "lora", "rank": 1, "lora_layers": ("to_q",)}
    settings |= {"mixed_precision": "bf16", "max_sequence_length": 8, "train_batch_size": 1, "max_train_steps": 2}
    measured, cluster = {}, Cluster(2, 2, 2**34)
    for format_name in ("no", "int8", "fp8", "nf4"):
        own = {**settings, "quantize_frozen": format_name}
        output = train({**own, "train_data_dir": data, "output_dir": tmp_path / format_name}, before=measure_update)
        measured[format_name] = np.array(re.search(r"measured (\d+) (\d+)", output).groups(), dtype=float)
        job, config = planned_job({**COMMON, **own, "report_to": ()}, cluster)
        estimator = Estimator(job, config, cluster)
        planned = estimator.predict(choose_layout(estimator, config)[0])
        assert [planned.held.weights, planned.sent_bytes] == pytest.approx(measured[format_name], rel=0.02)
        assert column(tmp_path / format_name, "loss") == pytest.approx(column(tmp_path / "no", "loss"), rel=0.05)
    for format_name, limit in {"int8": 0.55, "fp8": 0.55, "nf4": 0.3}.items():
        assert (measured[format_name] <= limit * measured["no"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"quantize_frozen": "nf4"}, {"fp8_training": True}], ids=str)
def test_the_plan_counts_the_same_arithmetic(base, flags):
    def flops(**settings):
        settings |= {"pretrained_model_name_or_path": str(base("flux")), "method": "lora", "resolution": 16}
        job, config = planned_job({**settings, "max_sequence_length": 8, "recompute": "full"}, cluster)
        estimator = Estimator(job, config, cluster)
        return estimator.work(choose_layout(estimator, config)[0])

    cluster = Cluster(1, 1, 2**34)
    changed, plain = flops(**flags), flops()
    assert changed.model_flops == plain.model_flops > 0
    assert changed.repeated_flops == pytest.approx(plain.repeated_flops, rel=0.1)


def test_an_fsdp_that_cannot_shard_bytes_leaves_a_quantised_base_whole(base, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0"))
    settings = {"pretrained_model_name_or_path": str(base("flux")), "method": "lora", "quantize_frozen": "int8"}
    for more in ({}, {"cpu_offload": True}, {"sharding_strategy": "full"}):
        job, config = planned_job({**settings, **more}, cluster := Cluster(8, 8, 2**30))
        assert {layout.shard_frozen for layout in candidates(config, job.splits, cluster)} == {False}
    with pytest.raises(ShardtrainError, match=r"--shard_frozen on needs torch 2\.12"):
        planned_job({**settings, "shard_frozen": "on"}, cluster)
