"""A plug-in with every kind of role. What it learns is of no use, but every role's weights show in the result."""

from dataclasses import dataclass

from shardtrain.plugin import (
    Algorithm,
    AveragedRole,
    FrozenRole,
    Loss,
    Phase,
    TrainedRole,
    register,
    setting,
    settings_group,
)


@settings_group("Rivals")
@dataclass(frozen=True)
class RivalsSettings:
    rival_learning_rate: float = setting(0.02, "The critic's learning rate.")


@register
class Rivals(Algorithm):
    name = "rivals"
    settings_groups = (RivalsSettings,)

    def roles(self):
        return [
            TrainedRole("critic", self.settings(RivalsSettings).rival_learning_rate, lr_scheduler="linear"),
            FrozenRole("teacher"),
            AveragedRole("old", decay=lambda updates: 1 / (1 + updates)),
        ]

    def phases(self, update):
        critic = Phase("criticising", self.critic_loss, "critic")
        return [Phase("pleasing", self.model_loss), *([] if update % 2 else [critic, critic])]

    def model_loss(self, context):
        noised = context.noise(context.encode())
        # The model goes first, so that other roles run between its forward and backward passes.
        model, critic, teacher, old = (context.denoise(role, noised) for role in ("model", "critic", "teacher", "old"))
        loss = context.errors(model, noised.target + critic + old - 2 * teacher)
        return Loss(context.mean(loss), {"drift": context.mean(context.errors(model, teacher))})

    def critic_loss(self, context):
        first = context.noise(context.encode())
        noised = context.noise(context.clean_estimate(context.denoise("model", first), first).tanh(), "again")
        return Loss(context.mean(context.errors(context.denoise("critic", noised), noised.target)))
