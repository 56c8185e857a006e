"""The family of Flux.1."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from diffusers import FluxControlNetModel

from shardtrain.config.groups.families import (
    FlowMatchingSettings,
    FluxControlNetSettings,
    FluxSettings,
    TextLengthSettings,
)
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import CAPTION
from shardtrain.families.base.codecs import PATCH, VaeCodec, packed, packed_together, unpacked
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import IMAGES, Distillation, Inputs
from shardtrain.families.base.objectives import FlowMatching, Objective
from shardtrain.families.base.support import (
    DREAMBOOTH_DEFAULTS,
    ControlNetSupport,
    FineTuningSupport,
    LoraSupport,
    Support,
)
from shardtrain.families.base.text_to_image import MOST_TOKENS, TEXT_SETTINGS, TextLimit, TextToImage
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.families.sd3 import JOINT_ATTENTION_LAYERS
from shardtrain.utils.errors import ShardtrainError

_SAMPLING_GUIDANCE = 3.5


class _ControlNet(ControlNetSupport):
    settings_groups = (FluxControlNetSettings,)
    defaults = {"max_sequence_length": 512}
    model_class = FluxControlNetModel
    pipeline = "FluxControlNetPipeline"
    pipeline_argument = "control_image"
    encoder = IMAGES

    def new(self, denoiser: Any) -> Any:
        settings = self._config.of(FluxControlNetSettings)
        layers = {"num_layers": settings.num_double_layers, "num_single_layers": settings.num_single_layers}
        shared = {key: value for key, value in denoiser.config.items() if key[0] != "_" and key != "out_channels"}
        return FluxControlNetModel.from_config(shared | layers)

    def check(self, controlnet: Any, denoiser: Any) -> None:
        if controlnet.union or controlnet.input_hint_block is not None:
            raise ShardtrainError("union ControlNets, and those that take pixels instead of latents, are not supported")
        self.check_width(controlnet.inner_dim, denoiser.inner_dim)

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        latents = self.family.codec.latents(conditioning, draws, "control latent").to(self.family.dtype)
        double, single = controlnet(controlnet_cond=packed(latents), **self.family.arguments(controlnet, inputs))
        return {"controlnet_block_samples": double, "controlnet_single_block_samples": single}


class _FineTuning(FineTuningSupport):
    defaults = {**DREAMBOOTH_DEFAULTS, "weighting_scheme": "none", "output_dir": "flux-dreambooth"}


class _Lora(LoraSupport):
    defaults = {**_FineTuning.defaults, "max_sequence_length": 512, "output_dir": "flux-dreambooth-lora"}
    denoiser_layers = (
        *JOINT_ATTENTION_LAYERS,
        "ff.net.0.proj",
        "ff.net.2",
        "ff_context.net.0.proj",
        "ff_context.net.2",
    )


class Flux(TextToImage):
    name = "flux"
    honours: ClassVar[tuple[str, ...]] = (*TEXT_SETTINGS, "train_text_encoder")
    settings_groups = (FlowMatchingSettings, TextLengthSettings, FluxSettings)
    pipeline = "FluxPipeline"
    denoiser = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2")
    trainable_text_encoders = text_encoders[:1]
    supports: ClassVar[tuple[type[Support], ...]] = (_ControlNet, _FineTuning, _Lora)
    guides_in_one_batch = False

    @classmethod
    def distillation(cls, base: BaseModel) -> Distillation | None:
        is_schnell = not (
            base.config_of(cls.denoiser)["guidance_embeds"] or base.scheduler_config.get("use_dynamic_shifting")
        )
        return Distillation("black-forest-labs/FLUX.1-dev", 4, 0.0) if is_schnell else None

    def make_objective(self) -> Objective:
        return FlowMatching(self.base.scheduler_config, self._config.of(FlowMatchingSettings))

    def make_codec(self) -> VaeCodec:
        return replace(super().make_codec(), shifts=True)

    @property
    def _t5_length(self) -> int:
        return self._config.of(TextLengthSettings).max_sequence_length

    @property
    def size_multiple(self) -> int:
        return max(8, self.codec.scale * PATCH)

    def text_limit(self, encoder: str) -> TextLimit:
        is_t5 = encoder == "text_encoder_2"
        return TextLimit(self._t5_length, MOST_TOKENS) if is_t5 else super().text_limit(encoder)

    def text_options(self) -> tuple[object, ...]:
        return (self._t5_length,)

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        return {
            "tokens": models["text_encoder_2"](self.token_ids("text_encoder_2", captions, device))[0],
            "pooled": models["text_encoder"](self.token_ids("text_encoder", captions, device)).pooler_output,
        }

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        return {"prompt_embeds": text["tokens"], "pooled_prompt_embeds": text["pooled"]}

    def arguments(self, model: Any, inputs: Inputs) -> dict[str, Any]:
        """Return the arguments that the transformer and a ControlNet both take."""
        images, device, text = self.with_references(inputs), inputs.noisy.device, inputs.encodings[CAPTION]

        def positions(number: int, image: torch.Tensor) -> torch.Tensor:
            spans = [(number, number + 1), *((0, side // PATCH) for side in image.shape[2:])]
            return torch.cartesian_prod(*(torch.arange(*span, dtype=torch.float32, device=device) for span in spans))

        guidance = torch.full((len(inputs.noisy),), self._config.of(FluxSettings).guidance_scale, device=device)
        return {
            "hidden_states": packed_together(images),
            "timestep": inputs.timesteps / 1000,
            "guidance": guidance if model.config.guidance_embeds else None,
            "encoder_hidden_states": text["tokens"],
            "pooled_projections": text["pooled"],
            "img_ids": torch.cat([positions(number, image) for number, image in enumerate(images)]),
            "txt_ids": torch.zeros(text["tokens"].shape[1], 3, device=device),
            "return_dict": False,
        }

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        transformer = models["transformer"]
        return unpacked(transformer(**self.arguments(transformer, inputs), **extra)[0], inputs.noisy)

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        # FluxControlNetPipeline's own default is 7, which is too strong for the distilled models.
        usual = {"guidance_scale": _SAMPLING_GUIDANCE, "max_sequence_length": self._t5_length}
        return usual | super().call_arguments(prompt, width, height)
