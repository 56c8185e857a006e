"""The recipes of docs/library.md run on two ranks, and match plain loops over stock diffusers in one process."""

import copy
import os
import re

import diffusers
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardtrain
from shardtrain.checkpoint.reader import Checkpoint
from tests.support import models
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_training
from tests.test_docs import ROOT, blocks

UNET = diffusers.UNet2DConditionModel
PAGE = (ROOT / "docs/library.md").read_text()
IMPORTS = blocks("library.md", "python")[0].partition("\nbase, out")[0]
RECIPES = dict(re.findall(r"^### ([^\n]*)\n.*?^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
# FSDP's units change the order in which bf16 gradients are summed, and Adam magnifies that to about 0.04.
BF16_TOLERANCE = 0.1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A base whose UNet has one level, since the time goes with the number of parameters."""
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    level = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    models.unet(block_out_channels=(8,), **level).save_pretrained(folder / "unet")
    models.part("sd", "text_encoder").save_pretrained(folder / "text_encoder")
    return folder


def batch(number, rank):
    generator = torch.Generator().manual_seed(2 * number + rank)
    return {
        "noisy": torch.randn(1, 4, 8, 8, generator=generator),
        "noise": torch.randn(1, 4, 8, 8, generator=generator),
        "text": torch.randn(1, 3, models.WIDTH, generator=generator),
        "tokens": torch.randint(20, (1, 3), generator=generator),
        "timesteps": torch.randint(1000, (1,), generator=generator),
    }


def run(title, folder, out, numbers, make_batch=batch):
    def batches():
        # With no batches, one rank could otherwise start to save before the other has looked for a state.
        dist.barrier()
        yield from (make_batch(number, dist.get_rank()) for number in numbers)

    namespace = {"base": folder, "out": out, "batches": batches()}
    exec(IMPORTS + RECIPES[title], namespace)
    return namespace


def loss_of(unet, batch, dtype=torch.float32):
    prediction = unet(batch["noisy"].to(dtype), batch["timesteps"], batch["text"].to(dtype)).sample
    return torch.nn.functional.mse_loss(prediction.float(), batch["noise"])


def add_gradients(unet, batches, dtype, scale=lambda loss: loss):
    """Compute with a copy in `dtype`, and add the two ranks' mean to the fp32 gradients."""
    low = copy.deepcopy(unet).to(dtype)
    for each in batches:
        gradients = torch.autograd.grad(scale(loss_of(low, each, dtype)), list(low.parameters()))
        for parameter, gradient in zip(unet.parameters(), gradients, strict=True):
            parameter.grad = gradient.float() / 2 + (0 if parameter.grad is None else parameter.grad)


def test_accumulation_makes_two_updates_in_bf16_of_eight_batches(folder, tmp_path):
    def work():
        found = run("Gradient accumulation in bf16", folder, tmp_path, range(8))
        steps = {int(state["step"]) for state in found["optimizer"].state.values()}
        return shardtrain.full_state_dict(found["unet"]), steps, found["prediction"].dtype

    weights, steps, dtype = on_ranks(2, work)[1]
    assert (steps, dtype) == ({2}, torch.bfloat16)
    unet = UNET.from_pretrained(folder / "unet").train()
    start, optimizer = copy.deepcopy(unet.state_dict()), torch.optim.AdamW(unet.parameters(), lr=1e-5)
    for first in (0, 4):
        batches = [batch(number, rank) for number in range(first, first + 4) for rank in (0, 1)]
        add_gradients(unet, batches, torch.bfloat16, lambda loss: loss / 4)
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_training(weights, unet.state_dict(), start, BF16_TOLERANCE)


@pytest.mark.full
def test_loss_scaling_skips_one_ranks_overflow_on_both_and_resumes(folder, tmp_path):
    def overflowing(number, rank):
        made = batch(number, rank)
        return made | {"noise": made["noise"] * (1e6 if (number, rank) == (1, 1) else 1)}

    def work():
        run("fp16 with loss scaling", folder, tmp_path, range(2), overflowing)
        found = run("fp16 with loss scaling", folder, tmp_path, range(2, 4), overflowing)
        unet, optimizer, scaler = found["unet"], found["optimizer"], found["scaler"]
        result = shardtrain.full_state_dict(unet), scaler.state_dict()
        # An overflow that lies in the rows of only one rank.
        scaler.scale(loss_of(unet, batch(0, 0), torch.float16) / 1024).backward()
        unet.conv_in.bias.grad.to_local()[0] = torch.inf if dist.get_rank() else 0
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == result[1]["scale"] / 2
        torch.testing.assert_close(shardtrain.full_state_dict(unet), result[0], rtol=0, atol=0)
        return result

    weights, scaler_state = on_ranks(2, work)[0]
    unet, scaler = UNET.from_pretrained(folder / "unet").train(), torch.amp.GradScaler("cpu")
    start, optimizer = copy.deepcopy(unet.state_dict()), torch.optim.AdamW(unet.parameters(), lr=1e-5)
    for number in range(4):
        add_gradients(unet, [overflowing(number, rank) for rank in (0, 1)], torch.float16, scaler.scale)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler_state == scaler.state_dict()
    assert scaler.get_scale() < 2**16
    assert_same_training(weights, unet.state_dict(), start, 0.02)


def test_a_lora_trains_resumes_and_saves_only_itself(folder, tmp_path):
    title = "A LoRA on a model that no rank can hold"

    def work():
        torch.manual_seed(int(os.environ["RANK"]))
        start = shardtrain.full_state_dict(run(title, folder, tmp_path, [])["unet"])
        run(title, folder, tmp_path, [0])
        found = run(title, folder, tmp_path, [1, 2])
        assert sum(p.to_local().numel() for p in found["unet"].parameters()) < 0.55 * found["unet"].num_parameters()
        return start, shardtrain.full_state_dict(found["unet"]), found["lora"]

    start, weights, lora = on_ranks(2, work)[0]
    unet = UNET.from_pretrained(folder / "unet", dtype=torch.bfloat16).train()
    unet.add_adapter(lora)
    diffusers.training_utils.cast_training_params(unet)
    trained = {name: parameter for name, parameter in unet.named_parameters() if parameter.requires_grad}
    assert all(start[name].any() == ("lora_A" in name) for name in trained)
    unet.load_state_dict({name: start[name] for name in trained}, strict=False)
    torch.testing.assert_close(start, unet.state_dict(), rtol=0, atol=0)
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-4)
    for number in range(3):
        for rank in (0, 1):
            (loss_of(unet, batch(number, rank), torch.bfloat16) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_training(
        *({name: each[name] for name in trained} for each in (weights, unet.state_dict(), start)), BF16_TOLERANCE
    )

    state = tmp_path / "state"
    assert set(Checkpoint(state / "unet_state").group("model").pieces) == {f"unet.{name}" for name in trained}
    (path,) = (state / "unet").iterdir()
    loaded = UNET.from_pretrained(folder / "unet", dtype=torch.bfloat16)
    loaded.load_lora_adapter(load_file(path), prefix="unet")
    for name in filter(lambda name: "lora_B" in name, trained):
        up = loaded.get_parameter(name.replace("default", "default_0"))
        torch.testing.assert_close(up, (2 * weights[name]).to(up.dtype))


@pytest.mark.full
def test_two_models_with_one_optimizer_both_resume(folder, tmp_path):
    def work():
        for numbers in ([0], [1, 2]):
            run("Several models with one optimizer", folder, tmp_path, numbers)

    def load(root):
        return UNET.from_pretrained(root / "unet"), transformers.CLIPTextModel.from_pretrained(root / "text_encoder")

    on_ranks(2, work)
    unet, encoder = load(folder)
    optimizer = torch.optim.AdamW(
        [{"params": unet.parameters()}, {"params": encoder.parameters(), "lr": 5e-6}], lr=1e-5
    )
    for number in range(3):
        for each in (batch(number, 0), batch(number, 1)):
            (loss_of(unet, each | {"text": encoder(each["tokens"]).last_hidden_state}) / 2).backward()
        torch.nn.utils.clip_grad_norm_([*unet.parameters(), *encoder.parameters()], 1.0)
        optimizer.step()
        optimizer.zero_grad()
    for found, expected, start in zip(load(tmp_path / "state"), (unet, encoder), load(folder), strict=True):
        assert_same_training(found.state_dict(), expected.state_dict(), start.state_dict(), 0.002)
