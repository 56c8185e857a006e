"""What the loop needs to know of a kind of model. docs/families.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import diffusers
import torch

from shardtrain.config.schema import TrainConfig
from shardtrain.data.encodings import Encoding
from shardtrain.families.base_model import BaseModel
from shardtrain.families.draws import Draws
from shardtrain.families.objectives import Objective
from shardtrain.runtime.device import DTYPES, send
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.sharding.building import Blueprint

Models = Mapping[str, Any]

# What every family with a VAE and captions honours.
TEXT_TO_IMAGE_SETTINGS = (
    "pretrained_vae_model_name_or_path",
    "upcast_vae",
    "tokenizer_name",
    "single_file_config",
    "caption_column",
    "default_caption",
    "proportion_empty_prompts",
    "validation_prompt",
    "train_text_encoder",
    "instance_prompt",
    "with_prior_preservation",
)

# For the cells whose example script in diffusers is a DreamBooth one.
DREAMBOOTH_DEFAULTS = {
    "train_batch_size": 4,
    "num_train_epochs": 1,
    "adam_weight_decay": 1e-4,
    "validation_epochs": 50,
}


class Inputs(NamedTuple):
    """One call of the denoiser. Latents and embeddings are in the compute dtype; the rest keeps its precision."""

    noisy: torch.Tensor
    timesteps: torch.Tensor
    text: Encoding
    geometry: torch.Tensor
    # The ControlNet's input, when one is being trained.
    control: torch.Tensor | None


class Family(ABC):
    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]
    # The settings that only some families honour, and this one does.
    settings: ClassVar[tuple[str, ...]]
    pipeline: ClassVar[str]
    # Other values of `_class_name` in model_index.json that have the same components.
    related_pipelines: ClassVar[tuple[str, ...]] = ()
    denoiser: ClassVar[str] = "unet"
    # Each has a tokenizer, named like it.
    text_encoders: ClassVar[tuple[str, ...]] = ()
    trainable_text_encoders: ClassVar[tuple[str, ...]] = ()
    lora_layers: ClassVar[tuple[str, ...]] = ()
    kohya_prefixes: ClassVar[Mapping[str, str]] = {}
    controlnet: ClassVar[str] = ""
    controlnet_pipeline: ClassVar[str] = ""
    # The pipeline's argument for the conditioning image.
    control_argument: ClassVar[str] = "image"
    # Whether the ControlNet takes the conditioning image's latents, not its pixels.
    encodes_conditioning: ClassVar[bool] = False

    def __init__(self, config: TrainConfig, base: BaseModel) -> None:
        self.config = config
        self.base = base
        self.dtype = DTYPES[config.mixed_precision]
        self.scheduler_config = dict(base.scheduler_config)
        if config.prediction_type:
            self.scheduler_config["prediction_type"] = config.prediction_type
        self.objective = self.make_objective()
        self.vae_config = base.components["vae"].config() if "vae" in base.components else {}
        # SD3 is also published without its T5.
        self.encoders = [name for name in ("vae", *self.text_encoders) if name in base.components]
        self.tokenizers = {
            tokenizer_of(name): base.tokenizer(tokenizer_of(name)) for name in self.encoders if name != "vae"
        }

    @classmethod
    def defaults(cls, method: str) -> dict[str, Any]:
        """Where diffusers' script for this family and method differs from the method's own defaults."""
        return {}

    @abstractmethod
    def make_objective(self) -> Objective: ...

    @abstractmethod
    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        """The embeddings that the stock pipeline would make."""

    @abstractmethod
    def predict(self, models: Models, inputs: Inputs) -> torch.Tensor:
        """Call the denoiser, and the ControlNet if `inputs` has a control, as the stock pipeline would."""

    def blueprint(self, name: str) -> Blueprint:
        return self.base.blueprint(name)

    def new_controlnet(self, denoiser: Any) -> Any:
        """The architecture of a ControlNet for `denoiser`. Its weights are filled in by name."""
        raise ShardtrainError(f"diffusers has no ControlNet for {self.name}")

    def check_controlnet(self, controlnet: Any, denoiser: Any) -> None:  # noqa: B027 - most need no check
        """Refuse a pretrained ControlNet of a kind that `predict` cannot drive."""

    @property
    def vae_scale(self) -> int:
        return 2 ** (len(self.vae_config["block_out_channels"]) - 1) if self.vae_config else 1

    @property
    def size_multiple(self) -> int:
        """What the sides of an image must be multiples of."""
        return max(8, self.vae_scale)

    def storage_dtype(self, name: str) -> torch.dtype:
        """The dtype of a component's frozen weights."""
        overflows = self.dtype == torch.float16 and self.vae_config.get("force_upcast", True)
        return torch.float32 if name == "vae" and (overflows or self.config.upcast_vae) else self.dtype

    def token_ids(
        self, encoder: str, captions: list[str], device: torch.device, length: int | None = None
    ) -> torch.Tensor:
        tokenizer = self.tokenizers[tokenizer_of(encoder)]
        length = length or tokenizer.model_max_length
        return send(
            tokenizer(
                captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            ).input_ids,
            device,
        )

    def encode_pixels(self, models: Models, pixels: torch.Tensor) -> Encoding:
        """The distribution of latents for pixels from 0 to 1."""
        distribution = models["vae"].encode((2 * pixels - 1).to(self.storage_dtype("vae"))).latent_dist
        return {"mean": distribution.mean, "std": distribution.std}

    def sample_latents(self, models: Models, images: Encoding, draws: Draws, purpose: str) -> torch.Tensor:
        """In fp32, and not yet scaled."""
        distribution = self.encode_pixels(models, images["pixels"]) if "pixels" in images else images
        mean, std = distribution["mean"].float(), distribution["std"].float()
        return mean + std * draws.normal(purpose, mean.shape[1:])

    def clean_latents(self, models: Models, images: Encoding, draws: Draws) -> torch.Tensor:
        return self.scaled(self.sample_latents(models, images, draws, "latent"))

    def scaled(self, latents: torch.Tensor) -> torch.Tensor:
        """The inverse of what the stock pipeline does before it decodes."""
        return latents * self.vae_config.get("scaling_factor", 0.18215)

    def control_input(self, models: Models, conditioning: Encoding, draws: Draws) -> torch.Tensor:
        if self.encodes_conditioning:
            return self.scaled(self.sample_latents(models, conditioning, draws, "control latent"))
        return conditioning["pixels"]

    def make_pipeline(self, models: Models, tokenizers: Mapping[str, Any]) -> Any:
        """The stock pipeline around the given models."""
        pipeline_class = getattr(diffusers, self.controlnet_pipeline if "controlnet" in models else self.pipeline)
        scheduler = self.base.component_class("scheduler").from_config(self.scheduler_config)
        pipeline = pipeline_class(**{**self.pipeline_options(), **models, **tokenizers}, scheduler=scheduler)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def pipeline_options(self) -> dict[str, Any]:
        """The pipeline constructor's other arguments."""
        return {}

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        """The arguments of a pipeline call that makes one image."""
        return {"prompt": prompt, "width": width, "height": height}


def tokenizer_of(encoder: str) -> str:
    return encoder.replace("text_encoder", "tokenizer")
