import json
import math
import shutil

import numpy as np
import pytest
import torch
from diffusers.models.transformers import transformer_flux as flux
from diffusers.training_utils import EMAModel
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import shardtrain
from shardtrain.training import progress
from shardtrain.training.hooks import add_update_hook
from shardtrain.training.progress import Progress
from tests.support.faults import alter_losses, before_updates
from tests.support.pairs import pair_settings, validation_settings
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, assert_same_training, column, refused, stored, stored_group, train
from tests.support.tiers import full


def progress_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())["progress"]


def probe_dtypes(rank):
    """Prints the dtypes of what is stored, and of what the gradient reduction carries."""

    class Reductions(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "reduce_scatter" in str(func):
                print("probe reduce", args[0].dtype)
            return func(*args, **(kwargs or {}))

    def probe(state):
        for name, model in state.models.loaded.items():
            for trained, dtype in {(p.requires_grad, p.dtype) for p in model.parameters()}:
                print("probe", name, "trained" if trained else "frozen", dtype)
        return Reductions()

    add_update_hook(probe)


def probes(output):
    return {line.partition("probe ")[2].replace("torch.", "") for line in output.splitlines() if "probe " in line}


@pytest.mark.parametrize(
    ("precision", "dtype", "vae"), [("bf16", "bfloat16", "bfloat16"), full("fp16", "float16", "float32")]
)
def test_mixed_precision_on_one_and_two_ranks(job, data, tmp_path, precision, dtype, vae):
    train({**job, "output_dir": tmp_path / "fp32", "train_batch_size": 4}, ranks=1)
    settings = {**job, "mixed_precision": precision, "use_ema": True, **validation_settings("sd", "controlnet", data)}
    output = train({**settings, "validation_mode": "sharded"}, before=probe_dtypes)
    train({**settings, "output_dir": tmp_path / "one", "train_batch_size": 4}, ranks=1)

    frozen = {f"unet frozen {dtype}", f"text_encoder frozen {dtype}", f"vae frozen {vae}"}
    assert probes(output) == {"controlnet trained float32", "reduce float32", *frozen}
    checkpoint = stored(job["output_dir"] / "checkpoint-3")
    assert {tensor.dtype for tensor in checkpoint.values()} == {torch.float32}
    for run in (job["output_dir"], tmp_path / "one"):
        assert column(run, "loss") == pytest.approx(column(tmp_path / "fp32", "loss"), rel=0.03)
        assert column(run, "grad_norm") == pytest.approx(column(tmp_path / "fp32", "grad_norm"), rel=0.1)


@pytest.mark.parametrize(
    ("family", "method", "frozen"),
    [full("sdxl", "lora", "on"), full("flux", "lora", "off"), ("sd", "textual_inversion", "on")],
)
def test_fp16_step_validate_step_resume_step(base, data, tmp_path, family, method, frozen):
    settings = {
        **pair_settings(family, method, base, data),
        **validation_settings(family, method, data),
        "mixed_precision": "fp16",
        "shard_frozen": frozen,
        "validation_steps": 1,
        "checkpointing_steps": 2,
        "output_dir": tmp_path,
    }

    def start_at_another_scale(rank):
        progress._INITIAL_SCALE = 2.0**10
        probe_dtypes(rank)

    output = train(settings, before=start_at_another_scale)
    assert {probe.split()[-1] for probe in probes(output) if "trained" in probe} == {"float32"}
    assert f"{'unet' if family != 'flux' else 'transformer'} frozen float16" in probes(output)
    unbroken = stored(tmp_path / "checkpoint-3")
    train({**settings, "resume_from_checkpoint": "checkpoint-2"})
    assert_identical(stored(tmp_path / "checkpoint-3"), unbroken)
    assert progress_of(tmp_path / "checkpoint-3")["loss_scale"] == 2**10


def test_loss_scaling_follows_torchs_grad_scaler():
    scaler, progress = torch.amp.GradScaler("cpu"), Progress(1, "", {})
    progress.use_loss_scaling(True)
    weight = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=0)
    for number in range(2100):
        overflows = number in (3, 4, 50, 2090)
        scaler.scale(weight)
        weight.grad = torch.tensor(math.inf if overflows else 1.0)
        scaler.step(optimizer)
        scaler.update()
        progress.advance(loss_is_finite=True, gradients_are_finite=not overflows)
        assert progress.loss_scale == scaler.get_scale()
    assert progress.failures_in_a_row == 0


@pytest.mark.full
def test_a_vae_that_overflows_in_fp16_gives_finite_losses_and_no_black_images(job, base, data, tmp_path):
    folder = shutil.copytree(base("sd") / "vae", tmp_path / "vae")
    weights = {
        name: tensor.clone() for name, tensor in load_file(folder / "diffusion_pytorch_model.safetensors").items()
    }
    for half in ("encoder", "decoder"):
        weights[f"{half}.conv_in.weight"] *= 1e6
    save_file(weights, folder / "diffusion_pytorch_model.safetensors")
    train(
        {
            **job,
            **validation_settings("sd", "controlnet", data),
            "mixed_precision": "fp16",
            "pretrained_vae_model_name_or_path": folder,
        }
    )
    assert None not in column(job["output_dir"], "loss")
    for number in (2, 3):
        assert np.asarray(Image.open(job["output_dir"] / f"validation/step-{number}/prompt-0-image-0.png")).std() > 5


@pytest.mark.full
def test_bf16_flux_keeps_rotary_tables_and_timesteps_in_fp32_with_and_without_checkpointing(base, data, tmp_path):
    def probe(rank):
        def watch(cls, pick):
            forward = cls.forward
            cls.forward = lambda *args, **kwargs: (
                print("probe", cls.__name__, pick(args, kwargs).dtype),
                forward(*args, **kwargs),
            )[1]

        watch(flux.FluxTransformerBlock, lambda args, kwargs: (kwargs.get("image_rotary_emb") or args[4])[0])
        watch(flux.FluxTransformer2DModel, lambda args, kwargs: kwargs["timestep"])

    for checkpointing in (False, True):
        settings = {
            "mixed_precision": "bf16",
            "gradient_checkpointing": checkpointing,
            "output_dir": tmp_path / str(checkpointing),
        }
        output = train({**pair_settings("flux", "full", base, data), **settings, "max_train_steps": 1}, before=probe)
        assert probes(output) == {"FluxTransformerBlock float32", "FluxTransformer2DModel float32"}
    assert_identical(stored(tmp_path / "True/checkpoint-1"), stored(tmp_path / "False/checkpoint-1"))


def poison_rank_1(steps):
    def plant(rank):
        calls = iter(range(1, 1000))
        alter_losses(lambda loss, batch: loss * (math.nan if next(calls) in steps and rank == 1 else 1))

    return plant


@pytest.mark.full
def test_all_ranks_skip_an_update_that_is_not_finite_on_one_and_stop_if_it_repeats(job):
    run = job["output_dir"]
    settings = {**job, "max_train_steps": 30, "checkpointing_steps": 1, "use_ema": True}
    output = refused(settings, ranks=2, before=poison_rank_1({2, *range(4, 100)}))
    assert "not finite in 10 updates in a row, up to step 13" in output
    assert [loss is None for loss in column(run, "loss")[:4]] == [False, True, False, True]
    assert_identical(stored(run / "checkpoint-2"), stored(run / "checkpoint-1"))
    assert_identical(stored(run / "set-aside/checkpoint-12"), stored(run / "set-aside/checkpoint-3"))


@pytest.mark.full
def test_weights_that_are_not_finite_are_never_saved(job):
    assert "is not finite" in refused({**job, "learning_rate": 1e30, "adam_weight_decay": 1e30, "max_train_steps": 1})
    assert not list(job["output_dir"].glob("checkpoint-*"))


@pytest.mark.full
def test_an_ema_at_decay_0_9999_moves_under_bf16(job):
    def age_the_average(rank):
        stock = EMAModel.get_decay
        EMAModel.get_decay = lambda self, count: stock(self, count + 10**6)

    train({**job, "mixed_precision": "bf16", "use_ema": True, "checkpointing_steps": 1}, before=age_the_average)
    before, after = (stored_group(job["output_dir"] / f"checkpoint-{number}", "ema") for number in (2, 3))
    live = stored_group(job["output_dir"] / "checkpoint-3")
    expected = {name: (0.9999 * before[name].double() + 0.0001 * live[name].double()).float() for name in before}
    assert_same_training(after, expected, before, 0.01)


def test_neither_a_run_nor_the_library_leaves_attention_to_cudnn(job):
    def uses_cudnn():
        return torch._C._get_cudnn_sdp_enabled()

    def in_the_library():
        before = uses_cudnn()
        shardtrain.shard(torch.nn.Linear(2, 2))
        return before, uses_cudnn()

    output = train(
        {**job, "max_train_steps": 1}, 1, before=lambda rank: before_updates(lambda step: print("cuDNN", uses_cudnn()))
    )
    assert "cuDNN False" in output
    assert on_ranks(1, in_the_library) == [(True, False)]
