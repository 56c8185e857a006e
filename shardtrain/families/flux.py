"""Flux.1."""

from typing import Any

import torch
from diffusers import FluxControlNetModel
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from shardtrain.data.encodings import Encoding
from shardtrain.families.family import DREAMBOOTH_DEFAULTS, TEXT_TO_IMAGE_SETTINGS, Family, Inputs, Models
from shardtrain.families.objectives import FlowMatching, Objective
from shardtrain.families.sd3 import JOINT_ATTENTION_LAYERS
from shardtrain.runtime.errors import ShardtrainError

_PATCH = 2


class Flux(Family):
    name = "flux"
    methods = ("controlnet", "full", "lora")
    settings = (
        *TEXT_TO_IMAGE_SETTINGS,
        *FlowMatching.settings,
        "max_sequence_length",
        "guidance_scale",
        "num_double_layers",
        "num_single_layers",
    )
    pipeline = "FluxPipeline"
    denoiser = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2")
    trainable_text_encoders = text_encoders[:1]
    lora_layers = (
        *JOINT_ATTENTION_LAYERS,
        "ff.net.0.proj",
        "ff.net.2",
        "ff_context.net.0.proj",
        "ff_context.net.2",
    )
    controlnet = "FluxControlNetModel"
    controlnet_pipeline = "FluxControlNetPipeline"
    control_argument = "control_image"
    encodes_conditioning = True

    @classmethod
    def defaults(cls, method: str) -> dict[str, Any]:
        if method == "controlnet":
            return {"max_sequence_length": 512}
        return {
            **DREAMBOOTH_DEFAULTS,
            "weighting_scheme": "none",
            "max_sequence_length": 512 if method == "lora" else 77,
            "output_dir": "flux-dreambooth-lora" if method == "lora" else "flux-dreambooth",
        }

    def make_objective(self) -> Objective:
        return FlowMatching(self.scheduler_config, self.config)

    @property
    def size_multiple(self) -> int:
        return max(8, self.vae_scale * _PATCH)

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        t5_ids = self.token_ids("text_encoder_2", captions, device, self.config.max_sequence_length)
        return {
            "tokens": models["text_encoder_2"](t5_ids)[0],
            "pooled": models["text_encoder"](self.token_ids("text_encoder", captions, device)).pooler_output,
        }

    def scaled(self, latents: torch.Tensor) -> torch.Tensor:
        return super().scaled(latents - (self.vae_config.get("shift_factor") or 0))

    def predict(self, models: Models, inputs: Inputs) -> torch.Tensor:
        count, _, height, width = inputs.noisy.shape
        rows, columns, device = height // _PATCH, width // _PATCH, inputs.noisy.device
        axes = [torch.arange(size, dtype=torch.float32, device=device) for size in (1, rows, columns)]
        shared = {
            "hidden_states": _packed(inputs.noisy),
            "timestep": inputs.timesteps / 1000,
            "encoder_hidden_states": inputs.text["tokens"],
            "pooled_projections": inputs.text["pooled"],
            "img_ids": torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).view(-1, 3),
            "txt_ids": torch.zeros(inputs.text["tokens"].shape[1], 3, device=device),
            "return_dict": False,
        }

        def call(model: Any, **arguments: Any) -> Any:
            guidance = torch.full((count,), self.config.guidance_scale, device=device)
            return model(guidance=guidance if model.config.guidance_embeds else None, **shared, **arguments)

        double = single = None
        if inputs.control is not None:
            double, single = call(models["controlnet"], controlnet_cond=_packed(inputs.control))
        tokens = call(models["transformer"], controlnet_block_samples=double, controlnet_single_block_samples=single)[0]
        return pixel_shuffle(tokens.transpose(1, 2).reshape(count, -1, rows, columns), _PATCH)

    def new_controlnet(self, denoiser: Any) -> Any:
        layers = {
            "num_layers": self.config.num_double_layers,
            "num_single_layers": self.config.num_single_layers,
        }
        shared = {key: value for key, value in denoiser.config.items() if key[0] != "_" and key != "out_channels"}
        return FluxControlNetModel.from_config(shared | layers)

    def check_controlnet(self, controlnet: Any, denoiser: Any) -> None:
        if controlnet.union or controlnet.input_hint_block is not None:
            raise ShardtrainError("union ControlNets, and those that take pixels instead of latents, are not supported")
        if controlnet.inner_dim != denoiser.inner_dim:
            raise ShardtrainError(f"it is {controlnet.inner_dim} wide, and the transformer is {denoiser.inner_dim}")

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        return {
            **super().call_arguments(prompt, width, height),
            "max_sequence_length": self.config.max_sequence_length,
            "guidance_scale": self.config.guidance_scale,
        }


def _packed(latents: torch.Tensor) -> torch.Tensor:
    """One token for each patch."""
    return pixel_unshuffle(latents, _PATCH).flatten(2).transpose(1, 2).contiguous()
