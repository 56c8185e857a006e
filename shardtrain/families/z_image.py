"""The family of Z-Image."""

import re
from typing import Any

import torch
from diffusers import ZImageControlNetModel
from torch.nn.functional import pad

from shardtrain.data.encodings.batching import Encoding
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Distillation, Inputs
from shardtrain.families.base.language_model import LanguageModelFamily
from shardtrain.families.base.support import InpaintingControlNetSupport, LatentControlNetSupport
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.utils.errors import ShardtrainError

# The published ControlNets have a block for every fifth of the transformer's.
_CONTROL_EVERY = 5
_SIZES = ("all_patch_size", "all_f_patch_size", "dim", "n_refiner_layers", "n_heads", "n_kv_heads")
_NORMS = ("norm_eps", "qk_norm")


class _ControlNet(LatentControlNetSupport):
    model_class = ZImageControlNetModel
    pipeline = "ZImageControlNetPipeline"
    borrowed = (
        *("t_scale", "t_embedder", "all_x_embedder", "cap_embedder", "rope_embedder"),
        *("noise_refiner", "context_refiner", "x_pad_token", "cap_pad_token"),
    )
    # It is trained at full strength, and the pipeline's default is 0.75.
    call_arguments = {"controlnet_conditioning_scale": 1.0}

    def new(self, denoiser: Any) -> Any:
        config = denoiser.config
        places = list(range(0, config.n_layers, _CONTROL_EVERY))
        shared = {key: config[key] for key in (*_SIZES, *_NORMS)}
        return ZImageControlNetModel(
            control_layers_places=places, control_in_dim=self.width(config.in_channels), **shared
        )

    @staticmethod
    def width(channels: int) -> int:
        """Count the channels of its input, given those of the latents."""
        return channels

    def source_of(self, name: str) -> str:
        name = re.sub(r"^control_layers\.(\d+)", lambda match: f"layers.{int(match[1]) * _CONTROL_EVERY}", name)
        return name.removeprefix("control_")

    def check(self, controlnet: Any, denoiser: Any) -> None:
        self.check_width(controlnet.config.dim, denoiser.config.dim)
        if (last := max(controlnet.config.control_layers_places)) >= denoiser.config.n_layers:
            raise ShardtrainError(f"it controls block {last}, and the transformer has {denoiser.config.n_layers}")

    def borrow(self, controlnet: Any, denoiser: Any) -> None:
        super().borrow(controlnet, denoiser)
        controlnet.gradient_checkpointing = False  # Its forward pass reads this, and its constructor does not set it.

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        latents = self.family.latent_mode(conditioning["mean"])
        # A ControlNet that can also inpaint gets zeros for the mask and the masked image.
        spare = controlnet.config.control_in_dim - latents.shape[1]
        control = pad(latents, (0, 0, 0, 0, 0, spare))[:, :, None]
        return {"controlnet_block_samples": controlnet(*_arguments(inputs), control)}


class _InpaintingControlNet(InpaintingControlNetSupport, _ControlNet):
    pipeline = "ZImageControlNetInpaintPipeline"
    is_guided = True

    @staticmethod
    def width(channels: int) -> int:
        return 2 * channels + 1

    def check(self, controlnet: Any, denoiser: Any) -> None:
        super().check(controlnet, denoiser)
        if (found := controlnet.config.control_in_dim) != (needed := self.width(denoiser.config.in_channels)):
            raise ShardtrainError(f"it takes {found} channels, and --inpaint needs one that takes {needed}")

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        guide, masked = (self.family.latent_mode(each["mean"]) for each in (conditioning, inputs.encodings["masked"]))
        control = torch.cat([guide, self.kept_part(inputs), masked], dim=1)[:, :, None]
        return {"controlnet_block_samples": controlnet(*_arguments(inputs), control)}


class ZImage(LanguageModelFamily):
    name = "z_image"
    pipeline = "ZImagePipeline"
    supports = (_ControlNet, _InpaintingControlNet, *LanguageModelFamily.supports)
    codec_options = {"shifts": True}
    padding_mask = "attention_mask"

    @classmethod
    def distillation(cls, base: BaseModel) -> Distillation | None:
        # The two published models' configs differ only in this, which is 6 for the other.
        return Distillation("Tongyi-MAI/Z-Image", 8, 0.0) if base.scheduler_config.get("shift") == 3 else None

    def usual_guidance(self) -> float:
        """Add 1, since the pipeline counts its guidance from 0."""
        return (super().usual_guidance() or 0) + 1

    def in_template(self, caption: str) -> str:
        return self.in_chat([{"role": "user", "content": caption}], add_generation_prompt=True, enable_thinking=True)

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        return {"tokens": self.unpadded_states(models, captions, device, layer=-2)}

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        # Its time runs from noise to the image, so its velocity points the other way.
        return -torch.stack(models["transformer"](*_arguments(inputs), return_dict=False, **extra)[0])[:, :, 0]


def _arguments(inputs: Inputs) -> tuple[Any, ...]:
    """Return the arguments that the transformer and a ControlNet both begin with."""
    return list(inputs.noisy[:, :, None]), 1 - inputs.timesteps / 1000, inputs.encodings["caption"]["tokens"]
