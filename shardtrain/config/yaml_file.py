"""This module reads YAML files, and names the line of any mistake."""

import re
from pathlib import Path

import yaml

from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.text import read_lines

_MAX_CONFIG_BYTES = 1 << 20


def compose_yaml(path: Path) -> yaml.Node | None:
    """Return the file as a tree of text. A setting's own type decides what `no`, `1e-5` or `007` means."""
    if path.is_file() and path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ShardtrainError(f"{path}: larger than the limit of 1 MiB for a config")
    # Released versions accept the no-break space that a web page leaves after a key, which YAML itself does not.
    text = re.sub(r"(?m)^( *[\w-]+:)\xa0", r"\1 ", "".join(read_lines(path)))
    try:
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Put a Windows path in single quotes." if "escape" in str(error.problem) else ""
        raise ShardtrainError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ShardtrainError(f"{path}: not valid YAML: {error}") from error


def plain_text(node: yaml.Node, path: Path) -> str:
    """Return a scalar's text. Nothing else may be spelled out, since a few aliases can stand for gigabytes."""
    if not isinstance(node, yaml.ScalarNode):
        raise ShardtrainError(f"{path}, line {node.start_mark.line + 1}: expected a plain value")
    return node.value
