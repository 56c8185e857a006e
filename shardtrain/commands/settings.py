"""The settings of a command, read in two steps since plug-ins may bring flags of their own."""

import argparse
from collections.abc import Sequence

from shardtrain.commands.libraries import quiet_libraries
from shardtrain.config.parsing import Settings, given_settings
from shardtrain.config.plugins import installed_plugins, load_plugins, plugins_named_in


def import_plugins(argv: Sequence[str]) -> None:
    """Import the installed plug-ins, and those that a command line names. Call this before making its parser."""
    _import([*installed_plugins(), *plugins_named_in(argv)])


def read_settings(arguments: argparse.Namespace) -> Settings:
    settings = given_settings(arguments)
    # A config that is a pipe has not been read until now.
    _import(settings.get("plugin", ()))
    return settings


def _import(plugins: Sequence[str]) -> None:
    if plugins:
        quiet_libraries()
        load_plugins(plugins)
