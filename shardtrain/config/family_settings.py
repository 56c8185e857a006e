"""These settings belong to the built-in families.

They are apart from the classes that own them only so that `--help` and mistakes need not wait for torch to load.
"""

from dataclasses import dataclass
from typing import Literal

from shardtrain.config.options import setting, settings_group


@settings_group("Objective")
@dataclass(frozen=True)
class DiffusionSettings:
    """These shape epsilon and v-prediction."""

    prediction_type: Literal["epsilon", "v_prediction"] | None = setting(
        None, "What the model predicts; by default what its scheduler says."
    )
    snr_gamma: float | None = setting(None, "Min-SNR loss weighting; 5 is usual.", above=0)
    noise_offset: float = setting(0.0, "The scale of noise that is constant over each channel.", at_least=0)
    input_perturbation: float = setting(0.0, "The scale of noise added to the input but not to the target.", at_least=0)


@settings_group("Objective")
@dataclass(frozen=True)
class FlowMatchingSettings:
    """These shape flow matching."""

    weighting_scheme: Literal["logit_normal", "mode", "sigma_sqrt", "cosmap", "none"] = setting(
        "logit_normal", "How flow matching samples or weights timesteps."
    )
    logit_mean: float = setting(0.0, "The mean of the logit_normal scheme.")
    logit_std: float = setting(1.0, "The deviation of the logit_normal scheme.", above=0)
    mode_scale: float = setting(1.29, "The scale of the mode scheme.")
    flow_shift: float | None = setting(
        None, "Shifts timesteps toward noise; by default the scheduler's static shift.", above=0
    )


@settings_group("Objective")
@dataclass(frozen=True)
class SD3Settings:
    """Only SD3 has these."""

    precondition_outputs: bool = setting(True, "Take the loss on the predicted clean latent, not on the velocity.")


@settings_group("Objective")
@dataclass(frozen=True)
class FluxSettings:
    """Only Flux has these."""

    guidance_scale: float = setting(3.5, "The guidance input of a distilled Flux model in training.")


@settings_group("Model")
@dataclass(frozen=True)
class T5Settings:
    """Families with a T5 encoder have these."""

    max_sequence_length: int = setting(77, "How many tokens of a caption T5 reads.", at_least=1, at_most=512)


@settings_group("ControlNet")
@dataclass(frozen=True)
class FluxControlNetSettings:
    """These size a new ControlNet for Flux."""

    num_double_layers: int = setting(4, "The double-stream blocks of a new Flux ControlNet.", at_least=1, at_most=256)
    num_single_layers: int = setting(4, "The single-stream blocks of a new Flux ControlNet.", at_least=0, at_most=256)


@settings_group("LoRA")
@dataclass(frozen=True)
class KohyaSettings:
    """Families that kohya's key names cover have these."""

    output_kohya_format: bool = setting(False, "Also write the LoRA with kohya's key names.")
