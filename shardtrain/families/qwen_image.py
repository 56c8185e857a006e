"""The family of Qwen-Image."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from diffusers import QwenImageControlNetModel, QwenImagePipeline
from torch.nn.utils.rnn import pad_sequence

from shardtrain.data.encodings.batching import Encoding
from shardtrain.distributed.device import send
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Inputs
from shardtrain.families.base.language_model import LanguageModelFamily
from shardtrain.families.base.support import InpaintingControlNetSupport, LatentControlNetSupport

# As in diffusers' `QwenImageControlNetModel.from_transformer`.
_CONTROLNET_LAYERS = 5


class _OneFrameCodec(VaeCodec):
    """The codec of a video VAE, given clips of one frame."""

    @property
    def stages(self) -> int:
        return len(self.vae_config["temperal_downsample"]) + 1

    def encode(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        return {part: value[:, :, 0] for part, value in super().encode(models, device, pixels[:, :, None]).items()}

    def decode_one(self, models: Models, encoding: Encoding) -> torch.Tensor:
        return models["vae"].decode(encoding["mean"][:1, :, None]).sample


class _ControlNet(LatentControlNetSupport):
    model_class = QwenImageControlNetModel
    pipeline = "QwenImageControlNetPipeline"
    mask_channels = 0

    @classmethod
    def suits(cls, controlnet_config: Mapping[str, Any]) -> bool:
        return controlnet_config.get("extra_condition_channels", 0) == cls.mask_channels

    def new(self, denoiser: Any) -> Any:
        sizes = ("patch_size", "in_channels", "out_channels", "attention_head_dim", "num_attention_heads")
        shared = {key: denoiser.config[key] for key in (*sizes, "joint_attention_dim", "axes_dims_rope")}
        layers = min(_CONTROLNET_LAYERS, denoiser.config.num_layers)
        return QwenImageControlNetModel(**shared, num_layers=layers, extra_condition_channels=self.mask_channels)

    def check(self, controlnet: Any, denoiser: Any) -> None:
        self.check_width(controlnet.inner_dim, denoiser.inner_dim)

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        tokens = self.family.pack_latents(self.latents(conditioning, draws))
        return {"controlnet_block_samples": controlnet(controlnet_cond=tokens, **self.family.arguments(inputs))}


class _InpaintingControlNet(InpaintingControlNetSupport, _ControlNet):
    pipeline = "QwenImageControlNetInpaintPipeline"
    # One for each position in a token.
    mask_channels = 4

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        tokens = self.family.pack_latents(self.masked_image(inputs, draws))
        return {"controlnet_block_samples": controlnet(controlnet_cond=tokens, **self.family.arguments(inputs))}


class QwenImage(LanguageModelFamily):
    name = "qwen_image"
    pipeline = "QwenImagePipeline"
    supports = (_ControlNet, _InpaintingControlNet, *LanguageModelFamily.supports)
    codec_class = _OneFrameCodec
    codec_options = {"standardizes": True}
    padding_mask = "encoder_hidden_states_mask"
    guidance_argument = "true_cfg_scale"
    guides_in_one_batch = False
    negative_prompt = " "  # With none at all, the pipeline would not guide.

    @cached_property
    def _stock(self) -> Any:
        """A pipeline with no models, which is there for its template."""
        return QwenImagePipeline(None, None, None, None, None)

    @property
    def dropped_tokens(self) -> int:
        return self._stock.prompt_template_encode_start_idx

    def in_template(self, caption: str) -> str:
        return self._stock.prompt_template_encode.format(caption)

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        return {"tokens": self.unpadded_states(models, captions, device, layer=-1)}

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        tokens = torch.stack(text["tokens"])
        return {"prompt_embeds": tokens, "prompt_embeds_mask": tokens.new_ones(tokens.shape[:2], dtype=torch.long)}

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        return self.unpack_latents(models["transformer"](**self.arguments(inputs), **extra)[0], inputs.noisy)

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        """Return the arguments that the transformer and a ControlNet both take."""
        images, texts = self.with_references(inputs), inputs.encodings["caption"]["tokens"]
        shapes = [(1, *(side // self.patch_size for side in image.shape[2:])) for image in images]
        lengths, mask = [len(text) for text in texts], None
        if len(set(lengths)) > 1:
            mask = send(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None], inputs.noisy.device)
        return {
            "hidden_states": self.pack_latents(*images),
            "timestep": inputs.timesteps / 1000,
            "encoder_hidden_states": pad_sequence(texts, batch_first=True),
            "encoder_hidden_states_mask": mask,
            "img_shapes": [shapes] * len(texts),
            "return_dict": False,
        }
