"""Hashes of a plug-in's code, so that what it has computed is not used after it was edited."""

import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType

import xxhash


def code_digests(classes: Iterable[type]) -> list[str]:
    """Hash the code of those of the classes, and of their bases, that are neither ours nor Python's."""
    foreign = [each for kind in classes for each in kind.__mro__ if not _is_known(each.__module__)]
    contents: dict[Path, bytes] = {}
    for kind in foreign:
        if (module := sys.modules.get(kind.__module__)) and (path := _file_of(module)):
            _read_with_helpers(module, path.parents[max(0, module.__name__.count(".") - 1)], contents)
    # A class from a notebook has no file.
    functions = [member for kind in foreign for _, member in inspect.getmembers(kind, inspect.isfunction)]
    compiled = [_flattened(each.__code__).encode() for each in functions if not _is_known(each.__module__)]
    return sorted(map(xxhash.xxh3_128_hexdigest, [*contents.values(), *compiled]))


def _is_known(module: str) -> bool:
    return module.partition(".")[0] in {"shardtrain", *sys.stdlib_module_names}


def _file_of(module: ModuleType) -> Path | None:
    return Path(name) if (name := getattr(module, "__file__", None)) else None


def _read_with_helpers(module: ModuleType | None, root: Path, contents: dict[Path, bytes]) -> None:
    """Follow a module's imports as far as they stay within its package, or beside its file."""
    path = module and not _is_known(module.__name__) and _file_of(module)
    if not (module and path) or path in contents or not path.is_relative_to(root):
        return
    if "site-packages" in path.relative_to(root).parts or (root.name == "site-packages" and path.parent != root):
        return
    with suppress(OSError):
        contents[path] = path.read_bytes()
        for value in list(vars(module).values()):
            is_code = inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)
            _read_with_helpers(inspect.getmodule(value) if is_code else None, root, contents)


def _flattened(code: CodeType) -> str:
    return repr((code.co_code, code.co_names, *map(_stable, code.co_consts)))


def _stable(constant: object) -> object:
    if isinstance(constant, frozenset):
        return sorted(map(repr, constant))  # A set's order changes from one process to the next.
    return _flattened(constant) if isinstance(constant, CodeType) else constant
