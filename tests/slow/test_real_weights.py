"""Fine-tuning google/ddpm-cifar10-32, which is downloaded."""

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from shardtrain.demo.circles import circles, write_dataset
from tests.support import emulated_gpu
from tests.support.reference import batches, draw, images
from tests.support.runs import COMMON, column, train

MODEL = "google/ddpm-cifar10-32"
TUNED = {"sharding_strategy": "none", "shard_frozen": "off", "cuda_graphs": "on", "attention_backend": "cudnn"}
TUNED |= {"recompute": "all_but_attention", "recompute_blocks": 8}


def loss_of(unet, scheduler, clean, noise, timesteps):
    return (unet(scheduler.add_noise(clean, noise, timesteps), timesteps).sample - noise).square().mean()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tuned", [False, True], ids=["sharded", "tuned, on the emulated GPU"])
def test_first_losses_match_a_plain_loop_and_the_held_out_loss_falls(tmp_path, tuned):
    data, held_out = tmp_path / "data", tmp_path / "held-out"
    write_dataset(data, circles()[:64])
    write_dataset(held_out, circles()[64:96])
    settings = {
        **COMMON,
        "pretrained_model_name_or_path": MODEL,
        "method": "full",
        "train_data_dir": data,
        "output_dir": tmp_path / "out",
        "resolution": 32,
        "max_train_steps": 30,
        "learning_rate": 2e-5,
        "adam_epsilon": 1e-8,
        "use_ema": True,
        "num_validation_images": 1,
        "validation_inference_steps": 5,
    }
    emulate = (lambda rank: emulated_gpu.install()) if tuned else None
    output = train(settings | (TUNED if tuned else {}), timeout=1500, before=emulate)
    assert ("Replaying CUDA graphs" in output) == tuned
    assert "CUDA graphs are off" not in output

    unet, scheduler = UNet2DModel.from_pretrained(MODEL), DDPMScheduler.from_pretrained(MODEL)
    torch.manual_seed(0)
    unseen = 2 * images(sorted((held_out / "images").iterdir())) - 1
    fixed = unseen, torch.randn_like(unseen), torch.linspace(10, 990, len(unseen)).long()
    with torch.no_grad():
        before = loss_of(unet, scheduler, *fixed).item()
        after = loss_of(DDPMPipeline.from_pretrained(tmp_path / "out").unet, scheduler, *fixed).item()

    optimizer, losses = torch.optim.AdamW(unet.train().parameters(), 2e-5, betas=(0.95, 0.999), weight_decay=1e-6), []
    for rows, seeds in batches(data, {**settings, "max_train_steps": 4}, 4):
        noise, timesteps = (
            draw(seeds, "noise", torch.randn, (3, 32, 32)),
            draw(seeds, "timestep", torch.randint, 1000, ()),
        )
        loss = loss_of(unet, scheduler, 2 * images(data / row["file_name"] for row in rows) - 1, noise, timesteps)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    found = column(tmp_path / "out", "loss")[:4]
    print(f"first losses {found}, plain loop {losses}; held-out loss {before:.5f} -> {after:.5f}")
    assert found == pytest.approx(losses, rel=1e-3)
    assert after < before
