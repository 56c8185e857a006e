"""The family of Qwen-Image."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from diffusers import QwenImageControlNetModel, QwenImagePipeline
from torch.nn.utils.rnn import pad_sequence

from shardtrain.data.encodings.batching import Encoding, listed
from shardtrain.data.fields import CAPTION
from shardtrain.distributed.device import send
from shardtrain.families.base.codecs import PATCH, VAE, VaeCodec, packed, packed_together, unpacked
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import IMAGES, Inputs
from shardtrain.families.base.language_model import AttentionLora, DreamBoothFineTuning, LanguageModelFamily
from shardtrain.families.base.support import ControlNetSupport, Support
from shardtrain.utils.errors import ShardtrainError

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
        return models[VAE].decode(encoding["mean"][:1, :, None]).sample


class _ControlNet(ControlNetSupport):
    model_class = QwenImageControlNetModel
    pipeline = "QwenImageControlNetPipeline"
    pipeline_argument = "control_image"
    encoder = IMAGES

    def new(self, denoiser: Any) -> Any:
        sizes = ("patch_size", "in_channels", "out_channels", "attention_head_dim", "num_attention_heads")
        shared = {key: denoiser.config[key] for key in (*sizes, "joint_attention_dim", "axes_dims_rope")}
        return QwenImageControlNetModel(**shared, num_layers=min(_CONTROLNET_LAYERS, denoiser.config.num_layers))

    def check(self, controlnet: Any, denoiser: Any) -> None:
        if controlnet.config.extra_condition_channels:
            raise ShardtrainError("inpainting ControlNets are not supported")
        self.check_width(controlnet.inner_dim, denoiser.inner_dim)

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        latents = self.family.codec.latents(conditioning, draws, "control latent").to(self.family.dtype)
        residuals = controlnet(controlnet_cond=packed(latents), **self.family.arguments(inputs))
        return {"controlnet_block_samples": residuals}


class QwenImage(LanguageModelFamily):
    name = "qwen_image"
    pipeline = "QwenImagePipeline"
    supports: ClassVar[tuple[type[Support], ...]] = (_ControlNet, DreamBoothFineTuning, AttentionLora)
    codec_class = _OneFrameCodec
    collate_text = staticmethod(listed)
    padding_mask = "encoder_hidden_states_mask"
    guidance_argument = "true_cfg_scale"
    guides_in_one_batch = False

    @cached_property
    def _stock(self) -> Any:
        """Return a pipeline with no models, which is there for its template."""
        return QwenImagePipeline(None, None, None, None, None)

    @property
    def dropped_tokens(self) -> int:
        return self._stock.prompt_template_encode_start_idx

    def make_codec(self) -> VaeCodec:
        return replace(super().make_codec(), standardizes=True)

    def in_template(self, caption: str) -> str:
        return self._stock.prompt_template_encode.format(caption)

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        return {"tokens": self.unpadded_states(models, captions, device, layer=-1)}

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        tokens = torch.stack(text["tokens"])
        return {"prompt_embeds": tokens, "prompt_embeds_mask": tokens.new_ones(tokens.shape[:2], dtype=torch.long)}

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        return unpacked(models["transformer"](**self.arguments(inputs), **extra)[0], inputs.noisy)

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        # With no negative prompt at all, the pipeline would not guide.
        return {"negative_prompt": " "} | super().call_arguments(prompt, width, height)

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        """Return the arguments that the transformer and a ControlNet both take."""
        images, texts = self.with_references(inputs), inputs.encodings[CAPTION]["tokens"]
        lengths, mask = [len(text) for text in texts], None
        if len(set(lengths)) > 1:
            mask = send(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None], inputs.noisy.device)
        return {
            "hidden_states": packed_together(images),
            "timestep": inputs.timesteps / 1000,
            "encoder_hidden_states": pad_sequence(texts, batch_first=True),
            "encoder_hidden_states_mask": mask,
            "img_shapes": [[(1, image.shape[2] // PATCH, image.shape[3] // PATCH) for image in images]] * len(texts),
            "return_dict": False,
        }
