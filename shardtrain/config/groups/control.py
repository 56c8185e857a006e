"""The settings of what steers a model beside its prompt."""

from dataclasses import dataclass
from typing import Literal

from shardtrain.config.options import setting, settings_group


@settings_group("Control")
@dataclass(frozen=True)
class ControlSettings:
    """Conditioning images, the holes of inpainting, and a Union ControlNet's modes."""

    concat_conditioning: bool = setting(
        False, "With full or lora: join the conditioning image's latents to the input's channels.", recorded="if set"
    )
    conditioning_image_column: str = setting(
        "conditioning_image",
        "The column of conditioning images or control videos.",
        aliases=("original_image_column",),
        idle_with=("conditioning_data_dir", "conditioning_transform"),
        recorded="if set",
        per_source=True,
    )
    conditioning_data_dir: str | None = setting(
        None,
        "A folder of those, named like the images.",
        path=True,
        idle_with=("conditioning_transform",),
        recorded="if set",
        per_source=True,
        locates="data",
    )
    conditioning_transform: str | None = setting(
        None,
        "Make each from the image or the clip itself: canny, gray, blur or downscale.",
        recorded="if set",
        per_source=True,
    )
    conditioning_dropout_prob: float = setting(
        0.0,
        "The share of samples whose conditions are dropped, for guidance.",
        at_least=0,
        at_most=1,
        recorded="if set",
    )
    inpaint: bool = setting(False, "Learn to fill holes. An inpainting model needs no flag.", recorded="if set")
    inpaint_mask_column: str = setting(
        "inpaint_mask",
        "The column of masks, in which white is the hole.",
        idle_with=("inpaint_mask_dir",),
        recorded="if set",
        per_source=True,
    )
    inpaint_mask_dir: str | None = setting(
        None,
        "A folder of those, named like the images.",
        path=True,
        recorded="if set",
        per_source=True,
        locates="data",
    )
    inpaint_holes: tuple[Literal["box", "stroke", "border", "whole"], ...] = setting(
        ("box", "stroke", "border"),
        "The kinds of hole to draw for a sample with no mask. A border is for outpainting.",
        idle_with=("inpaint_mask_dir",),
        recorded="if set",
        per_source=True,
    )
    control_modes: tuple[str, ...] = setting(
        (), "Train a Union ControlNet, whose modes have these names in this order.", recorded="if set"
    )
    control_mode_column: str = setting(
        "control_mode",
        "The column with the name or the number of each sample's mode.",
        idle_with=("control_mode",),
        recorded="if set",
        per_source=True,
    )
    control_mode: str | None = setting(
        None,
        "The mode of all samples; by default the one that is named like --conditioning_transform.",
        recorded="if set",
        per_source=True,
    )


@settings_group("Validation")
@dataclass(frozen=True)
class ControlValidationSettings:
    """What a controlled model's samples are made from, beside --validation_image."""

    validation_mask: tuple[str, ...] = setting(
        (),
        "The mask for each prompt, or one for all; by default a drawn one.",
        path=True,
        recorded="if set",
        changes_result=False,
    )
    validation_control_mode: tuple[str, ...] = setting(
        (),
        "A Union's mode for each prompt, or one for all; by default every mode that a transform makes.",
        recorded="if set",
        changes_result=False,
    )
    validation_conditioning_image: tuple[str, ...] = setting(
        (),
        "The conditioning image, where --validation_image is the picture to inpaint.",
        path=True,
        recorded="if set",
        changes_result=False,
    )
    validation_reference_image: tuple[str, ...] = setting(
        (),
        "VACE's references, where --validation_image is the video. Commas join several.",
        path=True,
        recorded="if set",
        changes_result=False,
    )
