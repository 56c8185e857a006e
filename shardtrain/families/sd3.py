"""The family of Stable Diffusion 3 and 3.5."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from diffusers import SD3ControlNetModel
from torch.nn.functional import pad

from shardtrain.config.groups.families import FlowMatchingSettings, SD3Settings, TextLengthSettings
from shardtrain.data.encodings.batching import Encoding
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Distillation, Inputs
from shardtrain.families.base.objectives import FlowMatching
from shardtrain.families.base.support import (
    DREAMBOOTH_DEFAULTS,
    FineTuningSupport,
    InpaintingControlNetSupport,
    LatentControlNetSupport,
    LoraSupport,
)
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.utils.errors import ShardtrainError

# As in diffusers' `SD3ControlNetModel.from_transformer`.
_CONTROLNET_LAYERS = 12


class _ControlNet(LatentControlNetSupport):
    model_class = SD3ControlNetModel
    pipeline = "StableDiffusion3ControlNetPipeline"
    mask_channels = 0

    @classmethod
    def suits(cls, controlnet_config: Mapping[str, Any]) -> bool:
        return controlnet_config.get("extra_conditioning_channels", 0) == cls.mask_channels

    def new(self, denoiser: Any) -> Any:
        # The transformer's last block takes no residual, and has other shapes.
        layers = max(1, min(_CONTROLNET_LAYERS, denoiser.config.num_layers - 1))
        shared = {key: value for key, value in denoiser.config.items() if key[0] != "_"}
        return SD3ControlNetModel.from_config(
            shared | {"num_layers": layers, "extra_conditioning_channels": self.mask_channels}
        )

    def check(self, controlnet: Any, denoiser: Any) -> None:
        config = controlnet.config
        if not config.use_pos_embed or config.joint_attention_dim is None:
            raise ShardtrainError("those with no text or position input are not supported")
        self.check_width(controlnet.inner_dim, denoiser.inner_dim)

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        arguments, codec = _arguments(inputs), self.family.codec
        if controlnet.config.force_zeros_for_pooled_projection:
            # For such a ControlNet the stock pipeline also leaves out the VAE's shift.
            codec = replace(codec, shifts=False)
            arguments["pooled_projections"] = torch.zeros_like(arguments["pooled_projections"])
        latents = codec.latents(conditioning, draws, "control latent").to(self.family.dtype)
        return {"block_controlnet_hidden_states": controlnet(controlnet_cond=latents, **arguments)[0]}


class _InpaintingControlNet(InpaintingControlNetSupport, _ControlNet):
    pipeline = "StableDiffusion3ControlNetInpaintingPipeline"
    mask_channels = 1

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        # This pipeline gives zeros whatever the ControlNet's config says, and always heeds the VAE's shift.
        arguments = _arguments(inputs) | {"pooled_projections": torch.zeros_like(inputs.encodings["caption"]["pooled"])}
        return {
            "block_controlnet_hidden_states": controlnet(controlnet_cond=self.masked_image(inputs, draws), **arguments)[
                0
            ]
        }


class _FineTuning(FineTuningSupport):
    defaults = {**DREAMBOOTH_DEFAULTS, "output_dir": "sd3-dreambooth"}


class JointAttentionLora(LoraSupport):
    defaults = _FineTuning.defaults
    denoiser_layers = tuple(
        f"attn.{name}"
        for name in ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    )


class StableDiffusion3(TextToImage):
    name = "sd3"
    settings_groups = (FlowMatchingSettings, TextLengthSettings, SD3Settings)
    defaults = {"image_interpolation_mode": "bilinear"}
    pipeline = "StableDiffusion3Pipeline"
    denoiser = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2", "text_encoder_3")
    optional_text_encoders = text_encoders[2:]
    trainable_text_encoders = text_encoders[:2]
    long_text_encoder = "text_encoder_3"
    codec_options = {"shifts": True}
    supports = (_ControlNet, _InpaintingControlNet, _FineTuning, JointAttentionLora)

    @classmethod
    def distillation(cls, base: BaseModel) -> Distillation | None:
        return Distillation("stabilityai/stable-diffusion-3.5-large", 4, 0.0) if base.is_named("turbo") else None

    def make_objective(self) -> FlowMatching:
        on_latent = self.settings(SD3Settings).precondition_outputs
        return FlowMatching(self.base.scheduler_config, self.settings(FlowMatchingSettings), loss_on_latent=on_latent)

    @cached_property
    def _transformer_config(self) -> dict[str, Any]:
        return self.base.config_of("transformer")

    @property
    def size_multiple(self) -> int:
        return max(8, self.codec.scale * self._transformer_config["patch_size"])

    def text_options(self) -> tuple[object, ...]:
        return (self.text_length, self._transformer_config["joint_attention_dim"])

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        clip, pooled = self.encode_with_both_clips(models, captions, device)
        length, width = self.text_length, self._transformer_config["joint_attention_dim"]
        if "text_encoder_3" in self.encoder_models:
            t5 = models["text_encoder_3"](self.token_ids("text_encoder_3", captions, device))[0].to(clip.dtype)
        else:
            t5 = clip.new_zeros(len(captions), length, width)
        return {
            "tokens": torch.cat([pad(clip, (0, width - clip.shape[-1])), t5], dim=1),
            "pooled": torch.cat(pooled, dim=-1),
        }

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        return {"prompt_embeds": text["tokens"], "pooled_prompt_embeds": text["pooled"]}

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        return models["transformer"](**_arguments(inputs), **extra)[0]

    def pipeline_options(self) -> dict[str, Any]:
        return {"text_encoder_3": None, "tokenizer_3": None}


def _arguments(inputs: Inputs) -> dict[str, Any]:
    """Return the arguments that the transformer and a ControlNet both take."""
    text = inputs.encodings["caption"]
    return {
        "hidden_states": inputs.noisy,
        "timestep": inputs.timesteps,
        "encoder_hidden_states": text["tokens"],
        "pooled_projections": text["pooled"],
        "return_dict": False,
    }
