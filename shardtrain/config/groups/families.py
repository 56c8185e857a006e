"""The settings of the built-in families."""

from dataclasses import dataclass
from typing import Literal

from shardtrain.config.options import setting, settings_group

# These choose their timesteps themselves, and add plain noise.
_OWN_NOISING = ("algorithm nft", "is_turbo")


@settings_group("Objective")
@dataclass(frozen=True)
class DiffusionSettings:
    """The settings of epsilon and v-prediction."""

    prediction_type: Literal["epsilon", "v_prediction"] | None = setting(
        None, "What the model predicts; by default what its scheduler says."
    )
    snr_gamma: float | None = setting(None, "Min-SNR loss weighting; 5 is usual.", above=0, idle_with=_OWN_NOISING)
    noise_offset: float = setting(
        0.0, "The scale of noise that is constant over each channel.", at_least=0, idle_with=_OWN_NOISING
    )
    input_perturbation: float = setting(
        0.0, "The scale of noise added to the input but not to the target.", at_least=0, idle_with=_OWN_NOISING
    )
    offset_noise: bool = setting(False, "The same as --noise_offset 0.1.", recorded="never")
    timestep_bias_strategy: Literal["none", "earlier", "later", "range"] = setting(
        "none",
        "Which timesteps are drawn more, or less, often. The later ones are the noisier.",
        idle_with=_OWN_NOISING,
    )
    timestep_bias_multiplier: float = setting(
        1.0, "How many times as often those are drawn.", above=0, idle_with=("timestep_bias_strategy none",)
    )
    timestep_bias_portion: float = setting(
        0.25,
        "The share of timesteps that is earlier or later.",
        above=0,
        at_most=1,
        idle_with=("timestep_bias_strategy none", "timestep_bias_strategy range"),
    )
    timestep_bias_begin: int = setting(
        0, "The first timestep of the range.", at_least=0, needs=("timestep_bias_strategy range",)
    )
    timestep_bias_end: int = setting(
        1000, "The timestep after its last.", at_least=1, needs=("timestep_bias_strategy range",)
    )


@settings_group("Objective")
@dataclass(frozen=True)
class FlowMatchingSettings:
    """The settings of flow matching."""

    weighting_scheme: Literal["logit_normal", "mode", "sigma_sqrt", "cosmap", "none"] = setting(
        "logit_normal", "How flow matching samples or weights timesteps.", idle_with=_OWN_NOISING
    )
    logit_mean: float = setting(0.0, "The mean of the logit_normal scheme.", needs=("weighting_scheme logit_normal",))
    logit_std: float = setting(
        1.0, "The deviation of the logit_normal scheme.", above=0, needs=("weighting_scheme logit_normal",)
    )
    mode_scale: float = setting(1.29, "The scale of the mode scheme.", needs=("weighting_scheme mode",))
    flow_shift: float | None = setting(
        None,
        "Shifts timesteps toward noise; by default the scheduler's static shift.",
        above=0,
        displaces=("dynamic_shift",),
    )
    dynamic_shift: bool = setting(
        False,
        "Shift timesteps by each image's number of tokens instead, as the pipeline does when it samples.",
        displaces=("flow_shift",),
        idle_with=_OWN_NOISING,
    )


@settings_group("Objective")
@dataclass(frozen=True)
class SD3Settings:
    """The settings of SD3."""

    precondition_outputs: bool = setting(True, "Take the loss on the predicted clean latent, not on the velocity.")


@settings_group("Objective")
@dataclass(frozen=True)
class FluxSettings:
    """The settings of the distilled Flux models."""

    guidance_scale: float = setting(
        3.5, "The guidance input of a distilled Flux model in training.", idle_with=("algorithm dmd2",)
    )


@settings_group("Model")
@dataclass(frozen=True)
class TextLengthSettings:
    """The settings of a T5 or a language model as a text encoder."""

    max_sequence_length: int = setting(
        77, "How many tokens of a caption T5, or a language model, reads.", at_least=1, at_most=512
    )


@settings_group("Model")
@dataclass(frozen=True)
class HiddenLayerSettings:
    """The settings of Flux.2's text encoder."""

    text_encoder_out_layers: tuple[int, ...] = setting(
        (), "The text encoder's layers whose outputs are the embeddings; by default the pipeline's.", at_least=0
    )


@settings_group("ControlNet")
@dataclass(frozen=True)
class FluxControlNetSettings:
    """The size of a new ControlNet for Flux."""

    num_double_layers: int = setting(
        4,
        "The double-stream blocks of a new Flux ControlNet.",
        at_least=1,
        at_most=256,
        idle_with=("controlnet_model_name_or_path",),
    )
    num_single_layers: int = setting(
        4,
        "The single-stream blocks of a new Flux ControlNet.",
        at_least=0,
        at_most=256,
        idle_with=("controlnet_model_name_or_path",),
    )


@settings_group("LoRA")
@dataclass(frozen=True)
class KohyaSettings:
    """The settings of LoRAs that kohya's key names cover."""

    output_kohya_format: bool = setting(False, "Also write the LoRA with kohya's key names.", changes_result=False)


@settings_group("Model")
@dataclass(frozen=True)
class WanSettings:
    """The settings of Wan."""

    expert: Literal["high", "low"] | None = setting(
        None, "Which of Wan 2.2's two transformers to train: that for high noise, or that for low."
    )
    image_to_video: bool = setting(False, "Train Wan 2.2's TI2V model to continue a first frame.")
