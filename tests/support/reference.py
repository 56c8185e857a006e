"""A plain single-process training loop over stock diffusers, to compare with.

It shares only the order of samples and the seeds of their draws with the trainer.
"""

import json
from functools import cache

import numpy as np
import torch
from diffusers import ControlNetModel, DDPMScheduler, DiffusionPipeline
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel, compute_snr
from PIL import Image

from benchmarks.plain_algorithms import draw
from shardtrain.data.sampling.order import SampleOrder
from shardtrain.utils.seeds import derive_seed

# All that the loop reads.
_SETTINGS = (
    *("pretrained_model_name_or_path", "controlnet_model_name_or_path", "train_data_dir", "seed", "max_train_steps"),
    *("learning_rate", "adam_epsilon", "lr_scheduler", "lr_warmup_steps", "max_grad_norm", "ema_warmup"),
    *("noise_offset", "input_perturbation", "snr_gamma"),
)


def images(paths):
    return torch.from_numpy(np.stack([np.asarray(Image.open(path)) for path in paths])).permute(0, 3, 1, 2) / 255


def batches(data, settings, global_batch):
    """The rows of each update, and their seeds."""
    rows = [json.loads(line) for line in (data / "metadata.jsonl").read_text().splitlines()]
    order = SampleOrder([len(rows)], global_batch, settings["seed"])
    for step in range(settings["max_train_steps"]):
        positions = range(step * global_batch, (step + 1) * global_batch)
        yield [rows[order[p][1]] for p in positions], [derive_seed(settings["seed"], "sample", p) for p in positions]


def train_controlnet(settings, global_batch):
    """Return the loop's results. Tests whose settings differ only in the layout share them, so do not change them."""
    return _train_controlnet(global_batch, **{name: settings[name] for name in _SETTINGS if name in settings})


@cache
def _train_controlnet(global_batch, **settings):
    data = settings["train_data_dir"]
    pipeline = DiffusionPipeline.from_pretrained(settings["pretrained_model_name_or_path"])
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    controlnet = ControlNetModel.from_pretrained(settings["controlnet_model_name_or_path"]).train()
    pipeline.unet.requires_grad_(False)

    def named(tensors):
        return {
            f"controlnet.{name}": t.detach().clone()
            for (name, _), t in zip(controlnet.named_parameters(), tensors, strict=True)
        }

    result = {"start": named(controlnet.parameters()), "loss": [], "grad_norm": [], "lr": []}
    optimizer = torch.optim.AdamW(controlnet.parameters(), settings["learning_rate"], eps=settings["adam_epsilon"])
    schedule = get_scheduler(
        settings["lr_scheduler"], optimizer, None, settings.get("lr_warmup_steps"), settings["max_train_steps"]
    )
    ema = EMAModel(controlnet.parameters(), use_ema_warmup=settings.get("ema_warmup", False), power=0.75)

    for rows, seeds in batches(data, settings, global_batch):
        with torch.no_grad():
            distribution = pipeline.vae.encode(2 * images(data / row["file_name"] for row in rows) - 1).latent_dist
            text = pipeline.encode_prompt([row["text"] for row in rows], "cpu", 1, False)[0]
        shape = distribution.mean.shape[1:]
        latents = (
            distribution.mean + distribution.std * draw(seeds, "latent", torch.randn, shape)
        ) * pipeline.vae.config.scaling_factor
        noise = draw(seeds, "noise", torch.randn, shape)
        noise += settings.get("noise_offset", 0) * draw(seeds, "noise offset", torch.randn, (shape[0], 1, 1))
        perturbation = settings.get("input_perturbation", 0) * draw(seeds, "perturbation", torch.randn, shape)
        timesteps = draw(seeds, "timestep", torch.randint, 1000, ())
        noisy = scheduler.add_noise(latents, noise + perturbation, timesteps)
        predicts_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(latents, noise, timesteps) if predicts_velocity else noise

        control = controlnet(noisy, timesteps, text, images(data / row["conditioning_image"] for row in rows))
        prediction = pipeline.unet(
            noisy,
            timesteps,
            text,
            down_block_additional_residuals=control.down_block_res_samples,
            mid_block_additional_residual=control.mid_block_res_sample,
        ).sample
        losses = (prediction - target).square().mean(dim=(1, 2, 3))
        if gamma := settings.get("snr_gamma"):
            snr = compute_snr(scheduler, timesteps)
            losses = losses * snr.clamp(max=gamma) / (snr + predicts_velocity)
        losses.mean().backward()
        result["loss"].append(losses.mean().item())
        result["grad_norm"].append(
            torch.nn.utils.clip_grad_norm_(controlnet.parameters(), settings.get("max_grad_norm", 1)).item()
        )
        result["lr"].append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        ema.step(controlnet.parameters())
    return result | {
        "weights": named(controlnet.parameters()),
        "ema": named(ema.shadow_params),
        "exp_avg": named(optimizer.state[parameter]["exp_avg"] for parameter in controlnet.parameters()),
    }
