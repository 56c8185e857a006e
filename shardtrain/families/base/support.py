"""Supports, each of which holds all that is particular to one family with one method.

Families and methods meet only here: neither imports the other.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, ClassVar

import torch

from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig
from shardtrain.data.conditions import (
    BLACK,
    MASKED_IMAGES,
    conditioning_field,
    guided_inpainting_fields,
    inpainting_fields,
    mode_field,
    with_dropout,
)
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import MASKED, Fields
from shardtrain.families.base.controls import Inpainting
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.family import IMAGES, Inputs
from shardtrain.utils.errors import ShardtrainError

# For the pairs whose example script in diffusers is a DreamBooth one.
DREAMBOOTH_DEFAULTS = {"train_batch_size": 4, "num_train_epochs": 1, "adam_weight_decay": 1e-4, "validation_epochs": 50}


class Support(Component):
    def __init__(self, family: Any, config: TrainConfig) -> None:
        self.family, self._config = family, config


class FineTuningSupport(Support):
    """Support for training the denoiser's own weights."""


class LoraSupport(Support):
    """Support for training low-rank adapters."""

    # The ends of the names of the layers that get adapters by default.
    denoiser_layers: ClassVar[tuple[str, ...]]
    text_encoder_layers: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj", "out_proj")
    # Whether `load_lora_weights` widens the base to fit. If not, a LoRA of a widened model is exported merged.
    loader_widens: ClassVar[bool] = False

    def loader_arguments(self) -> dict[str, Any]:
        """Return what `load_lora_weights` needs besides the file."""
        return {}

    def kohya_prefixes(self) -> Mapping[str, str] | None:
        """Return kohya's prefix for each component, if a file with its key names is wanted."""
        return None


class TextualInversionSupport(Support):
    """Support for teaching the trainable text encoders a new word."""

    def embedding_layer(self, text_encoder: Any) -> str:
        return next(name for name, _ in text_encoder.named_modules() if name.endswith("token_embedding"))

    def filename(self, component: str) -> str:
        return f"learned_embeds{component.removeprefix('text_encoder')}.safetensors"


class ControlNetSupport(Support, ABC):
    """Support for training a ControlNet, which by default reads the conditioning image's pixels."""

    # The ControlNet's name in a pipeline, its class, and the pipeline's class.
    component: ClassVar[str] = "controlnet"
    model_class: ClassVar[Any]
    pipeline: ClassVar[str]
    # The pipeline's argument for the conditioning image, and the encoder that it goes through, if any.
    pipeline_argument: ClassVar[str] = "image"
    encoder: ClassVar[str | None] = None
    # What else the pipeline is called with, for the ControlNet to act as it did in training.
    call_arguments: ClassVar[Mapping[str, Any]] = {}
    # The denoiser's attributes that the stock ControlNet runs as its own. They are neither trained nor saved.
    borrowed: ClassVar[tuple[str, ...]] = ()
    # A family may list several supports. This is the setting that asks for one after the first.
    flag: ClassVar[str | None] = None

    @classmethod
    def suits(cls, controlnet_config: Mapping[str, Any]) -> bool:
        """Say whether a pretrained ControlNet with this config is of its kind."""
        return True

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig) -> Fields:
        """Add what the ControlNet needs of each sample."""
        modes = [mode_field(config)] if config.control_modes else []
        return with_dropout((*fields, conditioning_field(config, cls.encoder, cls.pipeline_argument), *modes), config)

    @classmethod
    def mode_count(cls, controlnet_config: Mapping[str, Any]) -> int:
        """Count the modes of a pretrained ControlNet. Only a Union has any."""
        return 0

    def source_of(self, name: str) -> str:
        """Return the name of the denoiser's weight that a new ControlNet's starts from, if the shapes agree."""
        return name

    def borrow(self, controlnet: Any, denoiser: Any) -> None:
        """Give the ControlNet frozen copies. A module that two models shared could not be sharded with either."""
        for name in self.borrowed:
            setattr(controlnet, name, deepcopy(getattr(denoiser, name)))

    @staticmethod
    def check_width(width: int, transformer_width: int) -> None:
        if width != transformer_width:
            raise ShardtrainError(f"it is {width} wide, and the transformer is {transformer_width}")

    @abstractmethod
    def new(self, denoiser: Any) -> Any:
        """Build the architecture of a ControlNet for `denoiser`. Its weights are filled in by name."""

    @abstractmethod
    def check(self, controlnet: Any, denoiser: Any) -> None:
        """Refuse a pretrained ControlNet of a kind that `residuals` cannot drive."""

    @abstractmethod
    def residuals(self, controlnet: Any, inputs: Inputs, conditioning: Encoding, draws: Draws) -> dict[str, Any]:
        """Call the ControlNet as the stock pipeline would, and return the arguments that it adds to the denoiser's."""


class LatentControlNetSupport(ControlNetSupport):
    """Support for a ControlNet that reads the conditioning image's latents."""

    pipeline_argument = "control_image"
    encoder = IMAGES

    def latents(self, conditioning: Encoding, draws: Draws) -> torch.Tensor:
        return self.family.codec.latents(conditioning, draws, "control latent").to(self.family.dtype)


class InpaintingControlNetSupport(LatentControlNetSupport):
    """Support for a ControlNet that reads the latents of the image with a black hole, and then 1 where that is kept."""

    flag = "inpaint"
    # Whether it reads a conditioning image too. The hole is then grey.
    is_guided: ClassVar[bool] = False

    def __init__(self, family: Any, config: TrainConfig) -> None:
        super().__init__(family, config)
        family.encoders |= family.further_vae_encoders(MASKED_IMAGES)

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig) -> Fields:
        if cls.is_guided:
            return with_dropout((*fields, *guided_inpainting_fields(config, IMAGES)), config)
        return with_dropout((*fields, *inpainting_fields(config, ("control_image", "control_mask"), BLACK)), config)

    def kept_part(self, inputs: Inputs) -> torch.Tensor:
        return (1 - Inpainting.hole(inputs)).to(self.family.dtype)

    def masked_image(self, inputs: Inputs, draws: Draws) -> torch.Tensor:
        return torch.cat([self.latents(inputs.encodings[MASKED], draws), self.kept_part(inputs)], dim=1)
