"""What users come from: a plain accelerate DDP loop with the recipe of diffusers' ControlNet example.

It gets the allocator settings that shardtrain uses on the CPU, which would otherwise count in our favour. With
--stored_encodings it runs its encoders once before the first update, as shardtrain does. With --pure it times only the
forward and backward pass, with no encoders, communication or optimizer.
"""

import argparse
import json
import time
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from diffusers import ControlNetModel, DDPMScheduler, DiffusionPipeline
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

from shardtrain.distributed.host import tune_allocator


def _joined(samples: list[Any]) -> Any:
    """Make a batch of samples that are alike nests of tensors."""
    if isinstance(samples[0], dict):
        return {key: _joined([sample[key] for sample in samples]) for key in samples[0]}
    return (
        tuple(map(_joined, map(list, zip(*samples, strict=True))))
        if isinstance(samples[0], tuple)
        else torch.cat(samples)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("pretrained_model_name_or_path", "train_data_dir", "output_dir"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("resolution", "train_batch_size", "max_train_steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--mixed_precision", default="no")
    parser.add_argument("--pure", action="store_true")
    parser.add_argument("--stored_encodings", action="store_true")
    options = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision=options.mixed_precision)
    device, dtype = accelerator.device, torch.bfloat16 if options.mixed_precision == "bf16" else torch.float32
    pipeline = DiffusionPipeline.from_pretrained(options.pretrained_model_name_or_path, dtype=dtype)
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    with device:
        controlnet = ControlNetModel.from_unet(pipeline.unet).train()
    controlnet.to(device, torch.float32)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.requires_grad_(False)
    pipeline.to(device, dtype)
    optimizer = torch.optim.AdamW(controlnet.parameters(), lr=5e-6)
    rows = [json.loads(line) for line in (options.train_data_dir / "metadata.jsonl").read_text().splitlines()]
    loader = torch.utils.data.DataLoader(rows, options.train_batch_size, shuffle=True)  # type: ignore[arg-type, var-annotated]
    tune_allocator(frugal=False)
    if not options.pure:
        controlnet, optimizer, loader = accelerator.prepare(controlnet, optimizer, loader)

    def pixels(names: list[str]) -> torch.Tensor:
        images = [Image.open(options.train_data_dir / name).resize((options.resolution,) * 2) for name in names]
        return (
            torch.from_numpy(np.stack([np.asarray(image) for image in images]))
            .permute(0, 3, 1, 2)
            .contiguous()
            .to(device, dtype)
            / 255
        )

    def text_conditions(captions: list[str]) -> dict[str, object]:
        encoded = pipeline.encode_prompt(
            captions, device=device, num_images_per_prompt=1, do_classifier_free_guidance=False
        )
        if len(encoded) == 2:
            return {"encoder_hidden_states": encoded[0]}
        sizes = torch.tensor(
            [[options.resolution] * 2 + [0, 0] + [options.resolution] * 2] * len(captions), device=device
        )
        return {
            "encoder_hidden_states": encoded[0],
            "added_cond_kwargs": {"text_embeds": encoded[2], "time_ids": sizes},
        }

    def distributions(names: list[str]) -> torch.Tensor:
        return pipeline.vae.encode(2 * pixels(names) - 1).latent_dist.parameters

    with torch.no_grad():
        # They stay on the device, which is the best case for a plain loop.
        stored = {
            row["file_name"]: (distributions([row["file_name"]]), text_conditions([row["text"]]))
            for row in (rows if options.stored_encodings else [])
        }

    options.output_dir.mkdir(parents=True, exist_ok=True)
    conditions: dict[str, object] = {}
    started = time.perf_counter()
    for step, batch in zip(range(1, options.max_train_steps + 1), chain.from_iterable(repeat(loader)), strict=False):
        with torch.no_grad():
            if stored:
                encoded, conditions = _joined([stored[name] for name in batch["file_name"]])
            elif step == 1 or not options.pure:
                encoded = distributions(batch["file_name"])
                # The SDXL example computes its text embeddings beforehand, so here they are not timed either.
                if "added_cond_kwargs" not in conditions:
                    conditions = text_conditions(batch["text"])
            if step == 1 or not options.pure:
                latents = DiagonalGaussianDistribution(encoded).sample() * pipeline.vae.config.scaling_factor
                control = pixels(batch["conditioning_image"])
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=device)
        noisy = scheduler.add_noise(latents, noise, timesteps)
        with accelerator.autocast():
            down, middle = controlnet(noisy, timesteps, controlnet_cond=control, return_dict=False, **conditions)
        residuals = {
            "down_block_additional_residuals": [d.to(dtype) for d in down],
            "mid_block_additional_residual": middle.to(dtype),
        }
        loss = torch.nn.functional.mse_loss(
            pipeline.unet(noisy, timesteps, **residuals, **conditions).sample.float(), noise.float()
        )
        accelerator.backward(loss)
        if not options.pure:
            accelerator.clip_grad_norm_(controlnet.parameters(), 1.0)
            optimizer.step()
        optimizer.zero_grad()
        row = {"step": step, "loss": loss.item(), "step_seconds": time.perf_counter() - started}
        if options.pure and torch.cuda.is_available():
            row["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
        if options.pure and accelerator.is_main_process:  # Otherwise `observed` does the timing.
            with (options.output_dir / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(row) + "\n")
        started = time.perf_counter()
    accelerator.end_training()


if __name__ == "__main__":
    main()
