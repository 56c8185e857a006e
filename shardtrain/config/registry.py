"""Components: families, methods, algorithms, rewards, metrics, optimizers and transforms. Each kind has a registry."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, ClassVar, Generic, TypeVar

from shardtrain.config.schema import TrainConfig
from shardtrain.utils.errors import ShardtrainError, did_you_mean

Group = TypeVar("Group")


class Component:
    name: ClassVar[str]
    # The settings dataclasses that it owns.
    settings_groups: ClassVar[tuple[type, ...]] = ()
    # The fields of TrainConfig that it honours, and that some other components of its kind do not.
    honours: ClassVar[tuple[str, ...]] = ()
    # The defaults that it changes. Of a method, a family, its support, an algorithm and an optimizer, the later wins.
    defaults: ClassVar[Mapping[str, Any]] = {}
    _config: TrainConfig

    def settings(self, group: type[Group]) -> Group:
        """Return this run's values of one of `settings_groups`."""
        return self._config.of(group)

    @classmethod
    def all_settings_groups(cls) -> tuple[type, ...]:
        """Return its own settings dataclasses, and those of any components that it runs."""
        return cls.settings_groups

    @classmethod
    def setting_names(cls) -> set[str]:
        return {*cls.honours, *(each.name for group in cls.all_settings_groups() for each in fields(group))}


Entry = TypeVar("Entry", bound=type[Component])


class Registry(Generic[Entry]):
    """Components by name. `label` is how a message introduces one, such as "--method"."""

    def __init__(self, label: str, *entries: Entry) -> None:
        self.label = label
        self._entries: dict[str, Entry] = {}
        for entry in entries:
            self.register(entry)

    def register(self, entry: Entry) -> Entry:
        if self._entries.setdefault(entry.name, entry) is not entry:
            raise ShardtrainError(f"{self.label} {entry.name} is already registered")
        return entry

    def __getitem__(self, name: str) -> Entry:
        if (entry := self._entries.get(name.strip().lower())) is None:
            known = f"{', '.join(self._entries)}{did_you_mean(name, self._entries)}"
            raise ShardtrainError(f"{self.label} {name} is not supported: choose from {known}, or name its --plugin")
        return entry

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())
