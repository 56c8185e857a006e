"""Validation cases: prompts, with any pictures that go with them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.data.conditions import require_mode
from shardtrain.data.fields import (
    CAPTION,
    CONDITIONING,
    MODE,
    Fields,
    HoleField,
    ModeField,
    PictureField,
    ReferenceField,
    VideoField,
    picture_fields,
    references_among,
    video_among,
)
from shardtrain.data.index.items import each_of
from shardtrain.data.media.holes import WHOLE, Hole
from shardtrain.data.media.images import Size, centred, decode_source, framed, from_image, have_one_shape, to_image
from shardtrain.data.media.masks import decode_mask, moving_hole
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.media.video import is_video, read_frames
from shardtrain.data.samples import NOT_FOUND, BadPicture, PictureFile
from shardtrain.data.sampling.buckets import Bucket, own_size, training_size, usual_bucket
from shardtrain.utils.errors import ShardtrainError

# Each flag that gives a case a picture or a mode, and the runs that take it.
_FLAGS = {
    "validation_image": "ControlNets, IP-Adapters, inpainting and other controls, references and image-to-video",
    "validation_mask": "inpainting and VACE",
    "validation_conditioning_image": "Z-Image's inpainting ControlNet, without --conditioning_transform",
    "validation_reference_image": "VACE, with references in its data",
    "validation_control_mode": "Union ControlNets",
}
_GREY = (128, 128, 128)


class Frames(list[Image.Image]):
    """The frames of a clip, as a pipeline takes them."""


class Case(NamedTuple):
    prompt: str
    # By the names of the pipeline's arguments: a picture, a clip, a list of references, or the number of a mode.
    pictures: dict[str, Any]
    size: Size
    # The pipeline's arguments that stand for the prompt and the negative prompt, once those are encoded.
    embeddings: Mapping[str, Any] = {}
    # The argument that a transform has made, and that transform's name.
    transform: tuple[str, str] | None = None

    def shown(self) -> list[Image.Image]:
        """Return the pictures for a sheet, with the middle frame of each clip."""
        given = (value[len(value) // 2] if isinstance(value, Frames) else value for value in self.pictures.values())
        return [each for value in given for each in each_of(value) if isinstance(each, Image.Image)]


def validation_cases(config: TrainConfig, fields: Fields) -> list[Case]:
    """Pair the prompts with their pictures, which are cut as those of training are."""
    modes = next((field for field in fields if isinstance(field, ModeField)), None)
    known = {field.validation_flag for field in picture_fields(fields)} | {modes and "validation_control_mode"}
    if flag := next((flag for flag in _FLAGS if getattr(config, flag) and flag not in known), None):
        raise ShardtrainError(f"--{flag} is for {_FLAGS[flag]}")
    if not config.num_validation_images:
        return []
    prompts = config.validation_prompt if any(field.name == CAPTION for field in fields) else ("",)
    taken = given_fields(fields)
    counts = {str(f.validation_flag): len(f.validation_paths) for f in taken if f.validation_paths or not _is_drawn(f)}
    counts |= {"validation_control_mode": len(named)} if (named := config.validation_control_mode) else {}
    count = max([len(prompts), *counts.values()])
    for flag, own in counts.items():
        if {own, len(prompts)} - {1, count}:
            raise ShardtrainError(
                f"{len(prompts)} --validation_prompt and {own} --{flag}: give as many of each, or one of either"
            )
    return [
        _case(prompts[index % len(prompts)], index, with_mode(fields, mode), config)
        for index in range(count)
        for mode in (_modes_of_case(modes, named, index) if modes else [None])
    ]


def given_fields(fields: Fields) -> list[PictureField]:
    """List the fields whose pictures the pipeline is given. VACE may do without a mask, and then without a video."""
    taken = [field for field in picture_fields(fields) if field.pipeline_argument]
    hole = next((field for field in taken if isinstance(field, HoleField)), None)
    if hole and hole.follows_clip and _is_drawn(hole) and hole.is_optional and {*hole.kinds} == {WHOLE.kind}:
        return [field for field in taken if field.validation_paths or not field.is_optional]
    return taken


def _is_drawn(field: PictureField) -> bool:
    return isinstance(field, HoleField) and not field.validation_paths


def _modes_of_case(field: ModeField, named: tuple[str, ...], index: int) -> list[str]:
    if named:
        return [require_mode(field, named[index % len(named)], "--validation_control_mode")]
    trained = [mode or field.names[0] for mode, _ in field.transforms if mode or not field.names[1:]]
    if len(trained) < len(field.transforms) or (trained[1:] and not all(dict(field.transforms).values())):
        raise ShardtrainError(
            f"--validation_control_mode must say what each --validation_image is: {', '.join(field.names)}"
        )
    return trained


def with_mode(fields: Fields, mode: str | None) -> Fields:
    """Give the conditioning image the transform that makes it in a Union's mode, if any does."""
    if (modes := next((field for field in fields if isinstance(field, ModeField)), None)) is None:
        return fields
    made = dict(modes.transforms)
    changes: dict[str, Any] = {CONDITIONING: {"transform": made.get(mode, made.get(None))}, MODE: {"fixed": (mode,)}}
    return tuple(replace(field, **changes.get(field.name, {})) for field in fields)


def largest_sample(cases: list[Case], fields: Fields, config: TrainConfig) -> Bucket | None:
    """Return the shape of the case that takes the most memory."""
    frames, field = usual_bucket(fields, config).frames, references_among(fields)

    def references(case: Case) -> tuple[Size, ...]:
        pictures = each_of(case.pictures[field.pipeline_argument or ""]) if field else []
        return tuple(case.size if field and field.letterbox else each.size for each in pictures)

    return max((Bucket(case.size, frames, references(case)) for case in cases), key=lambda b: b.pixels, default=None)


def paths_in(entry: str, field: PictureField) -> list[str]:
    """Split references at commas, unless a file has that very name."""
    if not isinstance(field, ReferenceField) or Path(entry).exists():
        return [entry]
    paths = [str(Path(path.strip()).expanduser()) for path in entry.split(",")]
    if len(paths) > field.most:
        raise ShardtrainError(
            f'--{field.validation_flag} "{entry}" has {len(paths)} images, and the model takes {field.most}'
        )
    return paths


def sample_size(config: TrainConfig, picture: Size | None = None) -> Size:
    """Return the size that the user has asked for, or else one that is trained, in the shape of any given picture."""
    if sides := config.validation_size:
        return sides[0], sides[-1]
    if picture:
        return training_size(picture, config)
    return next(iter(config.bucket_sizes), (config.resolution, config.resolution))


def _case(prompt: str, index: int, fields: Fields, config: TrainConfig) -> Case:
    taken, video = given_fields(fields), video_among(fields)

    def opened(field: PictureField) -> list[Image.Image]:
        paths = paths_in(field.validation_paths[index % len(field.validation_paths)], field)
        return [image for path in paths for image in _open(path, field, video if field.follows_clip else None)]

    originals = {field: opened(field) for field in taken if not _is_drawn(field)}
    # The pipeline cuts these itself.
    uncut = [f for f in taken if f.side or (isinstance(f, ReferenceField) and f.letterbox)]
    first = next((images[0].size for field, images in originals.items() if field not in uncut), None)
    size, pictures, made_by = sample_size(config, first), dict[PictureField, list[Image.Image]](), None

    def cut(image: Image.Image, size: Size) -> Image.Image:
        return to_image(framed(image, centred(image.size, size), config.image_interpolation_mode))

    for field in taken:
        if isinstance(field, HoleField) and field not in originals:
            pictures[field] = [Hole.among(field.kinds, index).mask(size).convert("RGB")]
        elif field in uncut:
            pictures[field] = [cut(image, image.size) for image in originals[field]]
        elif isinstance(field, ReferenceField):
            # The sample is taken to be an edit of the first reference, unless it is given a size of its own.
            shape = size if config.validation_size or not first else first
            sizes = [
                size if have_one_shape(each.size, shape) else own_size(each.size, config) for each in originals[field]
            ]
            pictures[field] = list(map(cut, originals[field], sizes))
        else:
            pictures[field] = [cut(image, size) for image in originals[field]]
        if field.follows_clip and video:
            pictures[field] *= max(video.lengths) // len(pictures[field])
    for field in taken:
        pictures[field] = _condition(field, pictures)
        made_by = (str(field.pipeline_argument), field.transform) if field.transform else made_by
    arguments = {str(field.pipeline_argument): _argument(field, images) for field, images in pictures.items()}
    modes = {f.name: f.names.index(f.fixed[0]) for f in fields if isinstance(f, ModeField) and f.fixed}
    return Case(prompt, arguments | modes, size, transform=made_by)


def _condition(field: PictureField, pictures: dict[PictureField, list[Image.Image]]) -> list[Image.Image]:
    """Make a condition from the photograph or the clip itself, where training does."""
    own = made = pictures[field]
    holes = next((masks for other, masks in pictures.items() if isinstance(other, HoleField)), None)
    if field.transform:
        transform = TRANSFORMS[field.transform]
        made = [transform.apply(image, transform.usual_strength()) for image in own]
    elif holes and field.erases == "rest" and field.is_optional:
        made = [Image.new("RGB", image.size, _GREY) for image in own]
    if not (holes and field.erases == "rest"):
        return made
    masks = (hole.convert("L").point(lambda level: 255 * (level > 127)) for hole in holes)
    return list(map(Image.composite, made, own, masks))


def _argument(field: PictureField, images: list[Image.Image]) -> Any:
    if field.follows_clip:
        return Frames(images)
    return images if isinstance(field, ReferenceField) and field.most > 1 else images[0]


def _open(path: str, field: PictureField, video: VideoField | None) -> list[Image.Image]:
    """Decode a picture, or the first frames of a clip."""
    picture = PictureFile((Path(),), path)
    try:
        source = picture.read()
        if video and is_video(source):
            frames = list(read_frames(source, 0, max(video.lengths), video.fps))
            if isinstance(field, HoleField):
                holes = moving_hole(np.stack([*map(from_image, frames)], axis=1))[0]
                return [Image.fromarray(hole).convert("RGB") for hole in holes]
            return frames
        return [decode_mask(source, strict=True) if isinstance(field, HoleField) else decode_source(source)]
    except BadPicture as error:
        hint = picture.hint() if str(error) == NOT_FOUND else ""
        raise ShardtrainError(f'--{field.validation_flag} "{path}" {error}{hint}') from error
