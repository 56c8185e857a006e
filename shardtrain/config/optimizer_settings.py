"""These settings belong to the built-in optimizers.

They are apart from the classes that own them only so that `--help` and mistakes need not wait for torch to load.
"""

from dataclasses import dataclass

from shardtrain.config.options import setting, settings_group


@settings_group("Optimisation")
@dataclass(frozen=True)
class AdamWSettings:
    """These are AdamW's."""

    adam_beta1: float = setting(0.9, "AdamW's first beta.", at_least=0, at_most=0.999999999)
    adam_beta2: float = setting(0.999, "AdamW's second beta.", at_least=0, at_most=0.999999999)
    adam_weight_decay: float = setting(0.01, "AdamW's weight decay.", at_least=0)
    adam_epsilon: float = setting(1e-8, "AdamW's epsilon.", above=0)
    use_8bit_adam: bool = setting(False, "Keep Adam's moments in 8 bits. Needs torchao.")
