"""The `sample` command."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from shardtrain.commands.libraries import quiet_libraries
from shardtrain.config.options import OPTIONS, Option
from shardtrain.config.parsing import Settings
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.terminal import printable_message
from shardtrain.utils.text import stream_lines

# Plug-ins are imported later. Their flags are all taken, since a metric may have some.
_BUILT_IN = frozenset(OPTIONS)
_OTHER_SETTINGS = {
    *("num_validation_images", "num_frames", "seed", "use_ema", "metric_model", "reward_model", "plugin"),
    *("mixed_precision", "quantize_frozen", "cpu_offload", "timeout_seconds", "cache_dir", "variant"),
    *("denoiser_name_or_path", "controlnet_model_name_or_path", "lora_model_name_or_path"),
}
_ONLY_FOR_TRAINING = ("validation_steps", "validation_epochs", "prompt_file")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints",
        nargs="+",
        type=Path,
        metavar="RUN_OR_CHECKPOINT",
        help="Checkpoints. A run's folder stands for its newest, and RUN/best for that of --keep_best.",
    )
    parser.add_argument(
        "--output_dir", type=Path, default=Path("samples"), help="Where each call adds a numbered folder (%(default)s)."
    )
    parser.add_argument("--prompt_file", type=Path, help="A text file of prompts, one a line.")
    parser.add_argument("--no_base", action="store_true", help="Leave out the model as the run began.")
    group = parser.add_argument_group("Settings, which are by default the run's own")
    for option in _options():
        shape: dict[str, Any] = {"action": "extend", "nargs": "+"} if option.is_list else {}
        group.add_argument(
            *(f"--{spelling}" for spelling in option.spellings),
            dest=option.name,
            type=partial(_parse, option),
            metavar="|".join(option.choices) or option.kind.__name__.upper(),
            help=option.facts.help.replace("%", "%%"),
            **({"nargs": "?", "const": "true"} if option.kind is bool else shape),
        )


def run(arguments: argparse.Namespace) -> None:
    flags = _flags(arguments)
    quiet_libraries()
    from shardtrain.distributed.world import leave
    from shardtrain.training.comparison.run import sample

    for line in sample(
        arguments.checkpoints, flags, arguments.output_dir.expanduser(), with_base=not arguments.no_base
    ):
        print(printable_message(line), flush=True)
    leave()


def _options() -> list[Option]:
    return [
        option
        for name, option in OPTIONS.items()
        if name not in _ONLY_FOR_TRAINING
        if name.startswith("validation_")
        or name in _OTHER_SETTINGS
        or name not in _BUILT_IN
        or option.facts.locates in ("model", "data")
    ]


def _parse(option: Option, text: str) -> Any:
    try:
        return option.parse(text, from_shell=True)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _flags(arguments: argparse.Namespace) -> Settings:
    given = {option.name: getattr(arguments, option.name) for option in _options()}
    flags = {
        name: tuple(value) if isinstance(value, list) else value for name, value in given.items() if value is not None
    }
    if path := arguments.prompt_file:
        lines = stream_lines(path.expanduser(), None, advice="Save it as UTF-8.")
        if not (prompts := [line.strip() for line in lines if line.strip()]):
            raise ShardtrainError(f"--prompt_file: {path} has no prompts")
        flags["validation_prompt"] = (*flags.get("validation_prompt", ()), *prompts)
    return flags
