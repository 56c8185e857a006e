"""The least that a ControlNet's update can do: given encodings, fused AdamW and clipping, under DDP or FSDP2."""

from pathlib import Path
from typing import Any

import torch
from diffusers import ControlNetModel, DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from shardtrain.distributed.world import World
from shardtrain.sharding.fsdp.policies import block_policy, select_units


class BareLoop:
    def __init__(
        self, base: Path, resolution: int, dtype: torch.dtype, *, ema: bool, sharded: bool, world: World
    ) -> None:
        device = world.device
        self._dtype, self._autocasts = dtype, dtype != torch.float32 and not sharded
        self._scheduler = DDPMScheduler.from_pretrained(base, subfolder="scheduler")
        unet = UNet2DConditionModel.from_pretrained(base, subfolder="unet")
        torch.manual_seed(0)
        controlnet = ControlNetModel.from_unet(unet).train().to(device)
        self._unet = unet.requires_grad_(False).to(device, dtype)
        if sharded:
            precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            for _, unit in [*select_units(controlnet, block_policy()), *select_units(unet, block_policy())]:
                fully_shard(unit, mesh=world.mesh(world.size), mp_policy=precision, reshard_after_forward=True)
        elif world.size > 1:
            controlnet = DistributedDataParallel(controlnet, gradient_as_bucket_view=True)
        self._controlnet, self._parameters = controlnet, list(controlnet.parameters())
        self._optimizer = torch.optim.AdamW(self._parameters, lr=5e-6, fused=True)
        self._ema = EMAModel(self._parameters, foreach=True) if ema else None

        torch.manual_seed(world.rank)
        config = unet.config
        self._latents = torch.randn(1, 4, resolution // 8, resolution // 8, device=device)
        self._control = torch.rand(1, 3, resolution, resolution, device=device, dtype=dtype)
        text = torch.randn(1, 77, config.cross_attention_dim, device=device, dtype=dtype)
        self._conditions: dict[str, Any] = {"encoder_hidden_states": text, "return_dict": False}
        if config.addition_embed_type:
            width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
            self._conditions["added_cond_kwargs"] = {
                "text_embeds": torch.randn(1, width, device=device, dtype=dtype),
                "time_ids": torch.zeros(1, 6, device=device),
            }

    def update(self) -> float:
        device, dtype = self._latents.device, self._dtype
        noise, timesteps = torch.randn_like(self._latents), torch.randint(1000, (1,), device=device)
        noisy = self._scheduler.add_noise(self._latents, noise, timesteps).to(dtype)
        with torch.autocast(device.type, dtype, enabled=self._autocasts):
            down, middle = self._controlnet(noisy, timesteps, controlnet_cond=self._control, **self._conditions)
        (prediction,) = self._unet(
            noisy,
            timesteps,
            down_block_additional_residuals=[residual.to(dtype) for residual in down],
            mid_block_additional_residual=middle.to(dtype),
            **self._conditions,
        )
        loss = torch.nn.functional.mse_loss(prediction.float(), noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._ema:
            self._ema.step(self._parameters)
        return loss.item()

    def check_ranks_agree(self, world: World) -> None:
        """Raise unless the copies are still equal, which they are only if the ranks exchange gradients."""
        if isinstance(self._controlnet, DistributedDataParallel):
            total = sum(parameter.detach().double().sum().item() for parameter in self._parameters)
            if len(set(world.channel.gather(total))) > 1:
                raise RuntimeError("the bare loop's ranks did not exchange gradients")
