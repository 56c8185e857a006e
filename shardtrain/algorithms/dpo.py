"""Diffusion-DPO (Wallace et al., 2023), which learns from pairs of a preferred and a rejected picture."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from shardtrain.algorithms.algorithm import Algorithm, Phase
from shardtrain.config.groups.algorithms import DpoSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Column, Fields
from shardtrain.families.base.family import Family
from shardtrain.families.base.objectives import FlowMatching
from shardtrain.methods.context import Context, Loss
from shardtrain.methods.full import Full
from shardtrain.methods.lora import Lora
from shardtrain.methods.roles import FrozenRole, Role

_USUAL_BETA, _USUAL_FLOW_BETA = 2500, 100
_TURBO_TIMESTEPS = (249, 499, 749, 999)


class Dpo(Algorithm):
    name = "dpo"
    settings_groups = (DpoSettings,)
    honours = ("validation_samples", "masked_loss")
    methods = {Lora: {"learning_rate": 5e-4}, Full: {"learning_rate": 1e-6}}
    # Those of diffusers' train_diffusion_dpo.py.
    defaults = {
        **{"output_dir": "diffusion-dpo-lora", "train_batch_size": 4, "num_train_epochs": 1, "adam_weight_decay": 1e-2},
        **{"center_crop": True, "random_flip": True, "validation_steps": 200, "validation_epochs": None},
    }

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig, family: Family | None) -> Fields:
        settings = config.of(DpoSettings)
        image: Any = next(field for field in fields if field.name == "image")
        preferred = replace(image, column=image.column._replace(usual=(*image.column.usual, "chosen", "jpg_0")))
        rejected = replace(
            image.as_read(),
            name="rejected",
            label=f"rejected {image.label}",
            column=Column.of(settings, "rejected_image_column", "rejected", "jpg_1"),
            encoder=image.encoder,
            folder=settings.rejected_data_dir,
            folder_flag="rejected_data_dir",
            takes_any_shape=True,
        )
        return (preferred, rejected, *(field for field in fields if field is not image))

    def roles(self) -> list[Role]:
        return [FrozenRole("reference")]

    def phases(self, update: int) -> list[Phase]:
        return [Phase("preference", self._loss)]

    @property
    def _beta(self) -> float:
        if (given := self.settings(DpoSettings).beta_dpo) is None:
            return _USUAL_FLOW_BETA if isinstance(self.family.objective, FlowMatching) else _USUAL_BETA
        # diffusers' script for SDXL halves its flag.
        return given / 2 if self.family.name == "sdxl" else given

    def _loss(self, context: Context) -> Loss:
        settings, pairs = self.settings(DpoSettings), context.repeated(2)
        latents = torch.cat([context.encode(), context.encode("rejected")])
        noised = pairs.noise(latents, timesteps=_TURBO_TIMESTEPS if settings.is_turbo else None)
        reference, own = (pairs.errors(pairs.denoise(role, noised), noised.target) for role in ("reference", "model"))
        preferred_gain, rejected_gain = (reference - own).chunk(2)
        margin = preferred_gain - rejected_gain
        ordinary = context.mean((own * noised.loss_weights).chunk(2)[0])
        loss = context.mean(-logsigmoid(self._beta * margin)) + settings.supervised_weight * ordinary
        # A tie counts as half right.
        accuracy = context.mean((margin.sign() + 1) / 2)
        return Loss(loss, {"accuracy": accuracy, "margin": context.mean(margin), "preferred_loss": ordinary})
