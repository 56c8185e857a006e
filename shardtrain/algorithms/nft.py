"""DiffusionNFT (Zheng et al., 2025), which moves towards a prompt's better samples and away from its worse."""

import torch

from shardtrain.algorithms.algorithm import Phase
from shardtrain.algorithms.on_policy import OnPolicy
from shardtrain.config.groups.algorithms import NftSettings
from shardtrain.methods.context import Context, Loss
from shardtrain.methods.full import Full
from shardtrain.methods.lora import Lora
from shardtrain.methods.roles import AveragedRole, FrozenRole, Role

_LARGEST_ADVANTAGE = 5
_REFERENCE_WEIGHT = 1e-4
_LEAST_DEVIATION, _LEAST_ERROR = 1e-4, 1e-5


class Nft(OnPolicy):
    name = "nft"
    settings_groups = (NftSettings,)
    methods = {Lora: {"learning_rate": 3e-4}, Full: {"learning_rate": 1e-5}}
    defaults = {"output_dir": "diffusion-nft", "train_batch_size": 1, "validation_epochs": None}
    sampler = "old"

    def roles(self) -> list[Role]:
        return [AveragedRole("old", decay=lambda updates: min(0.001 * updates, 0.5)), FrozenRole("reference")]

    def phases(self, update: int) -> list[Phase]:
        return [Phase("contrast", self._loss)]

    def advantages(self, rewards: torch.Tensor) -> torch.Tensor:
        scaled = (rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(correction=0) + _LEAST_DEVIATION)
        return scaled.clamp(-_LARGEST_ADVANTAGE, _LARGEST_ADVANTAGE)

    def _loss(self, context: Context) -> Loss:
        (samples, advantages), beta = context.rollout(), self.settings(NftSettings).nft_beta
        noised = context.noise(samples, timesteps=self.sampling_timesteps(context))
        old, reference, own = (context.denoise(role, noised) for role in ("old", "reference", "model"))

        def error(prediction: torch.Tensor) -> torch.Tensor:
            clean = context.clean_estimate(prediction, noised)
            return context.errors(clean, samples) / context.absolute_errors(clean, samples).clamp(min=_LEAST_ERROR)

        goodness = 0.5 + advantages / (2 * _LARGEST_ADVANTAGE)
        contrast = goodness * error(old + beta * (own - old)) + (1 - goodness) * error(old - beta * (own - old))
        drift = context.mean(context.errors(own, reference))
        return Loss(_LARGEST_ADVANTAGE / beta * context.mean(contrast) + _REFERENCE_WEIGHT * drift, {"drift": drift})
