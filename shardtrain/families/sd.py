"""The family of Stable Diffusion 1.x and 2.x."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import ControlNetModel

from shardtrain.config.groups.families import DiffusionSettings, KohyaSettings
from shardtrain.data.encodings.batching import Encoding
from shardtrain.families.base.controls import Concatenation, Inpainting
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Distillation, Inputs
from shardtrain.families.base.ip_adapter import IpAdapterSupport
from shardtrain.families.base.objectives import Diffusion
from shardtrain.families.base.support import ControlNetSupport, FineTuningSupport, LoraSupport, TextualInversionSupport
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.utils.errors import ShardtrainError

# One stage for each of the VAE's, so that the conditioning image comes down to the latents' size.
_CONDITIONING_CHANNELS = (16, 32, 96, 256)


class UNetControlNet(ControlNetSupport):
    model_class = ControlNetModel

    @property
    def embedding_channels(self) -> tuple[int, ...]:
        return _CONDITIONING_CHANNELS[: self.family.codec.stages]

    def new(self, denoiser: Any) -> Any:
        return ControlNetModel.from_unet(
            denoiser, conditioning_embedding_out_channels=self.embedding_channels, load_weights_from_unet=False
        )

    def check(self, controlnet: Any, denoiser: Any) -> None:
        for key in ("block_out_channels", "cross_attention_dim", "layers_per_block", "addition_embed_type"):
            own, wanted = (
                list(v) if isinstance(v, tuple) else v for v in (controlnet.config[key], denoiser.config[key])
            )
            if own != wanted:
                raise ShardtrainError(f"it was made for another model: its {key} is {own}, and the UNet's is {wanted}")

    def control_arguments(self, controlnet: Any, inputs: Inputs, pixels: torch.Tensor) -> dict[str, Any]:
        """Return the arguments that hold the conditioning image, and its mode if the ControlNet has any."""
        return {"controlnet_cond": pixels}

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        own = self.control_arguments(controlnet, inputs, conditioning["raw"].to(self.family.dtype))
        down, middle = controlnet(inputs.noisy, inputs.timesteps, **own, **self.family.conditions(inputs))
        return {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}


class UNetLora(LoraSupport):
    settings_groups = (KohyaSettings,)
    denoiser_layers = ("to_q", "to_k", "to_v", "to_out.0")
    prefixes: ClassVar[Mapping[str, str]] = {"unet": "lora_unet", "text_encoder": "lora_te"}

    def kohya_prefixes(self) -> Mapping[str, str] | None:
        return self.prefixes if self.settings(KohyaSettings).output_kohya_format else None


class _ControlNet(UNetControlNet):
    pipeline = "StableDiffusionControlNetPipeline"
    defaults = {"image_interpolation_mode": "bilinear"}


class _FineTuning(FineTuningSupport):
    defaults = {"validation_epochs": 5}


class UNetInpainting(Inpainting):
    pipeline = "StableDiffusionInpaintPipeline"


class InstructPix2Pix(Concatenation):
    pipeline = "StableDiffusionInstructPix2PixPipeline"
    pipeline_argument = "image"
    guides_against_picture = True
    # Those of diffusers' train_instruct_pix2pix.py.
    defaults = {
        **{"resolution": 256, "train_batch_size": 16, "num_train_epochs": 100, "adam_weight_decay": 1e-2},
        **{"validation_epochs": 1, "validation_inference_steps": 20, "output_dir": "instruct-pix2pix-model"},
    }

    def channels(self, inputs: Inputs, draws: Draws) -> list[torch.Tensor]:
        # Its pipelines do not scale these latents.
        return [inputs.unless_dropped(inputs.encodings["conditioning"]["mean"])]


class StableDiffusion(TextToImage):
    name = "sd"
    settings_groups = (DiffusionSettings,)
    pipeline = "StableDiffusionPipeline"
    related_pipelines: ClassVar[tuple[str, ...]] = ("StableDiffusionImg2ImgPipeline",)
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    trainable_text_encoders: ClassVar[tuple[str, ...]] = text_encoders
    supports: ClassVar[tuple[type, ...]] = (
        _ControlNet,
        _FineTuning,
        UNetLora,
        TextualInversionSupport,
        IpAdapterSupport,
    )
    controls: ClassVar[tuple[type, ...]] = (UNetInpainting, InstructPix2Pix)
    input_layer = "conv_in"
    turbo_teacher: ClassVar[str] = "stabilityai/stable-diffusion-2-1"

    @classmethod
    def distillation(cls, base: BaseModel) -> Distillation | None:
        if base.scheduler_config.get("_class_name") == "LCMScheduler":
            return Distillation("the model that it was distilled from", 4, 1.0)
        return Distillation(cls.turbo_teacher, 4, 0.0) if base.is_named("turbo") else None

    def make_objective(self) -> Diffusion:
        return Diffusion(self.base.scheduler_config, self.settings(DiffusionSettings))

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        return {"tokens": models["text_encoder"](self.token_ids("text_encoder", captions, device))[0]}

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        return {"prompt_embeds": text["tokens"]}

    def conditions(self, inputs: Inputs) -> dict[str, Any]:
        """Return the arguments that the UNet and a ControlNet both take."""
        return {"encoder_hidden_states": inputs.encodings["caption"]["tokens"], "return_dict": False}

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        return models["unet"](inputs.noisy, inputs.timesteps, **self.conditions(inputs) | extra)[0]

    def pipeline_options(self) -> dict[str, Any]:
        return {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
