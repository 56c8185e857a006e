"""The `train` command and `shardtrain.train`. Both read their settings as flags, with the same checks."""

import argparse
import gc
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folder import moved_output_dir
from shardtrain.commands.libraries import quiet_libraries
from shardtrain.commands.settings import import_plugins, read_settings
from shardtrain.config.options import BY_SPELLING
from shardtrain.config.parsing import Settings, add_training_flags
from shardtrain.distributed.faults.failure import exit_with
from shardtrain.utils.errors import ShardtrainError, did_you_mean
from shardtrain.utils.log import outlive_closed_logs, show_messages_of_rank_zero


def run(arguments: argparse.Namespace) -> None:
    outlive_closed_logs()
    settings = _settings(arguments)
    gc.disable()  # Collecting garbage among the libraries' objects would take a fifth of the time to import them.
    quiet_libraries()
    from shardtrain.distributed.world import leave
    from shardtrain.training.run import train as run_stages

    gc.freeze()
    gc.enable()
    run_stages(settings)
    leave()


def train(config: str | os.PathLike[str] | None = None, **settings: Any) -> Path | None:
    """Train as `shardtrain train` does. Under a launcher, every rank must call this.

    Example:
        shardtrain.train("configs/flux_lora.yaml", train_data_dir="photos", validation_prompt=["a cat"])

    Args:
        config: a YAML file of settings.
        settings: flags by their names, which win over the file. None leaves one out.

    Returns:
        The output folder, or None if the run was asked to stop before its end.

    Raises:
        ShardtrainError: for what the user can mend. Once several ranks have met, a failure ends the job instead.
    """
    show_messages_of_rank_zero()
    argv = list(_flags({"config": config, **settings}))
    import_plugins(argv)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_training_flags(parser)
    try:
        arguments, unknown = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise ShardtrainError(str(error)) from error
    if unknown:
        name = unknown[0].partition("=")[0].lstrip("-")
        raise ShardtrainError(f'unknown setting "{name}"{did_you_mean(name, BY_SPELLING)}')
    # No flag can say that a list is empty.
    for name, value in settings.items():
        if value in ([], ()) and name in BY_SPELLING and BY_SPELLING[name].is_list:
            setattr(arguments, BY_SPELLING[name].name, [])
    return _run_in_program(_settings(arguments))


def _settings(arguments: argparse.Namespace) -> Settings:
    settings = read_settings(arguments)
    if arguments.config and settings.get("resume_from_checkpoint") and "output_dir" not in arguments:
        settings |= moved_output_dir(arguments.config, settings.get("output_dir"))
    return settings


def _flags(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, given in settings.items():
        values = given if isinstance(given, list | tuple) else [] if given is None else [given]
        if len(values) > 1 and name in BY_SPELLING and not BY_SPELLING[name].is_list:
            raise ShardtrainError(f"{name} takes one value, and not {len(values)}")
        for value in values:
            yield f"--{name}={json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict) else value}"


def _run_in_program(settings: Settings) -> Path | None:
    quiet_libraries()
    import torch.distributed as dist

    from shardtrain.distributed.world import leave
    from shardtrain.training.run import train as run_stages

    if dist.is_initialized():
        return run_stages(settings)  # The process group is the caller's, and so is ending it.
    try:
        result = run_stages(settings)
    except BaseException as error:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            leave()  # Otherwise the watchdog would end a program that goes on.
        elif isinstance(error, Exception):
            exit_with(error)
        raise
    leave()
    return result
