"""Distribution matching distillation (Yin et al., 2024), without its GAN term."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardtrain.algorithms.algorithm import Algorithm, Phase
from shardtrain.config.groups.algorithms import Dmd2Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Fields
from shardtrain.families.base.family import Family
from shardtrain.methods.context import Context, Loss
from shardtrain.methods.full import Full
from shardtrain.methods.lora import Lora
from shardtrain.methods.method import Method
from shardtrain.methods.roles import FrozenRole, Role, TrainedRole
from shardtrain.utils.errors import ShardtrainError

# The noise levels at which the teacher and the critic are compared.
_LEAST_LEVEL, _MOST_LEVEL = 0.02, 0.98
_LEAST_DISTANCE = 1e-8


class Dmd2(Algorithm):
    name = "dmd2"
    settings_groups = (Dmd2Settings,)
    methods = {Lora: {"learning_rate": 5e-5}, Full: {"learning_rate": 5e-7}}
    defaults = {"output_dir": "distilled", "train_batch_size": 1, "max_grad_norm": 10.0, "validation_epochs": None}
    generates = True

    def __init__(self, method: Method, config: TrainConfig, seed: int) -> None:
        super().__init__(method, config, seed)
        family, self._settings = self.family, self.settings(Dmd2Settings)
        if distilled := family.distillation(family.base):
            raise ShardtrainError(
                f"--algorithm dmd2: {family.base.root} seems to be distilled to {distilled.steps} steps already, and "
                f"so is no teacher. Distil {distilled.teacher} instead."
            )
        if family.base.scheduler_config.get("stochastic_sampling") or "LCM" in family.scheduler_class().__name__:
            raise ShardtrainError(
                f"--algorithm dmd2: {family.base.root} has a student's scheduler, and so is no teacher"
            )
        if family.widened_layer:
            raise ShardtrainError(
                f"--algorithm dmd2: the teacher {family.base.root} would ignore the condition. Train it with "
                f"--{family.control.flag} first, and distil the result."
            )
        self._guidance = _teacher_guidance(family, config)
        if family.takes_guidance:
            family.guidance_scale = self._guidance
        self._grid = family.sample_in_few_steps(self._settings.student_steps)

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig, family: Family | None) -> Fields:
        fields = super().data_fields(fields, config, family)
        if not family or family.takes_guidance or _teacher_guidance(family, config) == 1:
            return fields
        caption: Any = next(field for field in fields if field.name == "caption")
        text = family.negative_prompt or ""
        return (
            *fields,
            replace(caption, name="negative", label="negative prompt", fixed=(text,), dropout=0, tags=None),
        )

    def roles(self) -> list[Role]:
        return [FrozenRole("teacher"), TrainedRole("critic", self._settings.critic_learning_rate)]

    def phases(self, update: int) -> list[Phase]:
        def phase(place: int, role: str, loss: Callable[[int, Context], Loss]) -> Phase:
            # The planner traces the first update, which therefore takes the middle step.
            step = self.draw(len(self._grid), update, place) if update else len(self._grid) // 2
            return Phase(f"{role} at step {step}", partial(loss, step), role)

        critics = range(1, 1 + self._settings.critic_updates)
        return [phase(0, "model", self._student_loss), *(phase(each, "critic", self._critic_loss) for each in critics)]

    def sample(self, last: int, context: Context) -> torch.Tensor:
        """Sample as the exported scheduler does, up to the step `last`. Only that one has a gradient."""
        noised = context.pure_noise(self._grid[0], "step 0")
        with torch.no_grad():
            for step in range(1, last + 1):
                clean = context.clean_estimate(context.denoise("model", noised), noised)
                noised = context.noise(clean, f"step {step}", [self._grid[step]])
        return context.clean_estimate(context.denoise("model", noised), noised)

    def _student_loss(self, step: int, context: Context) -> Loss:
        samples, every = self.sample(step, context), context.timesteps()
        timesteps = [each for each in every if _LEAST_LEVEL <= each / len(every) <= _MOST_LEVEL]
        with torch.no_grad():
            noised = context.noise(samples, "score", timesteps)
            teacher = context.denoise("teacher", noised)
            if "negative" in context.batch.encodings:
                teacher = torch.lerp(context.denoise("teacher", noised, caption="negative"), teacher, self._guidance)
            real, fake = (context.clean_estimate(each, noised) for each in (teacher, context.denoise("critic", noised)))
            distance = context.absolute_errors(samples, real).clamp(min=_LEAST_DISTANCE)
            target = samples - (fake - real) / distance.view_as(noised.sigma)
        return Loss(context.mean(context.errors(samples, target)) / 2)

    def _critic_loss(self, step: int, context: Context) -> Loss:
        noised = context.noise(self.sample(step, context))
        return Loss(
            context.mean(context.errors(context.denoise("critic", noised), noised.target) * noised.loss_weights)
        )


def _teacher_guidance(family: Family, config: TrainConfig) -> float:
    usual, given = family.usual_guidance(), config.of(Dmd2Settings).teacher_guidance_scale
    if usual is None and given not in (None, 1):
        raise ShardtrainError(f"--teacher_guidance_scale {given:g}: {family.name} has no prompts to guide by")
    return given or usual or 1.0
