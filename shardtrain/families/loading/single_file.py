"""The conversion of a single-file base model to a diffusers folder."""

from collections.abc import Container
from functools import partial
from pathlib import Path

import diffusers

from shardtrain.cache.folders import convert_once
from shardtrain.config.groups.model import ModelSource
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json, refuse_lfs_pointer
from shardtrain.utils.heartbeat import grace_period
from shardtrain.utils.log import log
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.stamps import file_stamp

# Marks that community trainers leave, and that diffusers does not read.
_MARKS: dict[str, dict[str, object]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}


def marked_schedule(keys: Container[str]) -> dict[str, object]:
    """Return what the keys of a single file say of its scheduler's config."""
    return {key: value for mark, entries in _MARKS.items() if mark in keys for key, value in entries.items()}


def converted_folder(path: Path, config: ModelSource) -> Path:
    """Return the folder in the user's cache, made now if this version of the file has none."""
    if path.suffix not in (".safetensors", ".ckpt"):
        raise ShardtrainError(f"{path}: a base model is a folder, a Hub id, or a .safetensors or .ckpt file")
    refuse_lfs_pointer(path)
    return convert_once(
        path, f"{file_stamp(path.resolve())}|{config.single_file_config}", partial(_convert, path, config)
    )


@grace_period()
def _convert(path: Path, config: ModelSource, folder: Path, scratch: Path) -> None:
    from diffusers.loaders.single_file import SingleFileComponentError
    from diffusers.loaders.single_file_utils import (
        fetch_diffusers_config,
        infer_diffusers_model_type,
        load_single_file_checkpoint,
    )

    log.info(f"Converting {path} to {folder}. This is done once, and holds the whole model in host memory.")
    # diffusers reads a .ckpt with `weights_only`, so no code in it runs.
    tensors = load_single_file_checkpoint(str(path))
    if not config.single_file_config and infer_diffusers_model_type(tensors) == "v2":
        raise ShardtrainError(
            f"{path} is an SD 2.x model, whose file does not say whether it predicts epsilon or v: "
            "pass the pipeline that it came from as --single_file_config"
        )
    source = config.single_file_config or fetch_diffusers_config(tensors)["pretrained_model_name_or_path"]
    schedule = marked_schedule(tensors)
    del tensors
    try:
        configs = ModelLocation(source, cache_dir=config.cache_dir).folder
    except ShardtrainError as error:
        raise ShardtrainError(f"{path} needs the configs of {error} Or pass --single_file_config.") from error
    pipeline_class = getattr(diffusers, read_json(configs / "model_index.json")["_class_name"])
    try:
        pipeline = pipeline_class.from_single_file(str(path), config=str(configs))
    except (SingleFileComponentError, KeyError, ValueError) as error:
        raise ShardtrainError(
            f"{path} is not a whole {pipeline_class.__name__}: {str(error).splitlines()[0].rstrip('.')}. "
            "A UNet or transformer alone is for --denoiser_name_or_path."
        ) from error
    pipeline.scheduler.register_to_config(**schedule)
    pipeline.save_pretrained(scratch)
    if prediction := pipeline.scheduler.config.get("prediction_type"):
        log.info(f"It has the configs of {source}, and predicts {prediction}. --prediction_type overrides that.")
