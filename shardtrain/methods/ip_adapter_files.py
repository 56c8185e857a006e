"""The files that an IP-Adapter starts from: its image encoder's, and an earlier adapter's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardtrain.sharding.weights.lazy import LazyTensor, Weights, file_weights, load_pickled
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.files import refuse_lfs_pointer
from shardtrain.utils.model_location import ModelLocation

FILENAME = "ip_adapter.safetensors"


class _VisionTower(ModelLocation):
    """A vision model, which may be a part of a whole CLIP, as `from_pretrained` allows."""

    def config(self) -> dict[str, Any]:
        config = super().config()
        return config.get("vision_config", config)


def find_image_encoder(source: str, cache_dir: str | None) -> ModelLocation:
    repository, subfolder = _split(source)
    location = _VisionTower(repository, subfolder, cache_dir=cache_dir)
    if not location.holds("image_encoder"):
        found = sorted(str(path.parent.relative_to(location.folder)) for path in location.folder.rglob("config.json"))
        hint = f" Add one of its folders to the name: {first_few(found)}" if found else ""
        raise ShardtrainError(f"--image_encoder_name_or_path: {source} has no config.json.{hint}")
    if (kind := location.config().get("model_type")) != "clip_vision_model":
        raise ShardtrainError(
            f"--image_encoder_name_or_path: {source} is no CLIP vision model (its model_type is {kind}), and "
            "`load_ip_adapter` takes no other"
        )
    return location


def starting_weights(source: str, cache_dir: str | None, shapes: Mapping[str, torch.Size]) -> Weights:
    """Open an IP-Adapter's file, which must have just these keys and shapes."""
    stored = _stored(_file(source, cache_dir))
    if "image_proj.proj.weight" not in stored:
        raise ShardtrainError(
            f"{source} has no image_proj.proj.weight, so it is no plain IP-Adapter. "
            "The Plus, Full and FaceID kinds are not supported."
        )
    problems = [f"{key} is not in this model" for key in stored if key not in shapes]
    for key, shape in shapes.items():
        if key not in stored:
            problems.append(f"{key} is missing")
        elif stored[key].shape != tuple(shape):
            problems.append(f"{key} is {list(stored[key].shape)} there and {list(shape)} here")
    if problems:
        raise ShardtrainError(f"{source} was made for another model or image encoder: {first_few(problems, 3, '; ')}")
    return stored


def _split(source: str) -> tuple[str, str]:
    """Tell a Hub id from the path within the repository that follows it."""
    parts = source.split("/")
    is_local = source.startswith((".", "/")) or Path(source).exists()
    return (source, "") if is_local else ("/".join(parts[:2]), "/".join(parts[2:]).rstrip("/"))


def _file(source: str, cache_dir: str | None) -> Path:
    if Path(source).is_file():
        return Path(source)
    repository, inside = _split(source)
    folder, _, name = (inside or FILENAME).rpartition("/")
    if path := ModelLocation(repository, folder, cache_dir=cache_dir).file(name):
        return path
    raise ShardtrainError(f"--ip_adapter_model_name_or_path: {repository} has no {inside or FILENAME}. Name one file.")


def _stored(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return file_weights(path)
    refuse_lfs_pointer(path)
    # The authors' pickles have a dictionary for each part.
    pickled = load_pickled(path)
    parts = {part: own for part, own in pickled.items() if isinstance(own, dict)} if isinstance(pickled, dict) else {}
    tensors = {f"{part}.{key}": value for part, own in parts.items() for key, value in own.items()}
    return {key: LazyTensor.of(value) for key, value in tensors.items() if isinstance(value, torch.Tensor)}
