"""Objectives, which say how clean latents are noised, and what the denoiser should predict."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_loss_weighting_for_sd3

from shardtrain.config.groups.families import DiffusionSettings, FlowMatchingSettings
from shardtrain.families.base.draws import Draws
from shardtrain.utils.errors import ShardtrainError

_SCHEDULE_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "prediction_type",
    "rescale_betas_zero_snr",
)


class Noised(NamedTuple):
    noisy: torch.Tensor
    timesteps: torch.Tensor
    target: torch.Tensor
    loss_weights: torch.Tensor
    # The factors of the clean latents and of the noise, shaped to broadcast over them.
    signal: torch.Tensor
    sigma: torch.Tensor


class Objective(ABC):
    # The config of a scheduler that samples what is trained.
    scheduler_config: dict[str, Any]

    @abstractmethod
    def noised(self, clean: torch.Tensor, draws: Draws) -> Noised:
        """Noise latents as ordinary training does."""

    def noised_at(
        self, clean: torch.Tensor, draws: Draws, timesteps: Sequence[float], noise: torch.Tensor | None = None
    ) -> Noised:
        """Noise each sample to one of these timesteps, with plain noise or with the given."""

        def draw(draws: Draws) -> tuple[torch.Tensor, ...]:
            places = draws.each("timestep", lambda generator: torch.randint(len(timesteps), (), generator=generator))
            return self._levels(torch.tensor(timesteps)[places])

        chosen, *levels = draws.on_host(draw)
        signal, sigma = (_per_sample(level, clean) for level in levels)
        noise = draws.normal("noise", clean.shape[1:]) if noise is None else noise
        target, weights = self._target(clean, noise, signal, sigma), torch.ones_like(levels[0])
        return Noised(signal * clean + sigma * noise, chosen, target, weights, signal, sigma)

    @abstractmethod
    def clean_estimate(self, prediction: torch.Tensor, noised: Noised) -> torch.Tensor: ...

    @abstractmethod
    def timesteps(self, positions: int) -> Sequence[float]:
        """Return all timesteps, noisiest first, as sampling spaces them for latents with so many positions."""

    @abstractmethod
    def few_step_scheduler(self, steps: int, positions: int) -> tuple[str, dict[str, Any]]:
        """Return the class and the arguments of a stock scheduler that noises each clean estimate afresh."""

    @abstractmethod
    def _levels(self, timesteps: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the timesteps as the denoiser takes them, and the factors of the signal and of the noise."""

    @abstractmethod
    def _target(self, clean: Any, noise: Any, signal: Any, sigma: Any) -> torch.Tensor: ...


class Diffusion(Objective):
    """Epsilon or v-prediction, on a discrete noise schedule."""

    def __init__(self, scheduler_config: dict[str, Any], settings: DiffusionSettings) -> None:
        if settings.prediction_type:
            scheduler_config = {**scheduler_config, "prediction_type": settings.prediction_type}
        self.scheduler_config = scheduler_config
        scheduler = DDPMScheduler.from_config(scheduler_config)
        name, prediction = scheduler_config.get("_class_name", ""), scheduler.config.prediction_type
        if prediction not in ("epsilon", "v_prediction") or name.startswith(("EDM", "FlowMatch")):
            raise ShardtrainError(
                f'the base model\'s {name} with prediction_type "{prediction}" is not supported: '
                "this family trains epsilon or v_prediction on a DDPM noise schedule"
            )
        self._predicts_velocity = prediction == "v_prediction"
        self._signal_variance: torch.Tensor = scheduler.alphas_cumprod
        self._settings, self._schedule = settings, scheduler.config
        self._odds = _timestep_odds(settings, len(self._signal_variance))

    def noised(self, clean: torch.Tensor, draws: Draws) -> Noised:
        settings, shape = self._settings, clean.shape[1:]
        timesteps, signal, sigma, weights = draws.on_host(self._draw_levels)
        signal, sigma = _per_sample(signal, clean), _per_sample(sigma, clean)
        noise = draws.normal("noise", shape)
        if settings.noise_offset:
            noise = noise + settings.noise_offset * draws.normal("noise offset", (shape[0], *[1] * len(shape[1:])))
        added = noise
        if settings.input_perturbation:
            added = noise + settings.input_perturbation * draws.normal("perturbation", shape)
        target = self._target(clean, noise, signal, sigma)
        return Noised(signal * clean + sigma * added, timesteps, target, weights, signal, sigma)

    def clean_estimate(self, prediction: torch.Tensor, noised: Noised) -> torch.Tensor:
        if self._predicts_velocity:
            return noised.signal * noised.noisy - noised.sigma * prediction
        return (noised.noisy - noised.sigma * prediction) / noised.signal

    def timesteps(self, positions: int) -> range:
        return range(len(self._signal_variance))[::-1]

    def few_step_scheduler(self, steps: int, positions: int) -> tuple[str, dict[str, Any]]:
        schedule = {key: value for key in _SCHEDULE_KEYS if (value := self._schedule[key])}
        if schedule["beta_schedule"] == "sigmoid":
            schedule["trained_betas"] = DDPMScheduler(**schedule).betas.tolist()  # LCMScheduler lacks this one.
        # With every timestep as an original step, the few are spread evenly from the last.
        return "LCMScheduler", schedule | {"original_inference_steps": len(self._signal_variance), "steps_offset": 1}

    def _levels(self, timesteps: torch.Tensor) -> tuple[torch.Tensor, ...]:
        variance = self._signal_variance[timesteps]
        return timesteps, variance.sqrt(), (1 - variance).sqrt()

    def _target(self, clean: Any, noise: Any, signal: Any, sigma: Any) -> torch.Tensor:
        return signal * noise - sigma * clean if self._predicts_velocity else noise

    def _draw_levels(self, draws: Draws) -> tuple[torch.Tensor, ...]:
        """Return each sample's timestep, the factors of its signal and its noise, and its weight in the loss."""
        timesteps = draws.each("timestep", self._draw_timestep)
        variance = self._signal_variance[timesteps]
        return *self._levels(timesteps), self._loss_weights(variance / (1 - variance))

    def _draw_timestep(self, generator: torch.Generator) -> torch.Tensor:
        if self._odds is None:
            return torch.randint(len(self._signal_variance), (), generator=generator)
        return torch.multinomial(self._odds, 1, generator=generator)[0]

    def _loss_weights(self, snr: torch.Tensor) -> torch.Tensor:
        gamma = self._settings.snr_gamma
        if gamma is None:
            return torch.ones_like(snr)
        # In this form, a last timestep with no signal at all does not give 0 / 0.
        return snr.clamp(max=gamma) / (snr + 1) if self._predicts_velocity else (gamma / snr).clamp(max=1)


def _timestep_odds(settings: DiffusionSettings, count: int) -> torch.Tensor | None:
    """Return how often each timestep is drawn, unless all are drawn alike."""
    strategy, begin, end = settings.timestep_bias_strategy, settings.timestep_bias_begin, settings.timestep_bias_end
    if strategy == "none":
        return None
    if strategy == "range" and not begin < end <= count:
        raise ShardtrainError(
            f"--timestep_bias_begin {begin} and --timestep_bias_end {end} are no range in 0 to {count}"
        )
    portion, odds = int(settings.timestep_bias_portion * count), torch.ones(count)
    biased = {"earlier": slice(portion), "later": slice(count - portion, count), "range": slice(begin, end)}
    odds[biased[strategy]] = settings.timestep_bias_multiplier
    return odds


def shift_by_length(scheduler_config: dict[str, Any], tokens: int) -> float:
    """Return the `mu` that most pipelines hand their scheduler for an image of this many tokens."""
    (short, low), (long, high) = (
        (scheduler_config.get(f"{end}_image_seq_len", length), scheduler_config.get(f"{end}_shift", shift))
        for end, length, shift in (("base", 256, 0.5), ("max", 4096, 1.15))
    )
    return low + (high - low) * (tokens - short) / (long - short)


class FlowMatching(Objective):
    """Rectified flow, which predicts the velocity along the straight line from the latent to noise.

    A token is a square of `patch` latent positions, and `mu` is the pipeline's function of their number. Only noise
    levels within `sigma_range` are trained, which includes its lower end.
    """

    def __init__(
        self,
        scheduler_config: dict[str, Any],
        settings: FlowMatchingSettings,
        *,
        loss_on_latent: bool = False,
        patch: int = 2,
        mu: Callable[[int], float] | None = None,
        sigma_range: tuple[float, float] = (0, math.inf),
    ) -> None:
        if settings.dynamic_shift and settings.flow_shift:
            raise ShardtrainError("--dynamic_shift and --flow_shift each set the shift: give only one")
        self._patch, self._mu = patch, mu or partial(shift_by_length, scheduler_config)
        self.scheduler_config = scheduler_config
        self._steps = scheduler_config.get("num_train_timesteps", 1000)
        # A scheduler that shifts by image size does so only when it samples.
        static = scheduler_config.get("flow_shift" if scheduler_config.get("use_flow_sigmas") else "shift", 1.0)
        self._shift = settings.flow_shift or (1.0 if scheduler_config.get("use_dynamic_shifting") else static)
        low, high = sigma_range
        # The numbers of the scheduler's training timesteps, which run from pure noise down to 1 / steps.
        self._trained = [n for n in range(self._steps) if low <= _shifted(1 - n / self._steps, self._shift) < high]
        if not self._trained:
            raise ShardtrainError(
                f"with a shift of {self._shift:g}, no timestep has a noise level from {low} to {high}"
            )
        self._loss_on_latent = loss_on_latent
        self._settings = settings

    def noised(self, clean: torch.Tensor, draws: Draws) -> Noised:
        shift = self._shift_for(math.prod(clean.shape[2:])) if self._settings.dynamic_shift else self._shift
        sigma, weights = draws.on_host(partial(self._draw_levels, shift))
        velocity = draws.normal("noise", clean.shape[1:]) - clean
        level = _per_sample(sigma, clean)
        return Noised(clean + level * velocity, sigma * self._steps, velocity, weights, 1 - level, level)

    def clean_estimate(self, prediction: torch.Tensor, noised: Noised) -> torch.Tensor:
        return noised.noisy - noised.sigma * prediction

    def timesteps(self, positions: int) -> list[float]:
        shift = self._sampling_shift(positions)
        return [self._steps * _shifted(1 - number / self._steps, shift) for number in range(self._steps)]

    def few_step_scheduler(self, steps: int, positions: int) -> tuple[str, dict[str, Any]]:
        # Pipelines space their levels in different ways, but all evenly. Stretched to one end, they agree.
        last = {"shift_terminal": round(_shifted(1 / steps, self._sampling_shift(positions)), 3)} if steps > 1 else {}
        return "FlowMatchEulerDiscreteScheduler", {
            "num_train_timesteps": self._steps,
            "stochastic_sampling": True,
            **last,
        }

    def _levels(self, timesteps: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return timesteps.float(), 1 - timesteps / self._steps, timesteps / self._steps

    def _target(self, clean: Any, noise: Any, signal: Any, sigma: Any) -> torch.Tensor:
        return noise - clean

    def _sampling_shift(self, positions: int) -> float:
        is_dynamic = self.scheduler_config.get("use_dynamic_shifting") and not self._settings.flow_shift
        return self._shift_for(positions) if is_dynamic else self._shift

    def _draw_levels(self, shift: float, draws: Draws) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each sample's noise level, and its weight in the loss."""
        settings = self._settings
        position = draws.each(
            "timestep",
            lambda generator: compute_density_for_timestep_sampling(
                settings.weighting_scheme,
                1,
                settings.logit_mean,
                settings.logit_std,
                settings.mode_scale,
                generator=generator,
            )[0],
        )
        count = len(self._trained)
        level = 1 - (self._trained[0] + (position * count).floor().clamp(0, count - 1)) / self._steps
        sigma = _shifted(level, shift)
        weights = compute_loss_weighting_for_sd3(settings.weighting_scheme, sigma)
        if self._loss_on_latent:
            weights = weights * sigma**2  # An error in the velocity moves the predicted latent sigma times as far.
        return sigma, weights

    def _shift_for(self, positions: int) -> float:
        mu = self._mu(positions // self._patch**2)
        return mu if self.scheduler_config.get("time_shift_type") == "linear" else math.exp(mu)


def _shifted(level: Any, shift: float) -> Any:
    return shift * level / (1 + (shift - 1) * level)


def _per_sample(values: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
    """Shape one value for each sample so that it broadcasts over latents of any number of dimensions."""
    return values.view(-1, *[1] * (latents.ndim - 1))
