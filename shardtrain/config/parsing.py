"""From flags and YAML to the settings that the user gave."""

import argparse
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from shardtrain.config.options import BY_SPELLING, OPTIONS, Option
from shardtrain.config.schema import TrainConfig
from shardtrain.runtime.errors import ShardtrainError, did_you_mean
from shardtrain.runtime.text import read_lines

Settings = dict[str, Any]

_MAX_CONFIG_BYTES = 1 << 20


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="A YAML file whose keys are these flags. The command line wins.")
    groups = {
        section: parser.add_argument_group(section) for section in dict.fromkeys(o.section for o in OPTIONS.values())
    }
    for option in OPTIONS.values():
        shape: dict[str, Any] = {"metavar": "|".join(option.choices) or option.kind.__name__.upper()}
        if option.is_list:
            shape |= {"nargs": "+", "action": "extend"}
        elif option.kind is bool:
            shape |= {"nargs": "?", "const": True}
        groups[option.section].add_argument(
            *(f"--{spelling}" for spelling in option.spellings),
            dest=option.name,
            type=partial(_parse_flag, option),
            default=argparse.SUPPRESS,
            help=option.field.metadata["help"].replace("%", "%%"),
            **shape,
        )


def given_settings(arguments: argparse.Namespace) -> Settings:
    """Only what the user set, since the defaults depend on the model."""
    flags = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in vars(arguments).items()
        if name in OPTIONS
    }
    return {**(read_yaml(arguments.config) if arguments.config else {}), **flags}


def _parse_flag(option: Option, text: str) -> Any:
    try:
        return option.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def compose_yaml(path: Path) -> yaml.Node | None:
    """The file as a tree of text. A setting's own type decides what `no`, `1e-5` or `007` means."""
    if path.is_file() and path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ShardtrainError(f"{path}: larger than the limit of 1 MiB for a config")
    try:
        return yaml.compose("".join(read_lines(path)), Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Put a Windows path in single quotes." if "escape" in str(error.problem) else ""
        raise ShardtrainError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ShardtrainError(f"{path}: not valid YAML: {error}") from error


def read_yaml(path: Path) -> Settings:
    root = compose_yaml(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ShardtrainError(f'{path}: expected lines like "learning_rate: 1e-5"')
    settings: Settings = {}
    seen = set()
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        spelling = str(key.value).strip().lstrip("-").replace("-", "_").lower()
        if spelling not in BY_SPELLING:
            raise ShardtrainError(f'{place}: unknown setting "{key.value}"{did_you_mean(spelling, BY_SPELLING)}')
        option = BY_SPELLING[spelling]
        if option.name in seen:
            raise ShardtrainError(f"{place}: {option.name} is set twice")
        seen.add(option.name)
        try:
            if not node.tag.endswith(":null"):
                settings[option.name] = _parse_node(option, node)
            elif option.is_optional:
                settings[option.name] = None
        except ValueError as error:
            raise ShardtrainError(f"{place}: {option.name}: {error}") from error
    return settings


def _parse_node(option: Option, node: yaml.Node) -> Any:
    items = node.value if option.is_list and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError("expected a plain value. Put text in quotes if it has a colon or brackets.")
    values = tuple(option.parse(item.value) for item in items)
    return values if option.is_list else values[0]


def recorded_settings(config: TrainConfig, leave_out: Iterable[str] = ()) -> Settings:
    """The config as plain data, without secrets."""
    hidden = {*leave_out, *(name for name, option in OPTIONS.items() if option.field.metadata["secret"])}
    values = {name: getattr(config, name) for name in OPTIONS if name not in hidden}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=1000)
