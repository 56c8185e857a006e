"""Stable Diffusion 1.x and 2.x."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import ControlNetModel

from shardtrain.data.encodings import Encoding
from shardtrain.families.family import TEXT_TO_IMAGE_SETTINGS, Family, Inputs, Models
from shardtrain.families.objectives import Diffusion, Objective
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.sharding.building import Blueprint

# One stage for each of the VAE's, so that the conditioning image comes down to the latents' size.
_CONDITIONING_CHANNELS = (16, 32, 96, 256)


class StableDiffusion(Family):
    name = "sd"
    methods = ("controlnet", "full", "lora", "textual_inversion")
    settings = (*TEXT_TO_IMAGE_SETTINGS, *Diffusion.settings, "output_kohya_format")
    pipeline = "StableDiffusionPipeline"
    related_pipelines: ClassVar[tuple[str, ...]] = ("StableDiffusionImg2ImgPipeline",)
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    trainable_text_encoders: ClassVar[tuple[str, ...]] = text_encoders
    lora_layers = ("to_q", "to_k", "to_v", "to_out.0")
    kohya_prefixes: ClassVar[Mapping[str, str]] = {"unet": "lora_unet", "text_encoder": "lora_te"}
    controlnet = "ControlNetModel"
    controlnet_pipeline = "StableDiffusionControlNetPipeline"

    @classmethod
    def defaults(cls, method: str) -> dict[str, Any]:
        by_method: dict[str, dict[str, Any]] = {
            "controlnet": {"image_interpolation_mode": "bilinear"},
            "full": {"validation_epochs": 5},
        }
        return by_method.get(method, {})

    def make_objective(self) -> Objective:
        return Diffusion(self.scheduler_config, self.config)

    def blueprint(self, name: str) -> Blueprint:
        blueprint = super().blueprint(name)
        if name == "unet" and (channels := blueprint.model.config.in_channels) != self.vae_config.get(
            "latent_channels", 4
        ):
            raise ShardtrainError(
                f"{self.base.root}: its UNet takes {channels} channels, more than the VAE's latents. "
                "Inpainting and other image-to-image models are not supported."
            )
        return blueprint

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        return {"tokens": models["text_encoder"](self.token_ids("text_encoder", captions, device))[0]}

    def conditions(self, inputs: Inputs) -> dict[str, Any]:
        """The arguments that the UNet and the ControlNet both take."""
        return {"encoder_hidden_states": inputs.text["tokens"], "return_dict": False}

    def predict(self, models: Models, inputs: Inputs) -> torch.Tensor:
        arguments = self.conditions(inputs)
        if inputs.control is not None:
            down, middle = models["controlnet"](
                inputs.noisy, inputs.timesteps, controlnet_cond=inputs.control, **arguments
            )
            arguments |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return models["unet"](inputs.noisy, inputs.timesteps, **arguments)[0]

    def new_controlnet(self, denoiser: Any) -> Any:
        channels = _CONDITIONING_CHANNELS[: len(self.vae_config["block_out_channels"])]
        return ControlNetModel.from_unet(
            denoiser, conditioning_embedding_out_channels=channels, load_weights_from_unet=False
        )

    def check_controlnet(self, controlnet: Any, denoiser: Any) -> None:
        for key in ("block_out_channels", "cross_attention_dim", "layers_per_block", "addition_embed_type"):
            own, wanted = controlnet.config[key], denoiser.config[key]
            if (list(own) if isinstance(own, tuple) else own) != (
                list(wanted) if isinstance(wanted, tuple) else wanted
            ):
                raise ShardtrainError(f"it was made for another model: its {key} is {own}, and the UNet's is {wanted}")

    def pipeline_options(self) -> dict[str, Any]:
        return {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
