"""A validation case is a prompt, with any pictures that go with it."""

from pathlib import Path
from typing import NamedTuple

from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.data.buckets import nearest_bucket
from shardtrain.data.fields import Fields, picture_fields, text_fields
from shardtrain.data.images import Size, centred, decode, framed, to_image
from shardtrain.data.samples import NOT_FOUND, BadPicture, PictureFile
from shardtrain.utils.errors import ShardtrainError


class Case(NamedTuple):
    prompt: str
    # By the names of the pipeline's arguments.
    pictures: dict[str, Image.Image]
    size: Size


def validation_cases(config: TrainConfig, fields: Fields) -> list[Case]:
    """Pair the prompts with their pictures, which are cut as a training image would be."""
    if not config.num_validation_images:
        return []
    prompts = config.validation_prompt if text_fields(fields) else ("",)
    pictures, count = {}, len(prompts)
    for field in picture_fields(fields):
        paths = field.validation_paths
        if field.pipeline_argument and (prompts or paths):
            if not (prompts and paths) or (len(prompts) != len(paths) and 1 not in (len(prompts), len(paths))):
                raise ShardtrainError(
                    f"{len(prompts)} --validation_prompt and {len(paths)} --{field.validation_flag}: "
                    "give as many of each, or one of either"
                )
            pictures[field.pipeline_argument] = [_load(path, f"--{field.validation_flag}", config) for path in paths]
            count = max(count, len(paths))
    cases = []
    for index in range(count):
        own = {name: images[index % len(images)] for name, images in pictures.items()}
        size = next((picture.size for picture in own.values()), None) or _size(config, (1, 1))
        cases.append(Case(prompts[index % len(prompts)], own, size))
    return cases


def _size(config: TrainConfig, shape: Size) -> Size:
    """Return the size that the user has asked for, or that at which a picture of this shape would be trained."""
    if sides := config.validation_size:
        return sides[0], sides[-1]
    if config.aspect_ratio_buckets and shape != (1, 1):
        return nearest_bucket(shape, config.resolution, config.bucket_step, config.bucket_sizes)
    return config.resolution, config.resolution


def _load(path: str, flag: str, config: TrainConfig) -> Image.Image:
    picture = PictureFile((Path(),), path)
    try:
        image = decode(picture)
    except BadPicture as error:
        raise ShardtrainError(f'{flag} "{path}" {error}{picture.hint() if str(error) == NOT_FOUND else ""}') from error
    size = _size(config, image.size)
    return to_image(framed(image, centred(image.size, size), config.image_interpolation_mode))
