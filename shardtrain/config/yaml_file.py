"""Reading YAML files, with the line of any mistake."""

import re
from contextlib import suppress
from itertools import chain
from pathlib import Path

import yaml

from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_at_most
from shardtrain.utils.text import decode_lines

MAX_CONFIG_BYTES = 1 << 20


def compose_yaml(path: Path) -> yaml.Node | None:
    """Return the file as a tree of text. A setting's own type decides what `no`, `1e-5` or `007` means."""
    content = read_at_most(path, MAX_CONFIG_BYTES, "a config")
    text = "".join(decode_lines(content, path, None, advice="save it as UTF-8"))
    try:
        root = _composed(text)
        if root and _expanded_size(root, {}) > MAX_CONFIG_BYTES:
            raise ShardtrainError(f"{path}: with its aliases spelled out, larger than the limit of 1 MiB for a config")
        return root
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Put a Windows path in single quotes." if "escape" in str(error.problem) else ""
        raise ShardtrainError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError, OverflowError, ValueError) as error:
        raise ShardtrainError(f"{path}: not valid YAML: {error}") from error


def _composed(text: str) -> yaml.Node | None:
    """Compose YAML. If it is not valid, try without the no-break spaces that a web page leaves after keys."""
    with suppress(yaml.MarkedYAMLError):
        if not isinstance(root := yaml.compose(text, Loader=yaml.SafeLoader), yaml.ScalarNode):
            return root
    return yaml.compose(re.sub(r"(?m)^( *[\w-]+:)\xa0", r"\1 ", text), Loader=yaml.SafeLoader)


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 1
    if node not in known:
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[node] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[node]


def plain_text(node: yaml.Node, path: Path) -> str:
    """Return a scalar's text. Nothing else may be spelled out, since a few aliases can stand for gigabytes."""
    if not isinstance(node, yaml.ScalarNode):
        raise ShardtrainError(f"{path}, line {node.start_mark.line + 1}: expected a plain value")
    return node.value


def pairs_of(node: yaml.MappingNode) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return a mapping's keys and values, with those that a merge key `<<` brings and that it lacks itself."""
    pairs = [(key, value) for key, value in node.value if not key.tag.endswith(":merge")]
    for merged in (value for key, value in node.value if key.tag.endswith(":merge")):
        for other in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            if not isinstance(other, yaml.MappingNode):
                raise ValueError(f"the << in line {merged.start_mark.line + 1} merges something that is no mapping")
            pairs += [pair for pair in pairs_of(other) if pair[0].value not in [key.value for key, _ in pairs]]
    return pairs
