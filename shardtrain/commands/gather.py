"""`shardtrain gather` turns a checkpoint into stock files. Its imports wait until it runs, for the sake of `--help`."""

import argparse
from pathlib import Path

from shardtrain.commands.libraries import quiet_libraries
from shardtrain.utils.errors import ShardtrainError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="A checkpoint, a run's folder for its newest, or a folder of .distcp files.",
    )
    parser.add_argument("--output_dir", type=Path, help="Where to write; by default into the checkpoint.")
    parser.add_argument("--dtype", choices=("fp32", "fp16", "bf16"), help="By default as stored, which is fp32.")
    parser.add_argument("--max_shard_size", default="10GB", help="Split larger models into files of this size (10GB).")
    parser.add_argument(
        "--weights", choices=("live", "ema"), help="By default both; with --pipeline the EMA if there is one."
    )
    parser.add_argument(
        "--pipeline", action="store_true", help="Assemble a whole pipeline with the base model's other files."
    )
    parser.add_argument("--base_model", help="With --pipeline: where the base model is now, if it has moved.")
    parser.add_argument("--overwrite", action="store_true", help="Replace what is in the way in --output_dir.")
    parser.add_argument("--model_config", type=Path, help="For .distcp files: the model's config.json.")
    parser.add_argument("--key_prefix", help="For .distcp files that hold the model twice: the one to take.")


def run(arguments: argparse.Namespace) -> None:
    from shardtrain.export.gather import distcp_folder, gather
    from shardtrain.export.writer import ExportOptions, parse_size
    from shardtrain.utils.tensorfile import FLOAT_CODES

    options = ExportOptions(FLOAT_CODES.get(arguments.dtype), parse_size(arguments.max_shard_size))
    if foreign := distcp_folder(arguments.checkpoint):
        if not (arguments.model_config and arguments.output_dir) or arguments.pipeline or arguments.weights:
            raise ShardtrainError(
                f"{foreign} holds .distcp files, which do not say what model they are of: pass --model_config and "
                "--output_dir, and neither --pipeline nor --weights"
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
            base_model=arguments.base_model,
            overwrite=arguments.overwrite,
        )
    for path in written:
        print(f"Wrote {path}")
