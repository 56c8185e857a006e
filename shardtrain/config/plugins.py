"""Importing plug-ins. That comes before the settings are read, since they may bring flags of their own."""

import argparse
import sys
import traceback
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from shardtrain.config.options import OPTIONS
from shardtrain.config.parsing import read_yaml
from shardtrain.utils.errors import ShardtrainError

_ENTRY_POINTS = "shardtrain.plugins"


def plugins_named_in(argv: Sequence[str]) -> Sequence[str]:
    """Return the plug-ins of a command line, or else those of its config. Mistakes are left to the real parser."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", nargs="*", action="extend", default=[])
    parser.add_argument("--config", nargs="?", type=Path)
    found, _ = parser.parse_known_args(argv)
    # A config that is a pipe can be read only once.
    if found.plugin or not (found.config and found.config.is_file()):
        return [OPTIONS["plugin"].parse(name, from_shell=True) for name in found.plugin]
    return read_yaml(found.config, only="plugin").get("plugin", ())


def installed_plugins() -> list[str]:
    return sorted({point.module for point in entry_points(group=_ENTRY_POINTS)})


def installed_plugins_of(classes: Iterable[type]) -> list[str]:
    """Return the installed plug-ins whose packages define these classes."""
    packages = {each.__module__.partition(".")[0] for each in classes}
    return [name for name in installed_plugins() if name.partition(".")[0] in packages]


def load_plugins(names: Iterable[str]) -> None:
    """Import each plug-in, unless it has been."""
    for name in names:
        try:
            if name.endswith(".py"):
                _import_file(Path(name).resolve())
            else:
                import_module(name)
        except Exception as error:
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
            place = f" ({own[0].filename}, line {own[0].lineno})" if own else ""
            raise ShardtrainError(f"cannot load the plug-in {name}: {type(error).__name__}: {error}{place}") from error


def _import_file(path: Path) -> None:
    # Named after its whole path, it can hide no other module, whatever the file is called.
    name = f"plugin:{path}".replace(".", "_")
    if name not in sys.modules and (spec := spec_from_file_location(name, path)) and spec.loader:
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
