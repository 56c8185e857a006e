"""Validation cases: prompts, with any pictures that go with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Fields, PictureField, ReferenceField, picture_fields, references_among, text_fields
from shardtrain.data.index.items import each_of
from shardtrain.data.media.images import Size, centred, decode, framed, have_one_shape, to_image
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.samples import NOT_FOUND, BadPicture, PictureFile
from shardtrain.data.sampling.buckets import Bucket, own_size, training_size, usual_bucket
from shardtrain.utils.errors import ShardtrainError


class Case(NamedTuple):
    prompt: str
    # A picture, or a list of references, by the names of the pipeline's arguments.
    pictures: dict[str, Any]
    size: Size
    # The pipeline's arguments that stand for the prompt and the negative prompt, once those are encoded.
    embeddings: Mapping[str, Any] = {}


def validation_cases(config: TrainConfig, fields: Fields) -> list[Case]:
    """Pair the prompts with their pictures, which are cut as those of training are."""
    taken = {field.pipeline_argument: field for field in picture_fields(fields) if field.pipeline_argument}
    if config.validation_image and not any(field.validation_flag == "validation_image" for field in taken.values()):
        raise ShardtrainError("--validation_image is for --method controlnet, for references and for image-to-video")
    if not config.num_validation_images:
        return []
    prompts = config.validation_prompt if text_fields(fields) else ("",)
    for field in taken.values():
        counts = (len(prompts), len(field.validation_paths))
        if counts[0] != counts[1] and min(counts) != 1:
            raise ShardtrainError(
                f"{counts[0]} --validation_prompt and {counts[1]} --{field.validation_flag}: "
                "give as many of each, or one of either"
            )
    count = max([len(prompts), *(len(field.validation_paths) for field in taken.values())])
    return [_case(prompts[index % len(prompts)], index, taken, config) for index in range(count)]


def largest_sample(cases: list[Case], fields: Fields, config: TrainConfig) -> Bucket | None:
    """Return the shape of the case that takes the most memory."""
    frames, field = usual_bucket(fields, config).frames, references_among(fields)

    def references(case: Case) -> tuple[Size, ...]:
        return tuple(each.size for each in each_of(case.pictures[field.pipeline_argument or ""])) if field else ()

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


def _case(prompt: str, index: int, fields: dict[str, PictureField], config: TrainConfig) -> Case:
    originals = {
        name: [
            _open(path, field) for path in paths_in(field.validation_paths[index % len(field.validation_paths)], field)
        ]
        for name, field in fields.items()
    }
    first = next((images[0].size for images in originals.values()), None)
    size, pictures = sample_size(config, first), dict[str, Any]()

    def cut(image: Image.Image, size: Size) -> Image.Image:
        return to_image(framed(image, centred(image.size, size), config.image_interpolation_mode))

    for name, images in originals.items():
        if isinstance(field := fields[name], ReferenceField):
            # The sample is taken to be an edit of the first reference, unless it is given a size of its own.
            shape = size if config.validation_size or not first else first
            sizes = [size if have_one_shape(image.size, shape) else own_size(image.size, config) for image in images]
            pictures[name] = list(map(cut, images, sizes)) if field.most > 1 else cut(images[0], sizes[0])
        else:
            pictures[name] = cut(images[0], size)
            if field.transform:
                transform = TRANSFORMS[field.transform]
                pictures[name] = transform.apply(pictures[name], transform.usual_strength())
    return Case(prompt, pictures, size)


def _open(path: str, field: PictureField) -> Image.Image:
    picture = PictureFile((Path(),), path)
    try:
        return decode(picture)
    except BadPicture as error:
        hint = picture.hint() if str(error) == NOT_FOUND else ""
        raise ShardtrainError(f'--{field.validation_flag} "{path}" {error}{hint}') from error
