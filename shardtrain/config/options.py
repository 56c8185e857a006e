"""Settings dataclasses as flags, and a flag's text as a value."""

import math
import os
import types
import typing
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields, replace
from string import Template
from typing import Any, Literal, TypeVar

from shardtrain.utils.errors import ShardtrainError, did_you_mean

Group = TypeVar("Group", bound=type)

_LARGEST_FP32 = 3e38
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


@dataclass(frozen=True)
class Facts:
    """All that is known of a setting beside its type and default. No other table names settings."""

    help: str
    # The heading that it and the settings after it stand under, if not their group's.
    section: str | None = None
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    aliases: tuple[str, ...] = ()
    # Whether it may name a file or a folder, and so has `~` and variables expanded.
    path: bool = False
    # Whether it is never written out.
    secret: bool = False
    # Whether it takes any value in a run that has no use for it, as it does in diffusers' scripts.
    was_ignored: bool = False
    # Whether a list of one value is recorded as that value.
    usually_one: bool = False
    # Whether it names a folder within the run's, and so may not lead out of it.
    names_folder: bool = False
    # It has no effect without all of the first, or with any of the second. Each is a name, or a name and a value.
    needs: tuple[str, ...] = ()
    idle_with: tuple[str, ...] = ()
    # The settings that are dropped from the defaults if a config sets this one, and from a config if a flag does.
    displaces: tuple[str, ...] = ()
    # Whether run.yaml has it. "if set" is for one whose mere presence means something. "never" is for a short way to
    # write others, and for what concerns only one start.
    recorded: Literal["always", "if set", "never"] = "always"
    # Whether an entry of `datasets` may have its own, and whether each node may.
    per_source: bool = False
    per_node: bool = False
    # What it gives the place of. That may move between starts, since its content is compared.
    locates: Literal["data", "class images", "model"] | None = None
    # Whether the trained weights depend on it beyond rounding. By default its group says.
    changes_result: bool | None = None
    # Whether a resume that changes it chooses its layout anew.
    decides_layout: bool = False


def setting(default: Any, help: str, **facts: Any) -> Any:
    """Declare a field of a settings group. The keywords are the fields of `Facts`, such as `at_least` or `path`."""
    known = Facts(help, **facts)
    return field(default=default, repr=not known.secret, metadata={"facts": known})


class Invalid(str):
    """What is wrong with a value, kept in its place until it is known whether the run uses it."""


@dataclass(frozen=True)
class Option:
    name: str
    section: str
    kind: type
    choices: tuple[str, ...]
    is_list: bool
    is_optional: bool
    default: Any
    facts: Facts

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, *self.facts.aliases)

    def is_default(self, value: Any) -> bool:
        return self.recorded(value) == self.recorded(self.default)

    def parse(self, text: str, *, from_shell: bool = False) -> Any:
        """Parse one value, or one item of a list. Raise ValueError with the cause."""
        try:
            return self._parse(text, from_shell)
        except ValueError as error:
            if self.facts.was_ignored:
                return Invalid(error)
            raise

    def _parse(self, text: str, from_shell: bool) -> Any:
        if self.facts.path:
            return _expanded(text, variables=not from_shell)
        if self.choices:
            return self._choice(text.strip().lower())
        if self.kind is str:
            return self._text(text)
        if self.kind is bool:
            if self.name == "aspect_ratio_buckets" and "," in text:
                return text  # It is a list in diffusers' newer scripts, and becomes --bucket_list.
            if text.strip().lower() not in _TRUTH:
                raise ValueError(f'"{text}" is neither true nor false')
            return _TRUTH[text.strip().lower()]
        return self._number(text)

    def recorded(self, value: Any) -> Any:
        """Return a value as plain data."""
        if not isinstance(value, tuple):
            return value
        return value[0] if len(value) == 1 and self.facts.usually_one else list(value)

    def _text(self, text: str) -> str:
        try:
            # JSON writes a character such as an emoji as two escapes, which PyYAML leaves apart.
            text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
        except UnicodeDecodeError as error:
            raise ValueError(f"character {error.start // 2 + 1} is not valid UTF-8") from None
        if self.facts.names_folder and (text.startswith("/") or ".." in text.split("/") or "\0" in text):
            raise ValueError(f'"{text}" also names a folder, and would lead out of the run\'s')
        return text

    def _choice(self, text: str) -> str:
        # Tools that rewrite YAML turn `no`, `on` and `off` into booleans.
        same = [choice for choice in self.choices if choice == text or _TRUTH.get(choice, 2) == _TRUTH.get(text)]
        if not same:
            raise ValueError(f'"{text}" is not one of {", ".join(self.choices)}{did_you_mean(text, self.choices)}')
        return same[0]

    def _number(self, text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise ValueError(f'"{text}" is not a number') from None
        if not math.isfinite(value):
            raise ValueError(f'"{text}" is not a finite number')
        if self.kind is float and abs(value) > _LARGEST_FP32:
            raise ValueError(f"{text} is more than fp32 can hold")
        if self.kind is int:
            if not value.is_integer():
                raise ValueError(f'"{text}" is not a whole number')
            # Through float only for forms like 1e4, since a long seed would lose digits.
            value = int(text) if text.strip().lstrip("+-").isdecimal() else int(value)
        limits = self.facts
        if limits.at_least is not None and value < limits.at_least:
            raise ValueError(f"{text} is less than {limits.at_least}")
        if limits.above is not None and value <= limits.above:
            raise ValueError(f"{text} is not more than {limits.above}")
        if limits.at_most is not None and value > limits.at_most:
            raise ValueError(f"{text} is more than {limits.at_most}")
        if limits.below is not None and value >= limits.below:
            raise ValueError(f"{text} is not less than {limits.below}")
        return value


def _expanded(path: str, *, variables: bool) -> str:
    """Expand what a shell would. It leaves the `~` of `--flag=~/x` alone, but has had its turn at the variables."""
    if "\0" in path:
        raise ValueError("a path cannot have a null character")
    # A name that really has these characters means itself.
    if os.path.lexists(path):
        return path
    if variables:
        template = Template(path)
        if unset := [name for name in template.get_identifiers() if not os.environ.get(name)]:
            raise ValueError(f"the variable {unset[0]} is not set. Write $$ for a dollar sign.")
        path = template.safe_substitute(os.environ)
    return os.path.expanduser(path)  # noqa: PTH111 - pathlib would also rewrite the rest of the text


# Every flag by its name, and by each of its spellings.
OPTIONS: dict[str, Option] = {}
BY_SPELLING: dict[str, Option] = {}


def settings_group(section: str, *, changes_result: bool = True) -> Callable[[Group], Group]:
    """Make the `setting` fields of a dataclass flags and YAML keys, under the heading `section`."""

    def register(group: Group) -> Group:
        heading = section
        for declared in fields(group):
            if declared.metadata and declared.name in group.__annotations__:
                facts = declared.metadata["facts"]
                heading = facts.section or heading
                if facts.changes_result is None:
                    facts = replace(facts, changes_result=changes_result)
                option = _option(declared, typing.get_type_hints(group)[declared.name], heading, facts)
                if taken := BY_SPELLING.keys() & set(option.spellings):
                    raise ShardtrainError(f"{group.__name__}: --{min(taken)} is already a flag")
                OPTIONS[option.name] = option
                BY_SPELLING.update(dict.fromkeys(option.spellings, option))
        return group

    return register


def _option(declared: Field[Any], kind: Any, section: str, facts: Facts) -> Option:
    is_optional = typing.get_origin(kind) in (typing.Union, types.UnionType)
    is_list = typing.get_origin(kind) is tuple
    if is_optional or is_list:
        kind = typing.get_args(kind)[0]
    choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
    if not choices and kind not in (bool, int, float, str, dict):
        raise ShardtrainError(f"{declared.name}: a setting is a bool, int, float, str or Literal, or a tuple of such")
    return Option(
        declared.name, section, str if choices else kind, choices, is_list, is_optional, declared.default, facts
    )


def options_by_section() -> dict[str, list[Option]]:
    sections: dict[str, list[Option]] = {}
    for option in OPTIONS.values():
        sections.setdefault(option.section, []).append(option)
    return sections
