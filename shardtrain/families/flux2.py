"""The families of Flux.2 and of Flux.2 klein, which differ in their text encoders and their guidance."""

from typing import Any, ClassVar

import torch
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from shardtrain.config.groups.families import FlowMatchingSettings, FluxSettings, HiddenLayerSettings
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import CAPTION, MOST_REFERENCES
from shardtrain.families.base.codecs import PATCH, VAE, VaeCodec, packed_together, unpacked
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Distillation, Inputs
from shardtrain.families.base.language_model import AttentionLora, DreamBoothFineTuning, LanguageModelFamily
from shardtrain.families.base.objectives import FlowMatching, Objective
from shardtrain.families.base.text_to_image import REFERENCE_SETTINGS, TEXT_SETTINGS
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.utils.errors import ShardtrainError

# References lie this far apart on the axis of time.
_REFERENCE_INTERVAL = 10


class _BatchNormCodec(VaeCodec):
    """The codec of a VAE that keeps its latents' statistics among its weights, for patches of 2x2.

    They are applied at once, so that stored encodings can be used after the VAE has left the device.
    """

    @property
    def scale(self) -> int:
        return super().scale * PATCH

    def encode(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        norm, raw = models[VAE].bn, super().encode(models, device, pixels)
        mean, std = (pixel_unshuffle(raw[part].float(), PATCH) for part in ("mean", "std"))
        offset, spread = (
            norm.running_mean.float()[:, None, None],
            (norm.running_var.float() + norm.eps).sqrt()[:, None, None],
        )
        return {"mean": ((mean - offset) / spread).to(self.dtype), "std": (std / spread).to(self.dtype)}

    def decode_one(self, models: Models, encoding: Encoding) -> torch.Tensor:
        return models[VAE].decode(pixel_shuffle(encoding["mean"][:1], PATCH)).sample


class _Lora(AttentionLora):
    # The single-stream blocks have their attention's and their MLP's projections in one layer.
    denoiser_layers = (*AttentionLora.denoiser_layers, "to_qkv_mlp_proj", "to_out")


class Flux2Klein(LanguageModelFamily):
    name = "flux2_klein"
    pipeline = "Flux2KleinPipeline"
    settings_groups = (*LanguageModelFamily.settings_groups, HiddenLayerSettings)
    honours = (*TEXT_SETTINGS, *REFERENCE_SETTINGS)
    most_references = MOST_REFERENCES
    supports = (DreamBoothFineTuning, _Lora)
    codec_class = _BatchNormCodec
    guides_in_one_batch = False
    usual_layers: ClassVar[tuple[int, ...]] = (9, 18, 27)

    @classmethod
    def distillation(cls, base: BaseModel) -> Distillation | None:
        return Distillation("the FLUX.2-klein-base of its size", 4, 1.0) if base.index.get("is_distilled") else None

    def make_objective(self) -> Objective:
        # The scheduler's own line. The pipeline's formula depends on its number of steps, and jumps at 4,300 tokens.
        return FlowMatching(self.base.scheduler_config, self._config.of(FlowMatchingSettings), patch=1)

    @property
    def size_multiple(self) -> int:
        return max(8, self.codec.scale)

    @property
    def _layers(self) -> tuple[int, ...]:
        return self._config.of(HiddenLayerSettings).text_encoder_out_layers or self.usual_layers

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
        text, guidance = inputs.encodings[CAPTION]["tokens"], self._config.of(FluxSettings).guidance_scale

        def positions(time: int, *sizes: int) -> torch.Tensor:
            """Number the points of a grid over time, height, width and the caption."""
            axes = [torch.full((1,), time, device=device), *(torch.arange(size, device=device) for size in sizes)]
            return torch.cartesian_prod(*axes).expand(count, -1, -1)

        grids = [positions(_REFERENCE_INTERVAL * number, *image.shape[2:], 1) for number, image in enumerate(images)]
        tokens = models["transformer"](
            hidden_states=packed_together(images, 1),
            timestep=inputs.timesteps / 1000,
            guidance=torch.full((count,), guidance, device=device) if self.takes_guidance else None,
            encoder_hidden_states=text,
            img_ids=torch.cat(grids, dim=1),
            txt_ids=positions(0, 1, 1, text.shape[1]),
            return_dict=False,
            **extra,
        )[0]
        return unpacked(tokens, inputs.noisy, 1)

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
