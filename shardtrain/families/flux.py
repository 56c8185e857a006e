"""The families of Flux.1 and of Kontext, which has a reference image's tokens after the image's own."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import FluxControlNetModel
from torch.nn.functional import pixel_unshuffle

from shardtrain.config.groups.families import (
    FlowMatchingSettings,
    FluxControlNetSettings,
    FluxSettings,
    TextLengthSettings,
)
from shardtrain.config.schema import TrainConfig
from shardtrain.data.encodings.batching import Encoding
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.families.base.controls import Concatenation, Inpainting
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Distillation, Inputs
from shardtrain.families.base.objectives import FlowMatching
from shardtrain.families.base.support import DREAMBOOTH_DEFAULTS, FineTuningSupport, LatentControlNetSupport
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.families.sd3 import JointAttentionLora
from shardtrain.utils.errors import ShardtrainError

_SAMPLING_GUIDANCE = 3.5


class _ControlNet(LatentControlNetSupport):
    settings_groups = (FluxControlNetSettings,)
    defaults = {"max_sequence_length": 512}
    model_class = FluxControlNetModel
    pipeline = "FluxControlNetPipeline"

    @classmethod
    def suits(cls, controlnet_config: Mapping[str, Any]) -> bool:
        return not controlnet_config.get("num_mode")

    def new(self, denoiser: Any) -> Any:
        settings = self.settings(FluxControlNetSettings)
        layers = {"num_layers": settings.num_double_layers, "num_single_layers": settings.num_single_layers}
        layers |= {"num_mode": len(self._config.control_modes)} if self._config.control_modes else {}
        shared = {key: value for key, value in denoiser.config.items() if key[0] != "_" and key != "out_channels"}
        return FluxControlNetModel.from_config(shared | layers)

    def check(self, controlnet: Any, denoiser: Any) -> None:
        if controlnet.input_hint_block is not None:
            raise ShardtrainError("those that take pixels instead of latents are not supported")
        self.check_width(controlnet.inner_dim, denoiser.inner_dim)

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        tokens = self.family.pack_latents(self.latents(conditioning, draws))
        modes = inputs.encodings["control_mode"]["raw"][:, None] if controlnet.union else None
        arguments = self.family.arguments(controlnet, inputs)
        double, single = controlnet(controlnet_cond=tokens, controlnet_mode=modes, **arguments)
        return {"controlnet_block_samples": double, "controlnet_single_block_samples": single}


class _Union(_ControlNet):
    flag = "control_modes"

    @classmethod
    def mode_count(cls, controlnet_config: Mapping[str, Any]) -> int:
        return controlnet_config.get("num_mode") or 0

    @classmethod
    def suits(cls, controlnet_config: Mapping[str, Any]) -> bool:
        return cls.mode_count(controlnet_config) > 0


class _Fill(Inpainting):
    pipeline = "FluxFillPipeline"
    defaults = {"guidance_scale": 30.0, "max_sequence_length": 512}

    @classmethod
    def added_channels(cls, codec: VaeCodec) -> int:
        return codec.channels + codec.scale**2

    def channels(self, inputs: Inputs, draws: Draws) -> list[torch.Tensor]:
        codec = self.family.codec
        cells = pixel_unshuffle(inputs.encodings["inpaint_mask"]["raw"], codec.scale)
        return [self.masked_latents(inputs, draws, codec), cells]


class _Control(Concatenation):
    pipeline = "FluxControlPipeline"
    # Those of diffusers' train_control_flux.py.
    defaults = {
        **_Fill.defaults,
        **{"resolution": 1024, "center_crop": True, "learning_rate": 5e-6, "adam_weight_decay": 1e-2},
        **{"num_validation_images": 1, "validation_epochs": None, "output_dir": "flux-control"},
    }


class _FineTuning(FineTuningSupport):
    defaults = {**DREAMBOOTH_DEFAULTS, "weighting_scheme": "none", "output_dir": "flux-dreambooth"}


class _Lora(JointAttentionLora):
    defaults = {**_FineTuning.defaults, "max_sequence_length": 512, "output_dir": "flux-dreambooth-lora"}
    loader_widens = True
    denoiser_layers = (
        *JointAttentionLora.denoiser_layers,
        *("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2"),
    )


class Flux(TextToImage):
    name = "flux"
    refuses = ("validation_negative_prompt",)
    settings_groups = (FlowMatchingSettings, TextLengthSettings, FluxSettings)
    pipeline = "FluxPipeline"
    denoiser = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2")
    trainable_text_encoders = text_encoders[:1]
    supports: ClassVar[tuple[type, ...]] = (_ControlNet, _Union, _FineTuning, _Lora)
    controls: ClassVar[tuple[type, ...]] = (_Fill, _Control)
    input_layer = "x_embedder"
    long_text_encoder = "text_encoder_2"
    codec_options = {"shifts": True}
    patch_size = 2
    guides_in_one_batch = False

    def __init__(self, config: TrainConfig, base: BaseModel, seed: int) -> None:
        super().__init__(config, base, seed)
        self.takes_guidance = base.config_of(self.denoiser)["guidance_embeds"]
        self.guidance_scale = self.settings(FluxSettings).guidance_scale

    @classmethod
    def distillation(cls, base: BaseModel) -> Distillation | None:
        is_dev = base.config_of(cls.denoiser)["guidance_embeds"] or base.scheduler_config.get("use_dynamic_shifting")
        return None if is_dev else Distillation("black-forest-labs/FLUX.1-dev", 4, 0.0)

    def make_objective(self) -> FlowMatching:
        return FlowMatching(self.base.scheduler_config, self.settings(FlowMatchingSettings))

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        return {
            "tokens": models["text_encoder_2"](self.token_ids("text_encoder_2", captions, device))[0],
            "pooled": models["text_encoder"](self.token_ids("text_encoder", captions, device)).pooler_output,
        }

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        return {"prompt_embeds": text["tokens"], "pooled_prompt_embeds": text["pooled"]}

    def arguments(self, model: Any, inputs: Inputs) -> dict[str, Any]:
        """Return the arguments that the transformer and a ControlNet both take."""
        images, device, text = self.with_references(inputs), inputs.noisy.device, inputs.encodings["caption"]

        def positions(number: int, image: torch.Tensor) -> torch.Tensor:
            spans = [(number, number + 1), *((0, side // self.patch_size) for side in image.shape[2:])]
            return torch.cartesian_prod(*(torch.arange(*span, dtype=torch.float32, device=device) for span in spans))

        guidance = torch.full((len(inputs.noisy),), self.guidance_scale, device=device)
        return {
            "hidden_states": self.pack_latents(*images),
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
        return self.unpack_latents(transformer(**self.arguments(transformer, inputs), **extra)[0], inputs.noisy)

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        # FluxControlNetPipeline's own default is 7, which is too strong for the distilled models.
        guidance = self.guidance_scale if self.control else _SAMPLING_GUIDANCE
        return {"guidance_scale": guidance} | super().call_arguments(prompt, width, height)


class FluxKontext(Flux):
    name = "flux_kontext"
    pipeline = "FluxKontextPipeline"
    supports = (_FineTuning, _Lora)
    controls = ()
    defaults = {"max_sequence_length": 512}
    most_references, needs_references = 1, True

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        # The pipeline would otherwise scale the sample and its reference to a megapixel, whatever they were trained at.
        return super().call_arguments(prompt, width, height) | {"max_area": width * height, "_auto_resize": False}
