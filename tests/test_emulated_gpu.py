"""The CUDA branches, on an emulated device: no host tensor among the device's, and one wait in each update."""

import json
import re
import shutil
from contextlib import contextmanager, suppress
from itertools import pairwise

import pytest
import torch

from shardtrain.cli import main
from shardtrain.distributed import device
from shardtrain.families import qwen_image_edit
from shardtrain.families.base import draws
from shardtrain.sharding.data_parallel import Sharded
from shardtrain.training import step
from shardtrain.training.hooks import add_update_hook
from shardtrain.training.reporting.stopwatch import Stopwatch
from tests.support import emulated_gpu
from tests.support.faults import alter_losses, before_calls, before_updates
from tests.support.pairs import pair_settings, validation_settings
from tests.support.ranks import Job
from tests.support.reference import train_controlnet
from tests.support.runs import (
    COMMON,
    assert_identical,
    assert_same_training,
    column,
    metrics,
    refused,
    stored,
    stored_group,
    train,
)
from tests.support.tiers import full, tiered_pairs

WHOLE = {"sharding_strategy": "none", "shard_frozen": "off"}


# Stock code waits in these, which we cannot change: a language model that is not precomputed looks at its mask and
# at the sizes of its pictures, and Qwen-Image and Z-Image send their rotary tables, masks and indices.
STOCK_WAITS = ("masking_utils.py:", "vision_utils.py:", "modeling_qwen2_5_vl.py:", "import_utils.py:torch_compilable")
STOCK_WAITS += ("transformer_qwenimage.py:", "transformer_z_image.py:")
# Z-Image's ControlNet assigns through a mask, in both of its passes.
MASKED_ASSIGNMENT = ("controlnet_z_image.py:forward", "_run_pass")


@contextmanager
def one_wait(state):
    emulated_gpu.waits.clear()
    yield
    waits = [wait for wait in emulated_gpu.waits if not wait.startswith(STOCK_WAITS)]
    if waits != emulated_gpu.waits:
        # Where stock code waits in every pass, so may the count of a batch's padding.
        waits = [wait for wait in waits if wait != "attention.py:_count_hidden"]
    if MASKED_ASSIGNMENT[0] in waits:
        waits = [wait for wait in waits if not wait.endswith(MASKED_ASSIGNMENT)]
    # In its first pass, FSDP pads and moves shards.
    if state.progress.step > 1:
        assert waits == ["device.py:receive"], f"the update waited in {waits}"


def small_references(rank):
    """Spare the Qwen editors their megapixel, which takes minutes in bf16 on a CPU without AVX-512."""
    qwen_image_edit._REFERENCE_AREA = qwen_image_edit.stock.VAE_IMAGE_SIZE = 64 * 64


def emulate(rank):
    small_references(rank)
    emulated_gpu.install()
    add_update_hook(one_wait)


QUICK = ("flux2-lora",)
FULL = ("sd-full", "sdxl-textual_inversion", "flux_kontext-lora", "qwen_image-controlnet", "z_image-controlnet")
FULL += ("qwen_image_edit_plus-lora", "wan_i2v-full", "unconditional-full", "flux_fill-lora", "sd_concat-full")
FULL += ("sd3-controlnet",)


@pytest.mark.parametrize("pair", tiered_pairs(quick=QUICK, also=FULL))
def test_every_family_and_method(base, data, tmp_path, pair):
    """Sharded with live encoders, then resumed whole with precomputed encodings, a micro-batch at a time."""
    family, method = pair
    settings = {
        **pair_settings(family, method, base, data),
        "output_dir": tmp_path,
        "mixed_precision": "no" if family == "unconditional" else "bf16",
        "use_ema": True,
        "train_batch_size": 1,
    }
    validation = {**validation_settings(family, method, data), "validation_steps": 1, "validation_inference_steps": 1}
    assert "on 1 x cuda" in train({**settings, **validation, "max_train_steps": 2}, ranks=1, before=emulate)
    resumed = {"resume_from_checkpoint": "latest", "precompute": "off" if family == "unconditional" else "on"}
    train(
        {**settings, **WHOLE, **resumed, "recompute": "selective", "num_validation_images": 0}, ranks=1, before=emulate
    )
    assert column(tmp_path, "step") == [1, 2, 3]
    assert all(column(tmp_path, "grad_norm")), "no update is skipped or has a gradient of zero"
    on_cpu = tmp_path / "cpu"
    first_update = {**settings, **WHOLE, "output_dir": on_cpu, "max_train_steps": 1, "num_validation_images": 0}
    train(first_update, ranks=1, before=small_references)
    assert column(tmp_path, "loss")[:1] == pytest.approx(column(on_cpu, "loss"), rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"validation_mode": "sharded", "recompute": "full", "validation_samples": 0},
        full({**WHOLE, "precompute": "on", "offload_ema": True}),
        full({**WHOLE, "cpu_offload": True}),
    ],
    ids=["sharded", "whole with an offloaded EMA", "offloaded replicas"],
)
def test_two_ranks_give_the_weights_of_a_plain_loop_and_resume(job, data, tmp_path, settings):
    def emulate_offloading(rank):
        emulated_gpu.install()

        @contextmanager
        def check_pinned(state):
            yield
            assert all(shard.is_pinned() for shard in state.roles["model"].parallel.shards.values() if shard.numel())

        add_update_hook(check_pinned)

    # An optimizer on the host has to wait for its gradients.
    before = emulate_offloading if settings.get("cpu_offload") else emulate
    settings = {
        **job,
        **validation_settings("sd", "controlnet", data),
        "use_ema": True,
        "checkpointing_steps": 1,
        **settings,
    }
    train(settings, before=before)
    reference, last = train_controlnet({**COMMON, **job}, 4), job["output_dir"] / "checkpoint-3"
    for group, expected in (("model", "weights"), ("ema", "ema")):
        assert_same_training(stored_group(last, group), reference[expected], reference["start"])
    shutil.copytree(job["output_dir"] / "checkpoint-2", tmp_path / "again/checkpoint-2")
    again = {"output_dir": tmp_path / "again", "resume_from_checkpoint": "latest", "num_validation_images": 0}
    train({**settings, **again}, before=before)
    assert_identical(stored(tmp_path / "again/checkpoint-3"), stored(last))


@pytest.mark.full
def test_fp16_with_prior_preservation_and_held_out_samples(base, data, tmp_path):
    prior = {
        "with_prior_preservation": True,
        "class_prompt": "a",
        "class_data_dir": tmp_path / "class",
        "num_class_images": 1,
    }
    settings = {**pair_settings("sd", "lora", base, data), **WHOLE, **prior, "validation_samples": 1}
    settings |= {"mixed_precision": "fp16", "max_train_steps": 2}
    train({**settings, "output_dir": tmp_path / "gpu"}, ranks=1, before=emulate)
    train({**settings, "output_dir": tmp_path / "cpu"}, ranks=1)
    for name in ("loss", "validation_loss"):
        assert metrics(tmp_path / "gpu")[-1][name] == pytest.approx(metrics(tmp_path / "cpu")[-1][name], rel=0.01)


@pytest.mark.parametrize(
    ("optimizer", "layout"), [("prodigy", {}), full("adafactor", {}), full("muon", {}), full("muon", WHOLE)], ids=str
)
def test_the_other_optimizers_add_no_wait(base, data, tmp_path, optimizer, layout):
    settings = {**pair_settings("flux", "lora", base, data), **layout, "optimizer": optimizer, "adam_epsilon": None}
    ranks = 2 if optimizer == "muon" else 1
    settings |= {"max_train_steps": 2, "checkpointing_steps": 1}
    train({**settings, "output_dir": tmp_path / "gpu"}, ranks, before=emulate)
    train({**settings, "output_dir": tmp_path / "cpu"}, ranks)
    weights = (stored_group(tmp_path / name) for name in ("gpu/checkpoint-2", "cpu/checkpoint-2", "cpu/checkpoint-1"))
    assert_same_training(*weights, tolerance=0.1 if optimizer == "muon" else 0.01)


@pytest.mark.full
def test_accumulating_offloaded_gradients_waits_no_more_in_later_passes_than_in_the_first(job):
    def count_waits(rank):
        emulated_gpu.install()
        before_calls(Sharded, "_run_pass", lambda *_: print(f"\nwaited {len(emulated_gpu.waits)}") if rank else None)

    settings = {**job, "cpu_offload": True, "train_batch_size": 1, "gradient_accumulation_steps": 4}
    waited = [int(count) for count in re.findall(r"waited (\d+)", train(settings, before=count_waits))][4:8]
    assert len({after - before for before, after in pairwise(waited)}) == 1
    reference = train_controlnet({**COMMON, **job}, 8)
    assert_same_training(stored_group(job["output_dir"] / "checkpoint-3"), reference["weights"], reference["start"])


@pytest.mark.full
def test_timing_an_update_makes_no_new_events(job):
    def count_events(rank):
        emulated_gpu.install()
        before_updates(lambda step: print(f"\nevents {emulated_gpu.events.count('timed')}") if rank else None)

    counts = re.findall(r"events (\d+)", train({**job, "max_train_steps": 5}, before=count_events))
    assert counts[-1] == counts[-2] != "0"


@pytest.mark.full
def test_doctor(tmp_path):
    def work():
        from shardtrain.commands.doctor import attention, network, ranks, rehearsal

        emulated_gpu.install()
        ranks._GPU_MATRIX_SIDE, network._GPU_VALUES, network._SLOW_SHARE = 64, 1024, 0
        attention._SHAPES, rehearsal._TIMED_STEPS, rehearsal.LEAST_GAIN = {"a small": (1, 32, 2, 16)}, 4, 0
        with suppress(SystemExit):  # The machine may have too few cores for two GPUs.
            main(["doctor", "--output_dir", str(tmp_path)])

    with Job(work, 2) as job:
        job.wait(300)
        checks = json.loads((tmp_path / "doctor.json").read_text())["checks"]
        assert [checks.get(name, {}).get("passed") for name in ("bandwidth", "transport", "training")] == [True] * 3, (
            job.output
        )
        assert "\n  --cuda_graphs on: " in job.output
    attention = checks["attention"]["details"]
    assert [attention[name]["passed"] for name in ("flash", "cudnn", "flash3")] == [True, True, False]
    assert "needs FlashAttention-3 installed" in attention["flash3"]["refusal"]
    assert checks["CUDA graphs"]["details"]["relative_errors"]["eager"] == 0
    assert "Emulated H100" in checks["ranks"]["summary"]


def _leave_noise_on_the_host():
    emulate(0)
    draws.send_all = lambda tensors, device: tensors


def _read_each_loss():
    emulate(0)
    alter_losses(lambda loss, batch: loss if loss.item() else None)


def _save_before_the_copy_has_arrived():
    emulated_gpu.install()
    device.synchronize = lambda device: None
    step.receive = torch._C.TensorBase.tolist
    # Reading the update's times without a wait would be caught first.
    Stopwatch.read = lambda self: None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_leave_noise_on_the_host, "mixes host and device tensors"),
        (_read_each_loss, "the update waited in ['test_emulated_gpu.py:<lambda>', 'device.py:receive']"),
        full(_save_before_the_copy_has_arrived, "a copy from the device may not have reached"),
    ],
)
def test_planted_faults_are_caught(job, fault, message):
    output = refused({**job, **WHOLE, "checkpointing_steps": 1}, before=lambda rank: fault())
    assert message in output
