"""What only a GPU can show: NCCL, fp16 scaling, offload and determinism. Each run is a real torchrun."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.pairs import validation_settings
from tests.support.reference import train_controlnet
from tests.support.runs import COMMON, assert_identical, assert_same_training, column, flags, stored, stored_group

# `make gpu-report ARGS=--rehearse` runs these on CPU ranks, so that a mistake in them shows before a GPU is at hand.
REHEARSING = "SHARDTRAIN_TEST_GPUS_ON_CPU" in os.environ and not shutil.which("nvidia-smi")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (REHEARSING or shutil.which("nvidia-smi")), reason="needs a GPU")]


@pytest.fixture
def train_on_gpus():
    visible = os.environ["SHARDTRAIN_TEST_GPUS"]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {} if visible == "all" else {"CUDA_VISIBLE_DEVICES": visible}
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    ranks = 2 if REHEARSING else min(2, int(subprocess.check_output(count, env=environment, timeout=120)))
    if not ranks:
        pytest.skip("torch sees no GPU")

    def train(settings):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
        command = [*torchrun, "-m", "shardtrain", "train", *flags({**settings, "train_batch_size": 4 // ranks})]
        # Otherwise cuDNN uses TF32 unasked.
        exact = {} if settings.get("allow_tf32") else {"NVIDIA_TF32_OVERRIDE": "0"}
        result = subprocess.run(command, env=environment | exact, capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, result.stderr
        assert f"on {ranks} x {'cpu' if REHEARSING else 'cuda'}" in result.stderr

    return train


@pytest.mark.parametrize(
    "settings",
    [
        {"validation_mode": "sharded", "gradient_checkpointing": True},
        {"sharding_strategy": "none", "shard_frozen": "off", "precompute": "on", "offload_ema": True},
        {"cpu_offload": True, "dataloader_num_workers": 1},
    ],
    ids=["sharded", "whole", "offloaded"],
)
def test_nccl_gives_the_weights_of_a_plain_cpu_loop(train_on_gpus, job, data, settings):
    train_on_gpus(
        {**job, **validation_settings("sd", "controlnet", data), "use_ema": True, "checkpointing_steps": 1, **settings}
    )
    reference = train_controlnet({**COMMON, **job}, 4)
    for group, expected in (("model", "weights"), ("ema", "ema")):
        assert_same_training(
            stored_group(job["output_dir"] / "checkpoint-3", group), reference[expected], reference["start"], 1e-2
        )


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_validates_and_resumes_bit_identically(train_on_gpus, job, data, precision):
    run = job["output_dir"]
    settings = {
        **job,
        **validation_settings("sd", "controlnet", data),
        "mixed_precision": precision,
        "deterministic": True,
    }
    train_on_gpus({**settings, "checkpointing_steps": 1})
    assert column(run, "loss")[0] == pytest.approx(train_controlnet({**COMMON, **job}, 4)["loss"][0], rel=0.03)
    scale = json.loads((run / "checkpoint-3/manifest.json").read_text())["progress"]["loss_scale"]
    assert (scale is not None) == (precision == "fp16")
    unbroken = stored(run / "checkpoint-3")
    train_on_gpus({**settings, "resume_from_checkpoint": "checkpoint-1"})
    assert_identical(stored(run / "checkpoint-3"), unbroken)


def test_tf32_follows_fp32(train_on_gpus, job):
    train_on_gpus({**job, "allow_tf32": True})
    assert column(job["output_dir"], "loss") == pytest.approx(train_controlnet({**COMMON, **job}, 4)["loss"], rel=0.01)
