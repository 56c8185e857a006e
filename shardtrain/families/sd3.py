"""Stable Diffusion 3 and 3.5."""

from functools import cached_property
from typing import Any

import torch
from diffusers import SD3ControlNetModel
from torch.nn.functional import pad

from shardtrain.data.encodings import Encoding
from shardtrain.families.draws import Draws
from shardtrain.families.family import DREAMBOOTH_DEFAULTS, TEXT_TO_IMAGE_SETTINGS, Family, Inputs, Models
from shardtrain.families.objectives import FlowMatching, Objective
from shardtrain.families.sdxl import encode_with_both_clips
from shardtrain.runtime.errors import ShardtrainError

JOINT_ATTENTION_LAYERS = tuple(
    f"attn.{name}"
    for name in ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
)
# As in diffusers' `SD3ControlNetModel.from_transformer`.
_CONTROLNET_LAYERS = 12


class StableDiffusion3(Family):
    name = "sd3"
    methods = ("controlnet", "full", "lora")
    settings = (
        *TEXT_TO_IMAGE_SETTINGS,
        *FlowMatching.settings,
        "max_sequence_length",
        "precondition_outputs",
    )
    pipeline = "StableDiffusion3Pipeline"
    denoiser = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2", "text_encoder_3")
    trainable_text_encoders = text_encoders[:2]
    lora_layers = JOINT_ATTENTION_LAYERS
    controlnet = "SD3ControlNetModel"
    controlnet_pipeline = "StableDiffusion3ControlNetPipeline"
    control_argument = "control_image"
    encodes_conditioning = True

    @classmethod
    def defaults(cls, method: str) -> dict[str, Any]:
        own = {} if method == "controlnet" else {**DREAMBOOTH_DEFAULTS, "output_dir": "sd3-dreambooth"}
        return {**own, "image_interpolation_mode": "bilinear"}

    def make_objective(self) -> Objective:
        return FlowMatching(self.scheduler_config, self.config, loss_on_latent=self.config.precondition_outputs)

    @cached_property
    def _transformer_config(self) -> dict[str, Any]:
        return self.base.components["transformer"].config()

    @property
    def size_multiple(self) -> int:
        return max(8, self.vae_scale * self._transformer_config["patch_size"])

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        clip, pooled = encode_with_both_clips(self, models, captions, device)
        length, width = self.config.max_sequence_length, self._transformer_config["joint_attention_dim"]
        if "text_encoder_3" in self.encoders:
            t5 = models["text_encoder_3"](self.token_ids("text_encoder_3", captions, device, length))[0].to(clip.dtype)
        else:
            t5 = clip.new_zeros(len(captions), length, width)
        return {
            "tokens": torch.cat([pad(clip, (0, width - clip.shape[-1])), t5], dim=1),
            "pooled": torch.cat(pooled, dim=-1),
        }

    def scaled(self, latents: torch.Tensor) -> torch.Tensor:
        return super().scaled(latents - (self.vae_config.get("shift_factor") or 0))

    def control_input(self, models: Models, conditioning: Encoding, draws: Draws) -> torch.Tensor:
        latents = self.sample_latents(models, conditioning, draws, "control latent")
        # For such a ControlNet the stock pipeline also leaves out the VAE's shift.
        unshifted = models["controlnet"].config.force_zeros_for_pooled_projection
        return super().scaled(latents) if unshifted else self.scaled(latents)

    def predict(self, models: Models, inputs: Inputs) -> torch.Tensor:
        pooled, residuals = inputs.text["pooled"], None
        shared = {
            "hidden_states": inputs.noisy,
            "timestep": inputs.timesteps,
            "encoder_hidden_states": inputs.text["tokens"],
            "return_dict": False,
        }
        if inputs.control is not None:
            controlnet = models["controlnet"]
            seen = torch.zeros_like(pooled) if controlnet.config.force_zeros_for_pooled_projection else pooled
            residuals = controlnet(controlnet_cond=inputs.control, pooled_projections=seen, **shared)[0]
        return models["transformer"](pooled_projections=pooled, block_controlnet_hidden_states=residuals, **shared)[0]

    def new_controlnet(self, denoiser: Any) -> Any:
        # The transformer's last block takes no residual, and has other shapes.
        layers = max(1, min(_CONTROLNET_LAYERS, denoiser.config.num_layers - 1))
        shared = {key: value for key, value in denoiser.config.items() if key[0] != "_"}
        return SD3ControlNetModel.from_config(shared | {"num_layers": layers})

    def check_controlnet(self, controlnet: Any, denoiser: Any) -> None:
        config = controlnet.config
        if not config.use_pos_embed or config.joint_attention_dim is None or config.extra_conditioning_channels:
            raise ShardtrainError("inpainting ControlNets, and those with no text or position input, are not supported")
        if controlnet.inner_dim != denoiser.inner_dim:
            raise ShardtrainError(f"it is {controlnet.inner_dim} wide, and the transformer is {denoiser.inner_dim}")

    def pipeline_options(self) -> dict[str, Any]:
        return {"text_encoder_3": None, "tokenizer_3": None}

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        return {
            **super().call_arguments(prompt, width, height),
            "max_sequence_length": self.config.max_sequence_length,
        }
