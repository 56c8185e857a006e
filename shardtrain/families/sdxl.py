"""The family of Stable Diffusion XL."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from diffusers import ControlNetUnionModel

from shardtrain.data.encodings.batching import Encoding
from shardtrain.distributed.device import send
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Inputs
from shardtrain.families.base.ip_adapter import IpAdapterSupport
from shardtrain.families.base.support import DREAMBOOTH_DEFAULTS, FineTuningSupport, TextualInversionSupport
from shardtrain.families.sd import InstructPix2Pix, StableDiffusion, UNetControlNet, UNetInpainting, UNetLora

# The default of the stock class.
_USUAL_MODES = 6


class _ControlNet(UNetControlNet):
    pipeline = "StableDiffusionXLControlNetPipeline"


class _Union(_ControlNet):
    flag = "control_modes"
    model_class = ControlNetUnionModel
    pipeline = "StableDiffusionXLControlNetUnionPipeline"
    pipeline_argument = "control_image"

    @classmethod
    def mode_count(cls, controlnet_config: Mapping[str, Any]) -> int:
        return controlnet_config.get("num_control_type", _USUAL_MODES)

    def new(self, denoiser: Any) -> Any:
        taken, width = (
            inspect.signature(ControlNetUnionModel.__init__).parameters,
            denoiser.config.block_out_channels[0],
        )
        return ControlNetUnionModel(
            **{key: value for key, value in denoiser.config.items() if key in taken},
            conditioning_embedding_out_channels=self.embedding_channels,
            num_control_type=len(self._config.control_modes),
            num_trans_channel=width,
            num_proj_channel=width,
        )

    def borrow(self, controlnet: Any, denoiser: Any) -> None:
        for layer in controlnet.transformer_layes:
            layer.attn.register_forward_pre_hook(_keep_samples_apart, with_kwargs=True)

    def control_arguments(self, controlnet: Any, inputs: Inputs, pixels: torch.Tensor) -> dict[str, Any]:
        modes = inputs.encodings["control_mode"]["raw"]
        is_mode = modes[:, None] == torch.arange(controlnet.config.num_control_type, device=modes.device)
        return {"controlnet_cond": [pixels], "control_type": is_mode.to(pixels.dtype), "control_type_idx": [modes]}


def _keep_samples_apart(attention: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Mask an attention layer that takes the batch for its sequence, so that no sample depends on the others."""
    others = ~torch.eye(len(arguments[0]), dtype=torch.bool, device=arguments[0].device)
    return arguments, keywords | {"attn_mask": others}


class _Inpainting(UNetInpainting):
    pipeline = "StableDiffusionXLInpaintPipeline"

    def channels(self, inputs: Inputs, draws: Draws) -> list[torch.Tensor]:
        # The pipeline heeds a VAE's mean and deviation only when it decodes.
        return [self.hole(inputs), self.masked_latents(inputs, draws, replace(self.family.codec, standardizes=False))]

    def call_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # At its default, the pipeline starts from the picture, with what is in the hole.
        return arguments | {"strength": 1.0}

    @contextmanager
    def sampling(self, pipeline: Any) -> Iterator[None]:
        """Keep the pipeline from casting the VAE to fp32, and then down to the UNet's dtype."""
        before = pipeline.vae.config.force_upcast
        pipeline.vae.register_to_config(force_upcast=False)
        try:
            yield
        finally:
            pipeline.vae.register_to_config(force_upcast=before)


class _InstructPix2Pix(InstructPix2Pix):
    pipeline = "StableDiffusionXLInstructPix2PixPipeline"
    defaults = {**InstructPix2Pix.defaults, "validation_epochs": None}


class _FineTuning(FineTuningSupport):
    defaults = {"resolution": 1024, "output_dir": "sdxl-model-finetuned"}


class _Lora(UNetLora):
    defaults = {"resolution": 1024, **DREAMBOOTH_DEFAULTS}
    prefixes = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    pipeline = "StableDiffusionXLPipeline"
    related_pipelines = ()
    text_encoders = ("text_encoder", "text_encoder_2")
    trainable_text_encoders = text_encoders
    supports = (_ControlNet, _Union, _FineTuning, _Lora, TextualInversionSupport, IpAdapterSupport)
    controls = (_Inpainting, _InstructPix2Pix)
    codec_options = {"standardizes": True}
    turbo_teacher = "stabilityai/stable-diffusion-xl-base-1.0"

    def text_options(self) -> tuple[object, ...]:
        return (self.pipeline_options()["force_zeros_for_empty_prompt"],)

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        tokens, pooled = self.encode_with_both_clips(models, captions, device)
        text = {"tokens": tokens, "pooled": pooled[1]}
        if all(captions) or not self.pipeline_options()["force_zeros_for_empty_prompt"]:
            return text
        # Caption dropout must train what guidance will compare with, and the stock pipeline compares with zeros.
        kept = send(torch.tensor([bool(caption) for caption in captions]), device)
        return {"tokens": tokens * kept[:, None, None], "pooled": pooled[1] * kept[:, None]}

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        return {"prompt_embeds": text["tokens"], "pooled_prompt_embeds": text["pooled"]}

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        # The pipeline encodes an empty text that it is given, where training has zeros. A space has the same tokens.
        return {
            name: " " if value == "" else value for name, value in super().call_arguments(prompt, width, height).items()
        }

    def conditions(self, inputs: Inputs) -> dict[str, Any]:
        added = {"text_embeds": inputs.encodings["caption"]["pooled"], "time_ids": inputs.geometry}
        return {**super().conditions(inputs), "added_cond_kwargs": added}

    def pipeline_options(self) -> dict[str, Any]:
        zeros = self.base.index.get("force_zeros_for_empty_prompt", True)
        return {"force_zeros_for_empty_prompt": zeros, "add_watermarker": False}
