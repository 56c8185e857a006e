"""The `gather` command, which turns a checkpoint into stock files. It imports late, to keep `--help` quick."""

import argparse
from functools import partial
from pathlib import Path

from shardtrain.commands.libraries import quiet_libraries
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import silenced
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.terminal import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, help="A checkpoint, a run's folder for its newest, or a folder of .distcp files."
    )
    parser.add_argument("--output_dir", type=Path, help="Where to write; by default into the checkpoint.")
    parser.add_argument(
        "--dtype", choices=("fp32", "fp16", "bf16"), help="By default as stored: fp32, or with --merge as the base."
    )
    parser.add_argument("--max_shard_size", default="10GB", help="Split larger models into files of this size (10GB).")
    parser.add_argument(
        "--weights", choices=("live", "ema"), help="By default both; with --pipeline or --merge the EMA, if any."
    )
    parser.add_argument(
        "--pipeline", action="store_true", help="Assemble a whole pipeline with the base model's other files."
    )
    parser.add_argument("--merge", action="store_true", help="Fold a LoRA into the base models that it adapts.")
    parser.add_argument(
        "--format", choices=("diffusers", "comfyui"), default="diffusers", help="Whose key names a LoRA's file has."
    )
    parser.add_argument(
        "--base_model", help="With --pipeline or --merge: the base model's folder or file, if it has moved."
    )
    parser.add_argument(
        "--denoiser_name_or_path", help="With --pipeline or --merge: where the run's own denoiser is, if it has moved."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace what is in the way in --output_dir.")
    parser.add_argument("--model_config", type=Path, help="For .distcp files: the model's config.json.")
    parser.add_argument("--key_prefix", help="For .distcp files that hold the model twice: the one to take.")


def run(arguments: argparse.Namespace) -> None:
    from shardtrain.export.gather import distcp_folder, gather
    from shardtrain.export.writer import ExportOptions, parse_size
    from shardtrain.utils.tensorfile import FLOAT_CODES

    options = ExportOptions(FLOAT_CODES.get(arguments.dtype), parse_size(arguments.max_shard_size))
    denoiser = arguments.denoiser_name_or_path
    if foreign := distcp_folder(arguments.checkpoint):
        if not (arguments.model_config and arguments.output_dir) or arguments.pipeline or arguments.weights:
            raise ShardtrainError(
                f"{foreign} holds .distcp files, which do not say what model they are of: pass --model_config and "
                "--output_dir, and neither --pipeline nor --weights"
            )
        if arguments.merge or arguments.format != "diffusers" or arguments.base_model or denoiser:
            raise ShardtrainError(
                f"{foreign} holds .distcp files: --merge, --format, --base_model and --denoiser_name_or_path are for "
                "shardtrain's own checkpoints"
            )
        quiet_libraries()
        from shardtrain.export.distcp import convert

        convert(
            foreign,
            arguments.model_config,
            arguments.output_dir,
            key_prefix=arguments.key_prefix,
            options=options,
            overwrite=arguments.overwrite,
        )
        written = [arguments.output_dir]
    elif arguments.model_config or arguments.key_prefix:
        raise ShardtrainError(
            f"--model_config and --key_prefix are for .distcp files, and {arguments.checkpoint} has none"
        )
    else:
        written = gather(
            arguments.checkpoint,
            arguments.output_dir,
            options=options,
            weights=arguments.weights,
            pipeline=arguments.pipeline,
            merge=arguments.merge,
            for_comfyui=arguments.format == "comfyui",
            base_model=_base_folder(arguments),
            find_denoiser=partial(_find_denoiser, denoiser) if denoiser else None,
            fingerprint=_fingerprint,
            overwrite=arguments.overwrite,
        )
    for path in written:
        print(f"Wrote {printable(str(path))}")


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
