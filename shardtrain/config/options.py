"""The settings as options: their types, and how text becomes a value."""

import math
import types
import typing
from dataclasses import Field, dataclass, fields
from typing import Any, Literal

from shardtrain.config.schema import TrainConfig
from shardtrain.runtime.errors import did_you_mean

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
class Option:
    name: str
    section: str
    kind: type
    choices: tuple[str, ...]
    is_list: bool
    is_optional: bool
    field: Field[Any]

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, *self.field.metadata["aliases"])

    def parse(self, text: str) -> Any:
        """One value, or one item of a list. Raises ValueError with the cause."""
        if self.choices:
            return self._choice(text.strip().lower())
        if self.kind is str:
            return text
        if self.kind is bool:
            if text.strip().lower() not in _TRUTH:
                raise ValueError(f'"{text}" is neither true nor false')
            return _TRUTH[text.strip().lower()]
        return self._number(text)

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
        if self.kind is int:
            if not value.is_integer():
                raise ValueError(f'"{text}" is not a whole number')
            # Through float only for forms like 1e4, since a long seed would lose digits.
            value = int(text) if text.strip().lstrip("+-").isdecimal() else int(value)
        limits = self.field.metadata
        if limits["at_least"] is not None and value < limits["at_least"]:
            raise ValueError(f"{text} is less than {limits['at_least']}")
        if limits["above"] is not None and value <= limits["above"]:
            raise ValueError(f"{text} is not more than {limits['above']}")
        if limits["at_most"] is not None and value > limits["at_most"]:
            raise ValueError(f"{text} is more than {limits['at_most']}")
        return value


def _options() -> dict[str, Option]:
    options = {}
    section = ""
    for field in fields(TrainConfig):
        section = field.metadata["section"] or section
        kind: Any = field.type
        is_optional = typing.get_origin(kind) in (typing.Union, types.UnionType)
        is_list = typing.get_origin(kind) is tuple
        if is_optional or is_list:
            kind = typing.get_args(kind)[0]
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        options[field.name] = Option(
            field.name, section, str if choices else kind, choices, is_list, is_optional, field
        )
    return options


OPTIONS = _options()
BY_SPELLING = {spelling: option for option in OPTIONS.values() for spelling in option.spellings}
