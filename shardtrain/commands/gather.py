"""The `gather` command, which turns a checkpoint into stock files. It imports late, to keep `--help` quick."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shardtrain.commands.libraries import quiet_libraries
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import silenced
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.terminal import printable

if TYPE_CHECKING:
    from shardtrain.export.writer import ExportOptions


# The flags for one kind of input alone, and those that say what is made of our own checkpoints and of a LoRA's file.
_FOR_DISTCP = ("model_config", "key_prefix")
_FOR_A_FILE = ("variant", "single_file_config", "expert")
_NOT_FOR_DISTCP = ("merge", "single_file", "lora_scale", "weight_name", "base_model", "denoiser_name_or_path")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="A checkpoint, a run's folder for its newest, RUN/best, a LoRA's file, or a folder of .distcp files.",
    )
    parser.add_argument("--output_dir", type=Path, help="Where to write; by default into the checkpoint.")
    parser.add_argument("--weight_name", help="The name of an adapter's file, or of the --single_file.")
    parser.add_argument(
        "--dtype", choices=("fp32", "fp16", "bf16"), help="By default fp32 for what was trained, else as the base."
    )
    parser.add_argument("--max_shard_size", default="10GB", help="Split larger models into files of this size (10GB).")
    parser.add_argument(
        "--weights", choices=("live", "ema"), help="By default both, or the EMA where only one model is written."
    )
    parser.add_argument(
        "--pipeline", action="store_true", help="Assemble a whole pipeline with the base model's other files."
    )
    parser.add_argument("--merge", action="store_true", help="Fold a LoRA into the base models that it adapts.")
    parser.add_argument("--lora_scale", type=float, help="The strength of a LoRA that is merged (1).")
    parser.add_argument(
        "--single_file", action="store_true", help="Write a fine-tune or a merged LoRA as the one file of ComfyUI."
    )
    parser.add_argument(
        "--format", choices=("diffusers", "comfyui"), default="diffusers", help="Whose key names a LoRA's file has."
    )
    parser.add_argument(
        "--base_model", help="The base model of a LoRA's file, or of a checkpoint if it has moved: folder, id or file."
    )
    parser.add_argument(
        "--denoiser_name_or_path", help="A denoiser to merge a LoRA's file into, or a run's own if it has moved."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace what is in the way in --output_dir.")
    parser.add_argument("--variant", help="For a LoRA's file: the variant of the base model's weights, such as fp16.")
    parser.add_argument("--single_file_config", help="For a LoRA's file: the configs of a base model that is one file.")
    parser.add_argument("--expert", choices=("high", "low"), help="For a LoRA's file: which of Wan 2.2's it adapts.")
    parser.add_argument("--model_config", type=Path, help="For .distcp files: the model's config.json.")
    parser.add_argument("--key_prefix", help="For .distcp files that hold the model twice: the one to take.")


def run(arguments: argparse.Namespace) -> None:
    from shardtrain.export.gather import distcp_folder
    from shardtrain.export.writer import ExportOptions, parse_size
    from shardtrain.utils.tensorfile import FLOAT_CODES

    options, path = (
        ExportOptions(FLOAT_CODES.get(arguments.dtype), parse_size(arguments.max_shard_size)),
        arguments.checkpoint,
    )
    if path.suffix == ".safetensors" and not path.exists():
        raise ShardtrainError(f"{path}: no such file")
    foreign = None if path.is_file() else distcp_folder(path)
    if not foreign and _first_given(arguments, _FOR_DISTCP):
        raise ShardtrainError(f"--model_config and --key_prefix are for .distcp files, and {path} has none")
    if not path.is_file() and (flag := _first_given(arguments, _FOR_A_FILE)):
        raise ShardtrainError(f"{flag} is for a LoRA's file, and {path} is a checkpoint")
    for written in _convert_distcp(foreign, arguments, options) if foreign else _gather(arguments, options):
        print(f"Wrote {printable(str(written))}")


def _first_given(arguments: argparse.Namespace, names: tuple[str, ...]) -> str | None:
    values = {name: getattr(arguments, name) for name in names}
    return next((f"--{name}" for name, value in values.items() if value is not None and value is not False), None)


def _convert_distcp(folder: Path, arguments: argparse.Namespace, options: "ExportOptions") -> list[Path]:
    if not (arguments.model_config and arguments.output_dir) or arguments.pipeline or arguments.weights:
        raise ShardtrainError(
            f"{folder} holds .distcp files, which do not say what model they are of: pass --model_config and "
            "--output_dir, and neither --pipeline nor --weights"
        )
    if flag := "--format" if arguments.format != "diffusers" else _first_given(arguments, _NOT_FOR_DISTCP):
        raise ShardtrainError(f"{folder} holds .distcp files, and {flag} is for shardtrain's own checkpoints")
    quiet_libraries()
    from shardtrain.export.distcp import convert

    convert(
        folder,
        arguments.model_config,
        arguments.output_dir,
        key_prefix=arguments.key_prefix,
        options=options,
        overwrite=arguments.overwrite,
    )
    return [arguments.output_dir]


def _gather(arguments: argparse.Namespace, options: "ExportOptions") -> list[Path]:
    from shardtrain.export.gather import gather

    source, denoiser = arguments.checkpoint, arguments.denoiser_name_or_path
    wishes = {
        name: getattr(arguments, name)
        for name in ("weights", "pipeline", "merge", "single_file", "lora_scale", "weight_name", "overwrite")
    }
    wishes["for_comfyui"] = arguments.format == "comfyui"
    wishes["inputs"] = tuple(filter(Path.is_file, map(Path, filter(None, (source, arguments.base_model, denoiser)))))
    if source.is_file():
        quiet_libraries()
        from shardtrain.commands.lora_file import open_lora_file

        source = open_lora_file(arguments)
        options = replace(options, metadata=source.metadata)
    else:
        wishes["base_model"] = _base_folder(arguments)
        wishes["find_denoiser"] = partial(_find_denoiser, denoiser) if denoiser else None
    return gather(source, arguments.output_dir, options=options, fingerprint=_fingerprint, **wishes)


def _base_folder(arguments: argparse.Namespace) -> str | None:
    """Return --base_model, or its conversion if it is a single file."""
    if not (arguments.base_model and Path(arguments.base_model).is_file()):
        return arguments.base_model
    quiet_libraries()
    from shardtrain.config.groups.model import ModelSource
    from shardtrain.export.gather import open_checkpoint
    from shardtrain.families.loading.single_file import converted_folder

    with silenced():
        configs = open_checkpoint(arguments.checkpoint).manifest.run_config.get("single_file_config")
    return str(converted_folder(Path(arguments.base_model), ModelSource(single_file_config=configs)))


def _fingerprint(location: ModelLocation) -> str:
    quiet_libraries()
    from shardtrain.training.setup.base_content import fingerprint_at

    return fingerprint_at(location)


def _find_denoiser(name_or_path: str, component: str, original: ModelLocation) -> ModelLocation:
    quiet_libraries()
    from shardtrain.families.loading.own_denoiser import find_denoiser

    return find_denoiser(name_or_path, component, original, with_weights=True).location()
