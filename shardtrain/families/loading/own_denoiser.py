"""The model of --denoiser_name_or_path. A single file is converted to a folder, once."""

import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import diffusers

from shardtrain.cache.folders import convert_once
from shardtrain.families.loading.denoiser_file import DenoiserFile
from shardtrain.families.loading.single_file import marked_schedule
from shardtrain.sharding.weights.blueprint import empty_model
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.files import read_json, write_json
from shardtrain.utils.log import format_bytes, log
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.stamps import file_stamp
from shardtrain.utils.tensorfile import encode_header, widest_first, write_file
from shardtrain.utils.tensors import bytes_of


@dataclass(frozen=True)
class OwnDenoiser:
    """A denoiser that takes the place of one of the base model's."""

    # The component that it stands for, and where the base model has its own.
    component: str
    original: ModelLocation
    # A model's folder, or a pipeline's.
    source: ModelLocation
    # The single file, if `from_single_file` can load it.
    stock_file: str | None = None
    # What a single file says of the scheduler.
    schedule: dict[str, Any] = field(default_factory=dict)

    def location(self) -> ModelLocation:
        found = self.source.component(self.component)
        if not found.holds(self.component):
            raise ShardtrainError(
                f"--denoiser_name_or_path: {found} has neither a config.json nor a {self.component} folder with one. "
                "If the model is a single file, download it and name the file."
            )
        kind, wanted = (each.config().get("_class_name") for each in (found, self.original))
        if kind != wanted:
            raise ShardtrainError(
                f"--denoiser_name_or_path: {found} is {f'a {kind}' if kind else 'no diffusers model'}, "
                f"and the base model's {self.component} is a {wanted}"
            )
        return found


def find_denoiser(name_or_path: str, component: str, original: ModelLocation, *, with_weights: bool) -> OwnDenoiser:
    """Find the denoiser to use instead of `original`, whose config a single file takes."""
    path = Path(name_or_path)
    if not path.is_file():
        if path.suffix in (".safetensors", ".gguf", ".ckpt") and not path.exists():
            raise ShardtrainError(f"--denoiser_name_or_path: {path}: no such file. One on the Hub must be downloaded.")
        source = ModelLocation(name_or_path, variant=original.variant, cache_dir=original.cache_dir)
        return OwnDenoiser(component, original, source.pinned())

    config = {key: value for key, value in original.config().items() if key != "_name_or_path"}
    if (model_class := getattr(diffusers, str(config.get("_class_name")), None)) is None:
        raise ShardtrainError(f"{original}: its config.json names no class of diffusers")
    # It described the base model's own weights.
    config.pop("quantization_config", None)
    file = DenoiserFile(path, empty_model(model_class, config))
    if file.other_parts:
        log.warning(f"{path}: only its denoiser is used, and not its {first_few(file.other_parts)}")
    source = ModelLocation(str(_converted(path, file, config))).pinned() if with_weights else original
    stock_file = name_or_path if file.suits_stock_loader else None
    return OwnDenoiser(component, original, source, stock_file, marked_schedule(file.marks))


def warn_of_other_prediction(denoiser: OwnDenoiser, scheduler_config: dict[str, Any]) -> None:
    """Warn of a denoiser that was tuned to another target, such as v, which its architecture does not show."""
    location = denoiser.location()
    pipeline = replace(location, subfolder="").folder if location.subfolder else location.folder.parent
    if (path := pipeline / "scheduler/scheduler_config.json").is_file():
        own, used = (each.get("prediction_type", "epsilon") for each in (read_json(path), scheduler_config))
        if own != used and location != denoiser.original:
            log.warning(
                f"the scheduler beside {location} predicts {own}, and the base model's {used}. "
                f"The base model's is used, unless you pass --prediction_type {own}."
            )


def _converted(path: Path, file: DenoiserFile, config: dict[str, Any]) -> Path:
    """Return the folder in the user's cache, made now if this version of the file has none."""

    def convert(folder: Path, scratch: Path) -> None:
        specs = widest_first(file.specs())
        needed = sum(spec.nbytes for spec in specs.values())
        log.info(f"Converting {path} to {folder}. This is done once, and takes {format_bytes(needed)} of disk.")
        if needed > (free := shutil.disk_usage(scratch).free):
            raise OSError(f"only {format_bytes(free)} are free")
        tensors = (bytes_of(file.read(name)) for name in specs)
        write_file(scratch / "diffusion_pytorch_model.safetensors", encode_header(specs, {}), tensors)
        write_json(scratch / "config.json", config)

    return convert_once(path, f"{file_stamp(path.resolve())}|{json.dumps(config, sort_keys=True)}", convert)
