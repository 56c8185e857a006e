"""Reading the settings that the user gave, from flags and YAML."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from shardtrain.config.accelerate_settings import accelerate_settings
from shardtrain.config.idle import idle_settings
from shardtrain.config.options import BY_SPELLING, OPTIONS, Option, options_by_section
from shardtrain.config.schema import TrainConfig
from shardtrain.config.scripts import NEEDING_A_METHOD, OTHER_SCRIPTS
from shardtrain.config.stock import STOCK_FLAGS, stock_note
from shardtrain.config.yaml_file import compose_yaml, pairs_of, plain_text
from shardtrain.utils.errors import ShardtrainError, did_you_mean
from shardtrain.utils.log import log

Settings = dict[str, Any]

# A run.yaml has all of these, and one that a released commit wrote lacks `cuda_graphs`.
_SIGNS_OF_A_RECORD = {"timeout_seconds", "checkpoint_format", "logging_dir", "tracker_project_name", "wrap_policy"}
_SOURCE_OPTIONS = {
    **{name: option for name, option in OPTIONS.items() if option.facts.per_source},
    "resolution": replace(OPTIONS["resolution"], is_list=True),
    # Like a learning rate, it is any positive number.
    "weight": replace(OPTIONS["learning_rate"], name="weight"),
}


class _Store(argparse.Action):
    """A flag that extends an earlier list, or overrides an earlier value as in any script, but not in silence."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        namespace.spellings = (*getattr(namespace, "spellings", ()), _spelling(option_string))
        earlier = getattr(namespace, self.dest, None)
        if isinstance(value, list):
            value = [*(earlier or ()), *value]
        elif earlier not in (None, value):
            facts = OPTIONS[self.dest].facts if self.dest in OPTIONS else None
            # Whoever names two folders expects both to be trained on.
            if facts and facts.locates in ("data", "class images"):
                raise ShardtrainError(
                    f"--{self.dest} is given twice ({earlier} and {value}), and a run takes one. "
                    "For several, list them under `datasets` in a config."
                )
            is_secret = facts and facts.secret
            log.warning(f"--{self.dest} is given twice, and the last wins" + ("" if is_secret else f": {value}"))
        setattr(namespace, self.dest, value)


class _OfOtherScript(argparse.Action):
    """A flag that shows the whole command line to be another script's."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        raise OTHER_SCRIPTS[self.dest].error(self.dest)


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, action=_Store, help="A YAML file whose keys are these flags. The command line wins."
    )
    groups = {section: parser.add_argument_group(section) for section in options_by_section()}
    for option in OPTIONS.values():
        shape: dict[str, Any] = {"metavar": "|".join(option.choices) or option.kind.__name__.upper()}
        if option.is_list:
            shape["nargs"] = "+"
        elif option.kind is bool or option.facts.was_ignored:
            shape |= {"nargs": "?", "const": "true"}
        groups[option.section].add_argument(
            *(f"--{spelling}" for spelling in option.spellings),
            *([f"--{option.name.replace('_', '-')}"] if option.facts.was_ignored else []),
            dest=option.name,
            action=_Store,
            type=partial(_parse_flag, option),
            default=argparse.SUPPRESS,
            help=option.facts.help.replace("%", "%%"),
            **shape,
        )
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for name in _unclaimed(STOCK_FLAGS):
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
        parser.add_argument(*spellings, action=_Store, nargs="*", **hidden)
    for name in _unclaimed(OTHER_SCRIPTS):
        parser.add_argument(f"--{name}", action=_OfOtherScript, nargs="*", **hidden)


def _unclaimed(names: Iterable[str]) -> list[str]:
    """Leave out the flags that a plug-in has made settings of."""
    return [name for name in names if name not in BY_SPELLING]


def given_settings(arguments: argparse.Namespace) -> Settings:
    """Return only what the user set, since the defaults depend on the model."""
    flags = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in vars(arguments).items()
        if name in OPTIONS
    }
    from_file = read_yaml(arguments.config) if arguments.config else {}
    given = overridden(from_file, flags)
    for spelling in getattr(arguments, "spellings", ()):
        if spelling in NEEDING_A_METHOD and spelling not in OPTIONS and "method" not in given:
            raise NEEDING_A_METHOD[spelling].error(spelling)
    for name in _unclaimed(STOCK_FLAGS):
        if name in arguments:
            log.info(stock_note(name, " ".join(getattr(arguments, name)) or "true"))
    if dropped := [name for name, value in from_file.items() if value and name not in given]:
        log.info(f"The command line overrules {', '.join(dropped)} in {arguments.config}.")
    # Not kept: what it asked for is recorded, and the file may be gone by the next run.
    path = given.pop("accelerate_config", None)
    return accelerate_settings(Path(path) if path else None, given) | given


def overridden(weaker: Settings, stronger: Settings) -> Settings:
    # A switch that is off asks for nothing, except for this one, which then means `--recompute off`.
    asked = [name for name, value in stronger.items() if value or name == "gradient_checkpointing"]
    displaced = {name for given in asked for name in OPTIONS[given].facts.displaces}
    return {name: value for name, value in weaker.items() if name not in displaced} | stronger


def _parse_flag(option: Option, text: str) -> Any:
    try:
        if option.kind is dict:
            return _parse_source(yaml.compose(text, Loader=yaml.SafeLoader))
        if option.name == "validation_image" and text.startswith(("http://", "https://")):
            raise ValueError("it takes local files, so download the picture and give its path")
        return option.parse(text, from_shell=True)
    except (ValueError, yaml.YAMLError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def read_yaml(path: Path, only: str | None = None) -> Settings:
    root = compose_yaml(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ShardtrainError(f'{path}: expected lines like "learning_rate: 1e-5"')
    settings: Settings = {}
    seen = set()
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        spelling = _spelling(plain_text(key, path))
        if only not in (None, spelling):
            continue
        if spelling in STOCK_FLAGS and spelling not in BY_SPELLING:
            if not node.tag.endswith(":null"):
                log.info(stock_note(spelling, plain_text(node, path)))
            continue
        if spelling not in BY_SPELLING:
            if script := OTHER_SCRIPTS.get(spelling):
                raise ShardtrainError(f"{place}: {script.error(spelling)}")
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
    return _migrated(settings) if settings.keys() >= _SIGNS_OF_A_RECORD and "cuda_graphs" not in settings else settings


def _migrated(record: Settings) -> Settings:
    """Drop the defaults that released commits recorded, but that mean something when they are set.

    `reference_image_column` stays, since it is all that makes Flux.2 an editor.
    """
    unset = [name for name in record if OPTIONS[name].facts.recorded == "if set" and name != "reference_image_column"]
    return {name: value for name, value in record.items() if not (name in unset and OPTIONS[name].is_default(value))}


def _parse_node(option: Option, node: yaml.Node) -> Any:
    items = node.value if option.is_list and isinstance(node, yaml.SequenceNode) else [node]
    if not items and option.facts.usually_one:
        raise ValueError("expected at least one value")
    if option.kind is dict:
        return tuple(map(_parse_source, items))
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError("expected a plain value. Put text in quotes if it has a colon or brackets.")
    values = tuple(option.parse(item.value) for item in items)
    return values if option.is_list else values[0]


def _parse_source(node: yaml.Node | None) -> Settings:
    """Parse one entry of `datasets` into plain data, which can be recorded as it is."""
    if not isinstance(node, yaml.MappingNode):
        raise ValueError('expected a list of sources, each like "- train_data_dir: photos"')
    source: Settings = {}
    for key, value in pairs_of(node):
        spelling = _spelling(key.value) if isinstance(key, yaml.ScalarNode) else ""
        option = _SOURCE_OPTIONS.get(BY_SPELLING[spelling].name if spelling in BY_SPELLING else spelling)
        place = f'"{spelling}" in line {key.start_mark.line + 1}'
        if option is None:
            hint = (
                ": it is one for the whole run" if spelling in BY_SPELLING else did_you_mean(spelling, _SOURCE_OPTIONS)
            )
            raise ValueError(f"{place} is no setting of a source{hint}")
        if option.name in source:
            raise ValueError(f"{place} is set twice")
        try:
            parsed = None if value.tag.endswith(":null") else _parse_node(option, value)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        if parsed is not None or option.is_optional:
            source[option.name] = option.recorded(parsed)
    return source


def _spelling(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_").lower()


def recorded_settings(config: TrainConfig, leave_out: Iterable[str] = ()) -> Settings:
    """Return the config as plain data, without secrets. Given back, it is the same run."""
    # Recorded, idle defaults would look as if they had acted.
    hidden = {*leave_out, *(idle_settings(config).keys() - config.given.keys())}

    def is_recorded(option: Option, value: Any) -> bool:
        if option.facts.recorded == "if set":
            return option.name in config.given or not option.is_default(value)
        return option.facts.recorded == "always" and not option.facts.secret

    values = {name: value for name, value in config.flat().items() if name not in hidden}
    return {name: OPTIONS[name].recorded(value) for name, value in values.items() if is_recorded(OPTIONS[name], value)}


def to_yaml(settings: Settings) -> str:
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=1000)
    # PyYAML writes this one as it is, and reads it as a line break.
    return yaml.safe_dump(settings, sort_keys=False, width=1000) if "\x85" in text else text
