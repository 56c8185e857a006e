"""The base class of algorithms that learn from rewards on the model's own samples."""

import math
from abc import abstractmethod
from typing import ClassVar

import torch

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.algorithms.rewards import REWARDS, Reward
from shardtrain.config.groups.algorithms import RolloutSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.methods.context import Context
from shardtrain.methods.method import Method
from shardtrain.methods.roles import MODEL
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log


class OnPolicy(Algorithm):
    """An algorithm whose updates first make and score samples. A loss finds them in `context.rollout()`."""

    generates = True
    # The role that makes the samples.
    sampler: ClassVar[str] = MODEL

    def __init__(self, method: Method, config: TrainConfig, seed: int) -> None:
        super().__init__(method, config, seed)
        settings = self.settings(RolloutSettings)
        self.passes_per_batch, self.sampling_steps = settings.samples_per_prompt, settings.sampling_steps
        weights = _reward_weights(settings.reward, self.name)
        self.rewards: dict[Reward, float] = {kind(config): weight for kind, weight in weights.items()}
        for reward in self.rewards if self.family.base.with_weights else ():
            reward.check_files()
        scoring = (
            kind for kind in REWARDS if kind in weights or kind.name in config.flat().get("validation_metrics", ())
        )
        used = {name for kind in scoring for name in kind.setting_names()}
        for kind in REWARDS:
            for name in sorted((kind.setting_names() - used) & config.given.keys()):
                if config.given[name]:
                    log.warning(f"--{name} has no effect without --reward {kind.name}")

    @classmethod
    def all_settings_groups(cls) -> tuple[type, ...]:
        return (RolloutSettings, *cls.settings_groups, *(group for kind in REWARDS for group in kind.settings_groups))

    @abstractmethod
    def advantages(self, rewards: torch.Tensor) -> torch.Tensor:
        """Return a number for each sample, given the whole update's rewards with a row for each prompt."""

    def sampling_timesteps(self, context: Context) -> list[float]:
        every, count = context.timesteps(), self.sampling_steps
        return [every[step * len(every) // count] for step in range(count)]

    def sample(self, context: Context, steps: int | None = None) -> torch.Tensor:
        """Make latents from noise, with DDIM or Euler steps and no guidance. The planner takes only some `steps`."""
        first, *later = self.sampling_timesteps(context)[:steps]
        noised = context.pure_noise(first, "rollout")
        clips = self.family.objective.scheduler_config.get("clip_sample") and not self.family.codec.encoder()
        while True:
            clean = context.clean_estimate(context.denoise(self.sampler, noised), noised)
            noise = (noised.noisy - noised.signal * clean) / noised.sigma
            clean = clean.clamp(-1, 1) if clips else clean
            if not later:
                return self.family.with_given_latents(clean, context.batch.encodings)
            noised = context.noise(clean, timesteps=[later.pop(0)], noise=noise)


def _reward_weights(entries: tuple[str, ...], algorithm: str) -> dict[type[Reward], float]:
    if not entries:
        raise ShardtrainError(f"--algorithm {algorithm} needs --reward: {', '.join(kind.name for kind in REWARDS)}")
    weights: dict[type[Reward], float] = {}
    for entry in entries:
        name, has_weight, text = entry.partition(":")
        try:
            weight = float(text) if has_weight else 1.0
        except ValueError:
            weight = math.nan
        if not math.isfinite(weight):
            raise ShardtrainError(f'--reward {entry}: "{text}" is not a number. Write NAME or NAME:WEIGHT.')
        if REWARDS[name] in weights:
            raise ShardtrainError(f"--reward {name} is given twice")
        weights[REWARDS[name]] = weight
    return weights
