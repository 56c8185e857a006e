"""The families of Flux.2 and of Flux.2 klein, which differ in their text encoders and their guidance."""

from typing import Any, ClassVar

import torch
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from shardtrain.config.groups.families import HiddenLayerSettings
from shardtrain.data.encodings.batching import Encoding
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Distillation, Inputs
from shardtrain.families.base.language_model import LanguageModelFamily
from shardtrain.families.base.support import DREAMBOOTH_DEFAULTS, FineTuningSupport, LoraSupport
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.utils.errors import ShardtrainError

_PATCH = 2
# References lie this far apart on the axis of time.
_REFERENCE_INTERVAL = 10


class _BatchNormCodec(VaeCodec):
    """The codec of a VAE that keeps its latents' statistics among its weights, for patches of 2x2.

    They are applied at once, so that stored encodings can be used after the VAE has left the device.
    """

    @property
    def scale(self) -> int:
        return super().scale * _PATCH

    def encode(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        raw, (offset, spread) = super().encode(models, device, pixels), self._statistics(models)
        mean, std = (pixel_unshuffle(raw[part].float(), _PATCH) for part in ("mean", "std"))
        return {"mean": ((mean - offset) / spread).to(self.dtype), "std": (std / spread).to(self.dtype)}

    def decode_one(self, models: Models, encoding: Encoding) -> torch.Tensor:
        offset, spread = self._statistics(models)
        return models["vae"].decode(pixel_shuffle(encoding["mean"][:1] * spread + offset, _PATCH).to(self.dtype)).sample

    @staticmethod
    def _statistics(models: Models) -> tuple[torch.Tensor, torch.Tensor]:
        norm = models["vae"].bn
        return norm.running_mean.float()[:, None, None], (norm.running_var.float() + norm.eps).sqrt()[:, None, None]


class _FineTuning(FineTuningSupport):
    defaults = DREAMBOOTH_DEFAULTS


class _Lora(LoraSupport):
    defaults = DREAMBOOTH_DEFAULTS
    # The single-stream blocks have their attention's and their MLP's projections in one layer.
    denoiser_layers = ("to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj", "to_out")


class Flux2Klein(LanguageModelFamily):
    name = "flux2_klein"
    pipeline = "Flux2KleinPipeline"
    settings_groups = (*LanguageModelFamily.settings_groups, HiddenLayerSettings)
    refuses = ("train_text_encoder", "validation_negative_prompt")
    most_references = 10  # As many as its authors allow.
    supports = (_FineTuning, _Lora)
    # The codec has made the patches. --dynamic_shift follows the scheduler's own line over their number: the pipeline's
    # formula depends on its number of steps, and jumps at 4,300 tokens.
    patch_size = 1
    codec_class = _BatchNormCodec
    guides_in_one_batch = False
    usual_layers: ClassVar[tuple[int, ...]] = (9, 18, 27)

    @classmethod
    def distillation(cls, base: BaseModel) -> Distillation | None:
        return Distillation("the FLUX.2-klein-base of its size", 4, 1.0) if base.index.get("is_distilled") else None

    @property
    def _layers(self) -> tuple[int, ...]:
        return self.settings(HiddenLayerSettings).text_encoder_out_layers or self.usual_layers

    def text_options(self) -> tuple[object, ...]:
        # The transformer reads the padding, whose side can change with the version of transformers.
        return (*super().text_options(), self._layers, self.plain_tokenizer("text_encoder").padding_side)

    def in_template(self, caption: str) -> str:
        return self.in_chat([{"role": "user", "content": caption}], add_generation_prompt=True, enable_thinking=False)

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        states = self.padded_states(models, captions, device)
        if max(self._layers) >= len(states):
            raise ShardtrainError(f"--text_encoder_out_layers {max(self._layers)}: the encoder has {len(states) - 1}")
        return {"tokens": torch.cat([states[layer] for layer in self._layers], dim=-1)}

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        images, count, device = self.with_references(inputs), len(inputs.noisy), inputs.noisy.device
        text = inputs.encodings["caption"]["tokens"]

        def positions(time: int, *sizes: int) -> torch.Tensor:
            """Number the points of a grid over time, height, width and the caption."""
            axes = [torch.full((1,), time, device=device), *(torch.arange(size, device=device) for size in sizes)]
            return torch.cartesian_prod(*axes).expand(count, -1, -1)

        grids = [positions(_REFERENCE_INTERVAL * number, *image.shape[2:], 1) for number, image in enumerate(images)]
        tokens = models["transformer"](
            hidden_states=self.pack_latents(*images),
            timestep=inputs.timesteps / 1000,
            guidance=torch.full((count,), self.guidance_scale, device=device) if self.takes_guidance else None,
            encoder_hidden_states=text,
            img_ids=torch.cat(grids, dim=1),
            txt_ids=positions(0, 1, 1, text.shape[1]),
            return_dict=False,
            **extra,
        )[0]
        return self.unpack_latents(tokens, inputs.noisy)

    def pipeline_options(self) -> dict[str, Any]:
        return {"is_distilled": True} if self.base.index.get("is_distilled") else {}

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        layers = {} if self._layers == self.usual_layers else {"text_encoder_out_layers": self._layers}
        return super().call_arguments(prompt, width, height) | layers


class Flux2(Flux2Klein):
    name = "flux2"
    pipeline = "Flux2Pipeline"
    takes_guidance = True
    usual_layers = (10, 20, 30)

    def in_template(self, caption: str) -> str:
        return self.in_chat(format_input([caption])[0], add_generation_prompt=False)

    def tokenize(self, texts: list[str], **options: Any) -> Any:
        # As the processor does: a template that begins with the first token does not get it twice.
        first = self.plain_tokenizer("text_encoder").bos_token
        return super().tokenize(texts, add_special_tokens=not (first and texts[0].startswith(first)), **options)
