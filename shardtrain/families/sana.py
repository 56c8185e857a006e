"""The family of Sana and Sana 1.5."""

import inspect
from typing import Any

import torch
from diffusers import SanaControlNetModel, SanaPipeline

from shardtrain.config.groups.families import FlowMatchingSettings, TextLengthSettings
from shardtrain.data.encodings.batching import Encoding
from shardtrain.distributed.device import send
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Inputs
from shardtrain.families.base.objectives import FlowMatching
from shardtrain.families.base.support import (
    DREAMBOOTH_DEFAULTS,
    FineTuningSupport,
    LatentControlNetSupport,
    LoraSupport,
)
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.utils.errors import ShardtrainError

# What the pipeline puts before a prompt, but not before a negative prompt.
_INSTRUCTION = "\n".join(inspect.signature(SanaPipeline.__call__).parameters["complex_human_instruction"].default)
# As the stock class has by default.
_CONTROLNET_LAYERS = 7


class _DeterministicCodec(VaeCodec):
    """The codec of an `AutoencoderDC`, which gives the latents themselves and not their distribution."""

    @property
    def stages(self) -> int:
        return len(self.vae_config["encoder_block_out_channels"])

    def encode(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        return {"mean": models["vae"].encode((2 * pixels - 1).to(self.dtype)).latent}

    def latents(self, encoding: Encoding, draws: Draws, purpose: str = "latent") -> torch.Tensor:
        return self.normalized(encoding["mean"].float())


class _ControlNet(LatentControlNetSupport):
    model_class = SanaControlNetModel
    pipeline = "SanaControlNetPipeline"

    def new(self, denoiser: Any) -> Any:
        taken = inspect.signature(SanaControlNetModel).parameters
        shared = {key: value for key, value in denoiser.config.items() if key in taken}
        # The transformer's first block takes no residual.
        layers = min(_CONTROLNET_LAYERS, denoiser.config.num_layers - 1)
        controlnet = SanaControlNetModel(**shared | {"num_layers": layers})
        self.check(controlnet, denoiser)
        return controlnet

    def check(self, controlnet: Any, denoiser: Any) -> None:
        if (scale := denoiser.config.timestep_scale) != 1:
            raise ShardtrainError(f"{self.pipeline} would pass over the transformer's timestep_scale of {scale}")
        self.check_width(controlnet.input_block.in_features, denoiser.proj_out.in_features)

    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        arguments = _arguments(inputs, inputs.timesteps) | {"controlnet_cond": self.latents(conditioning, draws)}
        return {"controlnet_block_samples": controlnet(**arguments)[0]}


class _FineTuning(FineTuningSupport):
    defaults = {**DREAMBOOTH_DEFAULTS, "output_dir": "sana-dreambooth"}


class _Lora(LoraSupport):
    defaults = {**DREAMBOOTH_DEFAULTS, "output_dir": "sana-dreambooth-lora"}
    denoiser_layers = ("to_q", "to_k", "to_v")


class Sana(TextToImage):
    name = "sana"
    pipeline = "SanaPipeline"
    settings_groups = (FlowMatchingSettings, TextLengthSettings)
    refuses = ("train_text_encoder", "dynamic_shift")
    defaults = {
        **{"max_sequence_length": 300, "weighting_scheme": "none"},
        **{"upcast_vae": True, "image_interpolation_mode": "bilinear"},
    }
    denoiser = "transformer"
    text_encoders = ("text_encoder",)
    long_text_encoder = "text_encoder"
    supports = (_ControlNet, _FineTuning, _Lora)
    codec_class = _DeterministicCodec

    def make_objective(self) -> FlowMatching:
        return FlowMatching(self.base.scheduler_config, self.settings(FlowMatchingSettings))

    def storage_dtype(self, name: str) -> torch.dtype:
        overflows = name == "text_encoder" and self.dtype == torch.float16
        return torch.bfloat16 if overflows else super().storage_dtype(name)

    def loading_dtypes(self) -> dict[str, torch.dtype]:
        return super().loading_dtypes() | {name: self.storage_dtype(name) for name in self.encoder_models}

    def text_options(self) -> tuple[object, ...]:
        return (self.text_length, _INSTRUCTION)

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        tokenizer = self.tokenizers["tokenizer"]
        # Caption dropout must train what guidance will compare with, which has no instruction.
        texts = [caption and _INSTRUCTION + caption.lower().strip() for caption in captions]
        length = len(tokenizer.encode(_INSTRUCTION)) + self.text_length - 2
        tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True, padding_side="right")
        ids, mask = (send(torch.tensor(rows), device) for rows in (tokens.input_ids, tokens.attention_mask))
        states = models["text_encoder"](ids, attention_mask=mask, use_cache=False)[0]

        def without_instruction(rows: torch.Tensor) -> torch.Tensor:
            return torch.cat([rows[:, :1], rows[:, length - self.text_length + 1 :]], dim=1)

        return {"tokens": without_instruction(states), "mask": without_instruction(mask)}

    @property
    def takes_embeddings(self) -> bool:
        # `encode_text` would give a negative prompt the instruction, so the pipeline must encode that itself.
        return not self._config.validation_negative_prompt

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        return {"prompt_embeds": text["tokens"], "prompt_attention_mask": text["mask"]}

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        transformer = models["transformer"]
        return transformer(**_arguments(inputs, inputs.timesteps * transformer.config.timestep_scale), **extra)[0]

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        # With binning, the pipeline would sample at the nearest of its own sizes, and then resize.
        as_trained = {"use_resolution_binning": False} | ({} if prompt else {"complex_human_instruction": None})
        return super().call_arguments(prompt, width, height) | as_trained


def _arguments(inputs: Inputs, timesteps: torch.Tensor) -> dict[str, Any]:
    """Return the arguments that the transformer and a ControlNet both take."""
    text = inputs.encodings["caption"]
    return {
        "hidden_states": inputs.noisy,
        "timestep": timesteps,
        "encoder_hidden_states": text["tokens"],
        "encoder_attention_mask": text["mask"],
        "return_dict": False,
    }
