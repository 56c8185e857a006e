"""The settings of the built-in optimizers."""

from dataclasses import dataclass

from shardtrain.config.options import setting, settings_group


@settings_group("Optimisation")
@dataclass(frozen=True)
class WeightDecaySettings:
    adam_weight_decay: float = setting(0.01, "The weight decay.", at_least=0)


@settings_group("Optimisation")
@dataclass(frozen=True)
class AdamSettings:
    """The settings of the optimizers that keep Adam's two moments."""

    adam_beta1: float = setting(0.9, "The decay of the first moment.", at_least=0, at_most=0.999999999)
    adam_beta2: float = setting(0.999, "The decay of the second moment.", at_least=0, at_most=0.999999999)
    adam_epsilon: float = setting(1e-8, "What is added to the root of the second moment.", above=0)


@settings_group("Optimisation")
@dataclass(frozen=True)
class EightBitSettings:
    use_8bit_adam: bool = setting(False, "Keep Adam's moments in 8 bits. Needs torchao.", decides_layout=True)


@settings_group("Optimisation")
@dataclass(frozen=True)
class ProdigySettings:
    prodigy_beta3: float | None = setting(
        None,
        "The decay of the sums behind the step size; by default the root of --adam_beta2.",
        at_least=0,
        below=1,
        was_ignored=True,
    )
    prodigy_decouple: bool = setting(
        True, "Decay the weights as AdamW does, not through the gradient.", was_ignored=True
    )
    prodigy_use_bias_correction: bool = setting(True, "Correct the moments' bias as Adam does.", was_ignored=True)
    prodigy_safeguard_warmup: bool = setting(
        True, "Keep a warm-up from making the step size too large.", was_ignored=True
    )
