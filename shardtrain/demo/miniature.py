"""A miniature Stable Diffusion, of the stock classes, that learns to draw discs."""

import string
from collections.abc import Callable

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from torch import nn
from torch.nn.functional import mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from shardtrain.demo.circles import SIZE, Circle
from shardtrain.utils.log import progress_bar

_BATCH = 16
_TEXT_WIDTH = 32
_NO_SAFETY_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def letter_tokenizer() -> CLIPTokenizer:
    """Make a CLIP tokenizer with one token for each letter."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [], model_max_length=16)


def _text_encoder(tokenizer: CLIPTokenizer) -> CLIPTextModel:
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=_TEXT_WIDTH,
        intermediate_size=4 * _TEXT_WIDTH,
        projection_dim=_TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return CLIPTextModel(config).eval()


def trained_pipeline(samples: list[Circle]) -> StableDiffusionPipeline:
    """Train a pipeline that knows what discs look like, but not where to put one."""
    torch.manual_seed(0)
    discs = np.stack([np.asarray(circle.disc()) for circle in samples])
    pixels = torch.from_numpy(discs).permute(0, 3, 1, 2) / 127.5 - 1
    vae = _trained_vae(pixels)
    tokenizer, scheduler = letter_tokenizer(), _scheduler()
    text_encoder = _text_encoder(tokenizer)
    with torch.no_grad():
        latents = torch.cat([vae.encode(batch).latent_dist.mean for batch in pixels.split(64)])
        vae.register_to_config(scaling_factor=1 / latents.std().item())
        ids = tokenizer([circle.caption for circle in samples], padding="max_length", return_tensors="pt").input_ids
        text = text_encoder(ids)[0]
    unet = _trained_unet(latents * vae.config.scaling_factor, text, scheduler)
    return StableDiffusionPipeline(vae, text_encoder, tokenizer, unet, scheduler, **_NO_SAFETY_CHECKER)


def untrained_pipeline() -> StableDiffusionPipeline:
    torch.manual_seed(0)
    tokenizer = letter_tokenizer()
    vae, text_encoder, unet = _vae(), _text_encoder(tokenizer), _unet()
    return StableDiffusionPipeline(vae, text_encoder, tokenizer, unet, _scheduler(), **_NO_SAFETY_CHECKER)


def _scheduler() -> DDIMScheduler:
    return DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        clip_sample=False,
        timestep_spacing="trailing",
        steps_offset=1,
    )


def _vae() -> AutoencoderKL:
    return AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=SIZE,
    )


def _trained_vae(pixels: torch.Tensor) -> AutoencoderKL:
    vae = _vae()

    def loss(chosen: torch.Tensor) -> torch.Tensor:
        distribution = vae.encode(pixels[chosen]).latent_dist
        return mse_loss(vae.decode(distribution.sample()).sample, pixels[chosen]) + 1e-6 * distribution.kl().mean()

    _fit("VAE", vae, loss, len(pixels), steps=250)
    return vae


def _unet() -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=SIZE // 2,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=_TEXT_WIDTH,
        attention_head_dim=2,
        norm_num_groups=4,
    )


def _trained_unet(latents: torch.Tensor, text: torch.Tensor, scheduler: DDIMScheduler) -> UNet2DConditionModel:
    unet = _unet()

    def loss(chosen: torch.Tensor) -> torch.Tensor:
        clean, timesteps = latents[chosen], torch.randint(scheduler.config.num_train_timesteps, chosen.shape)
        noise = torch.randn_like(clean)
        prediction = unet(scheduler.add_noise(clean, noise, timesteps), timesteps, text[chosen]).sample
        return mse_loss(prediction, scheduler.get_velocity(clean, noise, timesteps))

    _fit("UNet", unet, loss, len(latents), steps=600)
    return unet


def _fit(name: str, model: nn.Module, loss: Callable[[torch.Tensor], torch.Tensor], count: int, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.1)
    with progress_bar(name, steps, "step") as bar:
        for _ in range(steps):
            loss(torch.randint(count, (_BATCH,))).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bar.update()
    model.eval()
