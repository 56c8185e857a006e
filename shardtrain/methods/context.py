"""The device's part of a pass, and what a loss is written with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import adaptive_avg_pool2d

from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import IMAGE, MASK
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.family import Family, Inputs
from shardtrain.families.base.objectives import Noised
from shardtrain.utils.errors import ShardtrainError


class Loss(NamedTuple):
    value: torch.Tensor
    # Other scalars to log. They are averaged over an update's passes and ranks, as the loss is.
    metrics: Mapping[str, torch.Tensor] = {}


class DeviceBatch(NamedTuple):
    """A batch after its encoders, on the device."""

    encodings: dict[str, Encoding]
    geometry: torch.Tensor
    loss_weights: torch.Tensor


@dataclass(frozen=True)
class Context:
    """One micro-batch, and the models that may be run on it.

    A CUDA graph replays a loss, so all that differs between batches must come from `batch` and `draws`.
    """

    family: Family
    batch: DeviceBatch
    draws: Draws
    _predict: Callable[[str, Inputs], torch.Tensor]

    def encode(self, field: str = IMAGE) -> torch.Tensor:
        """Return the normalised latents of a picture field, in fp32."""
        purpose = "latent" if field == IMAGE else f"{field} latent"
        return self.family.codec.latents(self.batch.encodings[field], self.draws, purpose)

    def noise(self, latents: torch.Tensor, name: str = "") -> Noised:
        """Noise latents as the family's training does. Calls with the same `name` draw the same noise and timesteps."""
        return self.family.objective.noised(latents, self.draws.named(name) if name else self.draws)

    def inputs(self, noised: Noised) -> Inputs:
        return Inputs(noised.noisy.to(self.family.dtype), noised.timesteps, self.batch.encodings, self.batch.geometry)

    def denoise(self, role: str, noised: Noised) -> torch.Tensor:
        """Return a role's prediction, in fp32. Only that of the role which the phase trains has a gradient."""
        family, prediction = self.family, self._predict(role, self.inputs(noised)).float()
        if prediction.shape != noised.target.shape:
            raise ShardtrainError(
                f"{family.base.root}: its {family.denoiser} predicts a shape of {list(prediction.shape[1:])} for "
                f"latents of {list(noised.target.shape[1:])}, so there is no loss to take"
            )
        return prediction

    def clean_estimate(self, prediction: torch.Tensor, noised: Noised) -> torch.Tensor:
        """Return the clean latents that a prediction implies."""
        return self.family.objective.clean_estimate(prediction, noised)

    def errors(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Return each sample's mean squared error, under its mask if it has one."""
        errors, encodings = self.family.squared_errors(prediction, target), self.batch.encodings
        if MASK in encodings:
            # A video's mask holds for all of its frames.
            mask = adaptive_avg_pool2d(encodings[MASK]["raw"], (errors.shape[-2], errors.shape[-1]))
            errors = errors * mask.view(len(mask), *[1] * (errors.ndim - 3), *mask.shape[2:])
        return errors.flatten(1).mean(dim=1)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Average one value for each sample, with the weights that the data gives them."""
        weights = self.batch.loss_weights
        if values.shape != weights.shape:
            raise ValueError(f"a mean needs one value for each of {len(weights)} samples, not {list(values.shape)}")
        return (values * weights).sum()
