"""accelerate's hooks, and the checkpoints of diffusers' own scripts."""

import os
import shutil
import signal

import diffusers
import pytest
import torch
from accelerate import Accelerator
from diffusers.training_utils import EMAModel

import shardtrain
from tests.support import models
from tests.support.faults import alter_losses, before_updates
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, assert_same_training, column, refused, stored_group, train

UNET = diffusers.UNet2DConditionModel


@pytest.mark.full
def test_save_state_and_load_state_keep_each_ranks_own_adam_state(base, tmp_path):
    folder = base("sd") / "unet"

    def loop(steps, load=None, save=None, sharded=True):
        unet = shardtrain.load_sharded(UNET, folder) if sharded else UNET.from_pretrained(folder)
        optimizer, ema = (
            torch.optim.AdamW(unet.parameters(), 1e-2 if load is None else 5.0, eps=1e-3),
            EMAModel(unet.parameters()),
        )
        if sharded:
            accelerator = Accelerator(cpu=True)
            shardtrain.register_state_hooks(accelerator, unet, optimizer, ema)
        if load:
            accelerator.load_state(load)
        for seed in steps:
            torch.manual_seed(seed)
            unet(torch.randn(1, 4, 8, 8), 1, torch.randn(1, 3, models.WIDTH)).sample.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.step(unet.parameters())
            if save:
                accelerator.save_state(save)
        return unet, ema

    on_ranks(2, lambda: loop(range(2), save=tmp_path / "a") and None)
    on_ranks(3, lambda: loop(range(2, 4), load=tmp_path / "a", save=tmp_path / "b") and None)
    unet, ema = loop(range(4), sharded=False)
    start = UNET.from_pretrained(folder).state_dict()
    assert_same_training(UNET.from_pretrained(tmp_path / "b/unet").state_dict(), unet.state_dict(), start)
    averaged = EMAModel.from_pretrained(tmp_path / "b/unet_ema", UNET)
    assert averaged.optimization_step == 4
    assert_same_training(*(dict(zip(start, each.shadow_params, strict=True)) for each in (averaged, ema)), start)


@pytest.fixture(scope="module")
def stock_run(base, tmp_path_factory):
    """A checkpoint-3 laid out as train_text_to_image.py leaves it."""
    checkpoint = tmp_path_factory.mktemp("stock") / "checkpoint-3"
    unet = UNET.from_pretrained(base("sd") / "unet")
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-2)
    ema = EMAModel(unet.parameters(), model_cls=UNET, model_config=unet.config)
    for _ in range(3):
        unet(torch.randn(1, 4, 8, 8), 1, torch.randn(1, 3, models.WIDTH)).sample.square().mean().backward()
        optimizer.step()
        ema.step(unet.parameters())
    unet.save_pretrained(checkpoint / "unet")
    ema.save_pretrained(checkpoint / "unet_ema")
    torch.save(optimizer.state_dict(), checkpoint / "optimizer.bin")
    torch.save({"last_epoch": 3}, checkpoint / "scheduler.bin")
    return checkpoint, unet, optimizer, ema


@pytest.fixture
def resuming(stock_run, base, data, tmp_path):
    shutil.copytree(stock_run[0], tmp_path / "checkpoint-3")
    return {
        "pretrained_model_name_or_path": base("sd"),
        "method": "full",
        "train_data_dir": data,
        "output_dir": tmp_path,
        "resume_from_checkpoint": "latest",
        "max_train_steps": 4,
        "use_ema": True,
    }


def test_a_stock_checkpoint_resumes_sharded_with_weights_adam_ema_and_step(stock_run, resuming, tmp_path):
    def skip_the_update(rank):
        alter_losses(lambda loss, batch: loss * torch.nan)
        before_updates(lambda step: os.kill(os.getpid(), signal.SIGTERM))

    train({**resuming, "checkpoints_total_limit": 1, "max_train_steps": 5}, ranks=3, before=skip_the_update)
    _, unet, optimizer, ema = stock_run
    named = {f"unet.{name}": parameter for name, parameter in unet.named_parameters()}
    assert column(tmp_path, "step") == [4]
    assert_identical(stored_group(tmp_path / "checkpoint-4"), named)
    assert_identical(stored_group(tmp_path / "checkpoint-4", "ema"), dict(zip(named, ema.shadow_params, strict=True)))
    moments = {
        f"{name}.{key}": value for name, parameter in named.items() for key, value in optimizer.state[parameter].items()
    }
    assert_identical(stored_group(tmp_path / "checkpoint-4", "optimizer"), moments)
    assert (tmp_path / "checkpoint-3/optimizer.bin").exists(), "rotation leaves what it did not write"


@pytest.mark.full
def test_layouts_that_cannot_be_resumed_are_explained(resuming, tmp_path):
    checkpoint = tmp_path / "checkpoint-3"
    assert "--lora_model_name_or_path" in refused({**resuming, "method": "lora"})
    saved = torch.load(checkpoint / "optimizer.bin", weights_only=True)
    saved["state"][0] = {"step": 3, "state1": torch.zeros(3, dtype=torch.uint8)}
    torch.save(saved, checkpoint / "optimizer.bin")
    assert "8-bit Adam" in refused(resuming)
    torch.save({"state": range}, checkpoint / "optimizer.bin")
    assert "not safe to load" in refused(resuming)
    (checkpoint / "pytorch_model_fsdp_0").mkdir()
    assert "shardtrain gather" in refused(resuming)
