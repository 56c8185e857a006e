"""The fields that steer a model beside its prompt: conditioning images, holes and modes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardtrain.config.options import OPTIONS
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import (
    CAPTION,
    CONDITIONING,
    HOLE,
    IMAGE,
    KEPT,
    MASKED,
    MODE,
    REFERENCE,
    Column,
    DropoutField,
    Fields,
    HoleField,
    ModeField,
    PictureField,
    ReferenceField,
    TextField,
    asks_for_references,
    text_fields,
)
from shardtrain.data.media.holes import WHOLE
from shardtrain.utils.errors import ShardtrainError, did_you_mean

BLACK, GREY = 0.0, 0.5
# The encoders of what may have a drawn hole. They are apart from that of the images, which can then still be stored.
MASKED_IMAGES, CONTROL_VIDEOS = "masked images", "control videos"
# The columns of the data set that diffusers trains InstructPix2Pix on.
EDITING_HEADERS = {IMAGE: "edited_image", CONDITIONING: "input_image", CAPTION: "edit_prompt"}
_MOST_MODES = 256
_USUAL_SCALE = 8
_MASK_FILES = ("inpaint_mask_column", "inpaint_mask_dir")
_CONDITIONING_FILES = ("conditioning_image_column", "conditioning_data_dir")
# The settings that only a run with a certain field has a use for, and what gives a run that field.
_USES = {
    CONDITIONING: (
        (*_CONDITIONING_FILES, "conditioning_transform"),
        "--method controlnet, --concat_conditioning and VACE",
    ),
    HOLE: ((*_MASK_FILES, "inpaint_holes", "inpaint"), "inpainting: docs/control.md lists the models and methods"),
    MODE: (("control_modes", "control_mode_column", "control_mode"), "Union ControlNets: see --control_modes"),
    KEPT: (("conditioning_dropout_prob",), "runs that have a condition beside the prompt"),
}


def conditioning_field(config: TrainConfig, encoder: str | None = None, argument: str = "image") -> PictureField:
    """Describe the conditioning image, which a pipeline takes as `argument`. Dropped, it is black."""
    # Validation goes by the run's own settings, so they take on a transform that all sources have.
    transforms = {entry.get("conditioning_transform", config.conditioning_transform) for entry in config.datasets}
    return PictureField(
        name=CONDITIONING,
        label="conditioning image",
        column=Column.of(config, "conditioning_image_column"),
        encoder=encoder,
        folder=config.conditioning_data_dir,
        folder_flag="conditioning_data_dir",
        pipeline_argument=argument,
        validation_paths=config.validation_image,
        validation_flag="validation_image",
        transform=transforms.pop() if len(transforms) == 1 else config.conditioning_transform,
        fill=BLACK,
    )


def with_usual_headers(fields: Fields, headers: Mapping[str, str]) -> Fields:
    """Let the named fields be found under one more header each."""
    return tuple(
        replace(field, column=field.column._replace(usual=(*field.column.usual, headers[field.name])))
        if field.name in headers
        else field
        for field in fields
    )


def inpainting_fields(
    config: TrainConfig, arguments: tuple[str, str] = ("image", "mask_image"), fill: float = GREY
) -> tuple[PictureField, HoleField]:
    """Describe the image with its hole filled, and the hole. A pipeline takes the image and the mask as `arguments`."""
    if not config.inpaint_holes:
        raise ShardtrainError("--inpaint_holes needs at least one kind of hole")
    masked = PictureField(
        name=MASKED,
        label="masked image",
        column=Column.of(config, "image_column"),
        encoder=MASKED_IMAGES,
        pipeline_argument=arguments[0],
        validation_paths=config.validation_image,
        validation_flag="validation_image",
        made_from=IMAGE,
        erases="hole",
        fill=fill,
    )
    hole = HoleField(
        name=HOLE,
        label="inpainting mask",
        column=Column.of(config, "inpaint_mask_column"),
        folder=config.inpaint_mask_dir,
        folder_flag="inpaint_mask_dir",
        pipeline_argument=arguments[1],
        validation_paths=config.validation_mask,
        validation_flag="validation_mask",
        is_optional=not _gives_any(config, _MASK_FILES),
        kinds=config.inpaint_holes,
    )
    return masked, hole


def guided_inpainting_fields(config: TrainConfig, encoder: str | None) -> Fields:
    """Describe those two, and a conditioning image beside them."""
    conditioning = conditioning_field(config, encoder, "control_image")
    if not conditioning.transform:
        paths = config.validation_conditioning_image
        conditioning = replace(conditioning, validation_paths=paths, validation_flag="validation_conditioning_image")
    return (*inpainting_fields(config), conditioning)


def vace_fields(fields: Fields, config: TrainConfig, scale: int) -> Fields:
    """Add the control video, cut in two by the hole, and put the references on canvases of the clip's size.

    With no control video, the hole is grey in the clip itself. With no mask and no --inpaint, all is hole.
    """
    masked, hole = inpainting_fields(config, ("video", "mask"))
    is_drawn = config.inpaint or _gives_any(config, ("inpaint_holes",))
    has_other_task = is_drawn or not hole.is_optional or asks_for_references(config)
    control = conditioning_field(config, CONTROL_VIDEOS, "video")
    added = (
        replace(
            control,
            label="control video",
            column=control.column._replace(usual=("conditioning_video", "control_video")),
            is_optional=has_other_task and not _gives_any(config, _CONDITIONING_FILES),
            erases="rest",
            fill=GREY,
        ),
        replace(masked.as_read(), label="kept video", encoder=MASKED_IMAGES, made_from=CONDITIONING),
        replace(hole, kinds=hole.kinds if is_drawn or not hole.is_optional else (WHOLE.kind,)),
    )
    references = {"pipeline_argument": "reference_images", "validation_flag": "validation_reference_image"}
    own = (
        replace(field, letterbox=scale, validation_paths=config.validation_reference_image, **references)  # type: ignore[arg-type]
        if isinstance(field, ReferenceField) and field.name == REFERENCE
        else field
        for field in fields
    )
    return with_dropout((*own, *(replace(field, follows_clip=True) for field in added)), config)


def guessed_control_fields(fields: Fields, config: TrainConfig) -> Fields:
    """Add what the flags suggest that a denoiser takes, for checking data without the model."""
    has_holes = _gives_any(config, _USES[HOLE][0])
    has_conditioning = config.concat_conditioning or _sets_any(config, _USES[CONDITIONING][0])
    if config.num_frames and (has_holes or has_conditioning or asks_for_references(config)):
        return vace_fields(fields, config, _USUAL_SCALE)
    if has_holes:
        added = guided_inpainting_fields(config, None) if has_conditioning else inpainting_fields(config)
        return with_dropout((*fields, *added), config)
    if has_conditioning:
        return with_dropout(with_usual_headers((*fields, conditioning_field(config)), EDITING_HEADERS), config)
    return fields


def mode_field(config: TrainConfig) -> ModeField:
    """Describe a Union's mode, which is a column's unless the source has one for all of its samples."""
    if len(given := config.control_modes) > _MOST_MODES:
        raise ShardtrainError(f"--control_modes names {len(given):,} modes, and the limit is {_MOST_MODES}")
    for number, name in enumerate(given):
        if not name.strip() or (name.isdigit() and name != str(number)):
            raise ShardtrainError(f'--control_modes: "{name}" cannot be the name of mode {number}')
        if name.casefold() in map(str.casefold, given[:number]):
            raise ShardtrainError(f'--control_modes has "{name}" twice')
    field = ModeField(name=MODE, label="control mode", column=Column.of(config, "control_mode_column"), names=given)
    own = _mode_of(field, config.control_mode, config.conditioning_transform)
    sources = [
        {"control_mode": config.control_mode, "conditioning_transform": config.conditioning_transform} | entry
        for entry in config.datasets or [{}]
    ]
    transforms = {
        _mode_of(field, source["control_mode"], source["conditioning_transform"]): source["conditioning_transform"]
        for source in sources
    }
    return replace(field, fixed=(own,) if own else None, transforms=tuple(transforms.items()))


def _mode_of(field: ModeField, mode: str | None, transform: str | None) -> str | None:
    """Return the mode that all of a source's samples have, if its settings decide one."""
    if mode is None:
        return field.find(transform) if transform and not field.column.is_named else None
    return require_mode(field, mode, "--control_mode")


def require_mode(field: ModeField, text: str, flag: str) -> str:
    if name := field.find(text):
        return name
    raise ShardtrainError(f'{flag} "{text}" {field.complaint()}{did_you_mean(text, field.names)}')


def with_dropout(fields: Fields, config: TrainConfig) -> Fields:
    """Drop conditions at --conditioning_dropout_prob. Half of the rarer drops coincide with those of the caption."""
    if not (share := config.conditioning_dropout_prob):
        return fields
    empty = next((field.dropout for field in text_fields(fields) if field.name == CAPTION), 0.0)
    start = min(empty - min(share, empty) / 2, 1 - share)
    return (*fields, _dropout_field(config, start, start + share))


def with_dropout_of_both(fields: Fields, config: TrainConfig) -> Fields:
    """Drop the caption alone, the condition alone, and both, each at --conditioning_dropout_prob."""
    if not (share := config.conditioning_dropout_prob):
        return fields
    own = (
        replace(field, dropout=max(field.dropout, 2 * share)) if isinstance(field, TextField) else field
        for field in fields
    )
    return (*own, _dropout_field(config, min(share, 1 - share), 3 * share))


def _dropout_field(config: TrainConfig, start: float, end: float) -> DropoutField:
    return DropoutField(
        name=KEPT, label="dropout", column=Column("conditioning_dropout_prob", "", False), span=(start, end)
    )


def refuse_unused_settings(fields: Fields, config: TrainConfig) -> None:
    """Refuse a setting of control that none of a source's fields would honour."""
    names = {field.name for field in fields}
    for name, (settings, users) in _USES.items():
        for setting in settings if name not in names else ():
            if _sets_any(config, (setting,)):
                raise ShardtrainError(f"--{setting} has no use in this run. It is for {users}.")


def _gives_any(config: TrainConfig, names: Sequence[str]) -> bool:
    """Say whether the user has given one of these, even at its default, to the run or to one of its sources."""
    return any(given.get(name) for given in (config.given, *config.datasets) for name in names)


def _sets_any(config: TrainConfig, names: Sequence[str]) -> bool:
    return not all(OPTIONS[name].is_default(getattr(config, name)) for name in names)
