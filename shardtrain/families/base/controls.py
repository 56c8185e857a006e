"""Controls: conditions that a denoiser takes as further channels of its input."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch.nn.functional import interpolate

from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig
from shardtrain.data.conditions import (
    EDITING_HEADERS,
    conditioning_field,
    inpainting_fields,
    with_dropout,
    with_dropout_of_both,
    with_usual_headers,
)
from shardtrain.data.fields import CONDITIONING, HOLE, MASKED, Fields
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.family import IMAGES, Inputs
from shardtrain.utils.errors import ShardtrainError


class Control(Component, ABC):
    """One kind of such a condition, for one family. A model that lacks its channels is widened with zeros."""

    # The setting that asks for it, what a message calls it, and the stock pipeline that takes it.
    flag: ClassVar[str]
    title: ClassVar[str]
    pipeline: ClassVar[str]

    def __init__(self, family: Any, config: TrainConfig) -> None:
        self.family, self._config = family, config

    @classmethod
    @abstractmethod
    def added_channels(cls, codec: VaeCodec) -> int:
        """Count the channels that follow those of the noisy latents."""

    @abstractmethod
    def data_fields(self, fields: Fields, config: TrainConfig) -> Fields:
        """Add what it needs of each sample of a source with these settings."""

    @abstractmethod
    def channels(self, inputs: Inputs, draws: Draws) -> list[torch.Tensor]:
        """Return those channels as the stock pipeline makes them, in its order and at the latents' size."""

    def call_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Fit the family's arguments to this pipeline."""
        return arguments

    def sampling(self, pipeline: Any) -> AbstractContextManager[object]:
        """Keep this pipeline from changing the run's own models, for a block."""
        return nullcontext()


class Inpainting(Control):
    """A mask at the latents' size, and then the latents of the image with a grey hole."""

    flag = "inpaint"
    title = "an inpainting model"

    @classmethod
    def added_channels(cls, codec: VaeCodec) -> int:
        return 1 + codec.channels

    def data_fields(self, fields: Fields, config: TrainConfig) -> Fields:
        return with_dropout((*fields, *inpainting_fields(config)), config)

    def channels(self, inputs: Inputs, draws: Draws) -> list[torch.Tensor]:
        return [self.hole(inputs), self.masked_latents(inputs, draws, self.family.codec)]

    @staticmethod
    def hole(inputs: Inputs) -> torch.Tensor:
        """Return the mask at the latents' size, with 1 in the hole. The pipelines take one pixel of each cell."""
        return interpolate(inputs.encodings[HOLE]["raw"].float(), inputs.noisy.shape[2:])

    @staticmethod
    def masked_latents(inputs: Inputs, draws: Draws, codec: VaeCodec) -> torch.Tensor:
        return codec.latents(inputs.encodings[MASKED], draws, "masked latent")


class Concatenation(Control):
    """The latents of the conditioning image."""

    flag = "concat_conditioning"
    title = "a model that takes a conditioning image"
    pipeline_argument: ClassVar[str] = "control_image"
    # Whether the pipeline guides against the caption and against the picture, which it then replaces by zeros.
    guides_against_picture: ClassVar[bool] = False

    @classmethod
    def added_channels(cls, codec: VaeCodec) -> int:
        return codec.channels

    def data_fields(self, fields: Fields, config: TrainConfig) -> Fields:
        fields = with_usual_headers(
            (*fields, conditioning_field(config, IMAGES, self.pipeline_argument)), EDITING_HEADERS
        )
        return (with_dropout_of_both if self.guides_against_picture else with_dropout)(fields, config)

    def channels(self, inputs: Inputs, draws: Draws) -> list[torch.Tensor]:
        return [self.family.codec.latents(inputs.encodings[CONDITIONING], draws, "control latent")]


def chosen_control(
    widths: Mapping[type[Control], int], plain: int, found: int, given: Mapping[str, Any], model: object
) -> type[Control] | None:
    """Decide by the channels that the denoiser takes, or else by the flags. `widths` has those of each control."""
    asked: Sequence[type[Control]] = [control for control in widths if given.get(control.flag)]
    if asked[1:]:
        raise ShardtrainError(f"give only one of --{asked[0].flag} and --{asked[1].flag}: no stock pipeline takes both")
    if found == plain:
        return next(iter(asked), None)
    own = next((control for control, width in widths.items() if width == found), None)
    if own is None:
        known = "".join(f", {width} for --{control.flag}" for control, width in widths.items())
        raise ShardtrainError(f"{model} takes {found} channels, and the stock pipelines give {plain}{known}")
    if asked and asked[0] is not own:
        raise ShardtrainError(f"--{asked[0].flag}: {model} takes {found} channels, so it is {own.title}")
    if given.get(own.flag) is False:
        raise ShardtrainError(f"--{own.flag} is off, but {model} takes {found} channels, so it is {own.title}")
    return own
