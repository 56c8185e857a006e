"""The device's part of a pass, and what a loss is written with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn.functional import adaptive_avg_pool2d

from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import CAPTION, IMAGE, MASK, REFERENCE
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.family import Family, Inputs
from shardtrain.families.base.objectives import Noised
from shardtrain.utils.errors import ShardtrainError

# Where a batch keeps the samples that an on-policy update has made.
ROLLOUT = "rollout"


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
    _predict: Callable[[str, Inputs, Draws], torch.Tensor]

    def encode(self, field: str = IMAGE) -> torch.Tensor:
        """Return the normalised latents of a picture field, in fp32."""
        return self.family.clean_latents(self.batch.encodings, field, self.draws)

    @cached_property
    def _shape(self) -> torch.Size:
        """The shape of the latents, which is that of their encoding's first part."""
        encoding = self.batch.encodings[IMAGE]
        return encoding.get("mean", next(iter(encoding.values()))).shape

    def timesteps(self) -> Sequence[float]:
        """Return all timesteps, noisiest first, as sampling spaces them."""
        return self.family.objective.timesteps(self._shape[2:].numel())

    def noise(
        self,
        latents: torch.Tensor,
        name: str = "",
        timesteps: Sequence[float] | None = None,
        noise: torch.Tensor | None = None,
    ) -> Noised:
        """Noise latents as the family's training does, or else to one of `timesteps`, with any given `noise`.

        Calls with the same `name` have the same draws.
        """
        objective, draws = self.family.objective, self.draws.named(name) if name else self.draws
        return objective.noised_at(latents, draws, timesteps, noise) if timesteps else objective.noised(latents, draws)

    def pure_noise(self, timestep: float, name: str = "") -> Noised:
        """Return the noise that a pipeline starts from."""
        noised = self.noise(torch.zeros(self._shape, device=self.draws.device), name, [timestep])
        return noised._replace(noisy=noised.noisy / noised.sigma)

    def rollout(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the latents that this update has sampled, and their advantages. A trace has zeros for both."""
        if made := self.batch.encodings.get(ROLLOUT):
            return made["latents"], made["advantages"]
        return torch.zeros(self._shape, device=self.draws.device), torch.zeros_like(self.batch.loss_weights)

    def repeated(self, times: int) -> "Context":
        """Return the context of this batch so many times over, with the same draws, for one pass over them all."""

        def tiled(value: Any) -> Any:
            return value * times if isinstance(value, list) else torch.cat([value] * times)

        # A list has an entry for each sample, unless it has a batch for each reference.
        encodings = {
            name: {
                part: [*map(tiled, value)] if name == REFERENCE else tiled(value) for part, value in encoding.items()
            }
            for name, encoding in self.batch.encodings.items()
        }
        batch = DeviceBatch(encodings, tiled(self.batch.geometry), tiled(self.batch.loss_weights) / times)
        return replace(self, batch=batch, draws=self.draws.repeated(times))

    def inputs(self, noised: Noised, caption: str | None = None) -> Inputs:
        encodings = self.batch.encodings | ({CAPTION: self.batch.encodings[caption]} if caption else {})
        return Inputs(noised.noisy.to(self.family.dtype), noised.timesteps, encodings, self.batch.geometry)

    def denoise(self, role: str, noised: Noised, caption: str | None = None) -> torch.Tensor:
        """Return a role's prediction, in fp32. Only that of the role which the phase trains has a gradient.

        `caption` names a text field to take the caption's place.
        """
        family = self.family
        prediction = self._predict(
            role, family.controlled(self.inputs(noised, caption), self.draws), self.draws
        ).float()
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

    def absolute_errors(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Return each sample's mean absolute error, with no gradient."""
        return self.family.squared_errors(prediction.detach(), target.detach()).sqrt().flatten(1).mean(dim=1)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Average one value for each sample, with the weights that the data gives them."""
        weights = self.batch.loss_weights
        if values.shape != weights.shape:
            raise ValueError(f"a mean needs one value for each of {len(weights)} samples, not {list(values.shape)}")
        return (values * weights).sum()
