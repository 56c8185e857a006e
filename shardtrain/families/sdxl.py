"""Stable Diffusion XL."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from shardtrain.data.encodings import Encoding
from shardtrain.families.family import DREAMBOOTH_DEFAULTS, Family, Inputs, Models
from shardtrain.families.sd import StableDiffusion
from shardtrain.runtime.device import send


def encode_with_both_clips(
    family: Family, models: Models, captions: list[str], device: torch.device
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The last but one hidden states of the two encoders side by side, and the first output of each."""
    outputs = [
        models[name](family.token_ids(name, captions, device), output_hidden_states=True)
        for name in ("text_encoder", "text_encoder_2")
    ]
    return torch.cat([output.hidden_states[-2] for output in outputs], dim=-1), [output[0] for output in outputs]


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    pipeline = "StableDiffusionXLPipeline"
    related_pipelines = ()
    text_encoders = ("text_encoder", "text_encoder_2")
    trainable_text_encoders = text_encoders
    kohya_prefixes: ClassVar[Mapping[str, str]] = {
        "unet": "lora_unet",
        "text_encoder": "lora_te1",
        "text_encoder_2": "lora_te2",
    }
    controlnet_pipeline = "StableDiffusionXLControlNetPipeline"

    @classmethod
    def defaults(cls, method: str) -> dict[str, Any]:
        by_method: dict[str, dict[str, Any]] = {
            "full": {"resolution": 1024, "output_dir": "sdxl-model-finetuned"},
            "lora": {"resolution": 1024, **DREAMBOOTH_DEFAULTS},
        }
        return by_method.get(method, {})

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        tokens, pooled = encode_with_both_clips(self, models, captions, device)
        text = {"tokens": tokens, "pooled": pooled[1]}
        if all(captions) or not self.pipeline_options()["force_zeros_for_empty_prompt"]:
            return text
        # Caption dropout must train what guidance will compare with, and the stock pipeline compares with zeros.
        kept = send(torch.tensor([bool(caption) for caption in captions]), device)
        return {"tokens": tokens * kept[:, None, None], "pooled": pooled[1] * kept[:, None]}

    def conditions(self, inputs: Inputs) -> dict[str, Any]:
        added = {"text_embeds": inputs.text["pooled"], "time_ids": inputs.geometry}
        return {**super().conditions(inputs), "added_cond_kwargs": added}

    def scaled(self, latents: torch.Tensor) -> torch.Tensor:
        statistics = [self.vae_config.get(key) for key in ("latents_mean", "latents_std")]
        if None not in statistics:
            mean, std = (send(torch.tensor(values).view(1, -1, 1, 1), latents.device) for values in statistics)
            latents = (latents - mean) / std
        return super().scaled(latents)

    def pipeline_options(self) -> dict[str, Any]:
        zeros = self.base.index.get("force_zeros_for_empty_prompt", True)
        return {"force_zeros_for_empty_prompt": zeros, "add_watermarker": False}
