"""The family of Stable Diffusion XL."""

from typing import Any

import torch

from shardtrain.data.encodings.batching import Encoding
from shardtrain.distributed.device import send
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Inputs
from shardtrain.families.base.support import DREAMBOOTH_DEFAULTS, FineTuningSupport, TextualInversionSupport
from shardtrain.families.sd import StableDiffusion, UNetControlNet, UNetLora


class _ControlNet(UNetControlNet):
    pipeline = "StableDiffusionXLControlNetPipeline"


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
    supports = (_ControlNet, _FineTuning, _Lora, TextualInversionSupport)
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
