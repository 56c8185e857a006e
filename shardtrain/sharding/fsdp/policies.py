"""Wrap policies, which choose the modules that become FSDP units.

A unit's weights are gathered by one collective just before its `forward` runs, so only a module that is
really called can be one. The model itself is always a unit, and holds whatever no other unit does.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from torch import nn

from shardtrain.utils.errors import ShardtrainError, did_you_mean

# Given a model it returns the units; or given any module, it says whether that is a unit.
Policy = Callable[[nn.Module], Iterable[nn.Module] | bool]

# Below this many parameters, a collective's latency outweighs its transfer.
_SMALL_BLOCK = 8_000_000
# In a miniature model every block is small, and it should still be split.
_SMALL_SHARE = 1 / 32


def block_policy(min_params: int | None = None) -> Policy:
    """Make a unit of each resnet, attention or transformer block.

    Blocks of fewer than `min_params` parameters share the unit of the stage that encloses them.
    """

    def policy(model: nn.Module) -> list[nn.Module]:
        small = min(_SMALL_BLOCK, _numel(model) * _SMALL_SHARE) if min_params is None else min_params
        units: list[nn.Module] = []

        def visit(block: nn.Module, outermost: bool) -> int:
            """Collect the units within `block`, and return how many of its parameters they hold."""
            claimed = sum(visit(inner, outermost=False) for inner in _inner_blocks(block))
            rest = _numel(block) - claimed
            if rest and (rest >= small or outermost):
                units.append(block)
                return claimed + rest
            return claimed

        for block in _outermost_blocks(model):
            visit(block, outermost=True)
        return units

    return policy


def size_policy(min_params: int = 100_000_000) -> Policy:
    """Make a unit of each module with at least `min_params` parameters that no unit inside it holds."""

    def policy(model: nn.Module) -> list[nn.Module]:
        units: list[nn.Module] = []

        def visit(module: nn.Module) -> int:
            claimed = 0 if _is_adapter_layer(module) else sum(visit(child) for child in module.children())
            if _has_forward(module) and _numel(module) - claimed >= max(min_params, 1):
                units.append(module)
                return _numel(module)
            return claimed

        visit(model)
        return units

    return policy


def class_policy(*classes: str | type[nn.Module]) -> Policy:
    """Make a unit of each module of the given classes, or class names."""
    names = [cls if isinstance(cls, str) else cls.__name__ for cls in classes]

    def policy(model: nn.Module) -> list[nn.Module]:
        require_classes(names, [model])
        return [module for module in model.modules() if type(module).__name__ in names]

    return policy


def require_classes(names: Iterable[str], models: list[nn.Module]) -> None:
    wrappable = [module for model in models for module in model.modules() if _has_forward(module) and _numel(module)]
    present = sorted({type(module).__name__ for module in wrappable})
    for name in names:
        if name not in present:
            owners = " or ".join(dict.fromkeys(type(model).__name__ for model in models))
            raise ShardtrainError(
                f'no module of class "{name}" to wrap in {owners}{did_you_mean(name, present)}. '
                f"The classes there: {', '.join(present)}"
            )


def select_units(model: nn.Module, policy: Policy) -> list[tuple[str, nn.Module]]:
    """Return the units that `policy` chooses, with their names, inner ones first and the model itself last."""
    answer = policy(model)
    if isinstance(answer, bool):
        chosen = {module for module in model.modules() if _has_forward(module) and policy(module)}
    else:
        chosen = set(answer)
    if chosen - set(model.modules()):
        raise ShardtrainError(f"the wrap policy chose a module that is not part of {type(model).__name__}")
    uses = _reference_counts(model)
    names = {module: name for name, module in model.named_modules()}
    units = []
    # A module that has several names comes before everything that holds it under any.
    for module in dict.fromkeys(each for _, each in reversed(list(model.named_modules(remove_duplicate=False)))):
        if module not in chosen or module is model:
            continue
        name = names[module]
        if not _has_forward(module):
            raise ShardtrainError(
                f'the wrap policy chose "{name}", a {type(module).__name__}, which has no forward: '
                "choose the modules in it instead"
            )
        # Tied weights must lie in one unit, so a module that shares one with the outside is not a unit.
        if _numel(module) and all(uses[key] == count for key, count in _reference_counts(module).items()):
            units.append((name, module))
    return [*units, ("", model)]


def own_parameters(units: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Yield each of `units`, given inner ones first, with the parameters that no earlier one holds."""
    claimed: set[int] = set()
    for unit in units:
        own = [parameter for parameter in unit.parameters() if id(parameter) not in claimed]
        claimed.update(map(id, own))
        yield unit, own


def innermost_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the resnet and transformer blocks that hold no other."""
    blocks = block_policy(min_params=1)(model)
    assert not isinstance(blocks, bool)
    chosen = dict.fromkeys(blocks)
    return [block for block in chosen if chosen.keys().isdisjoint(list(block.modules())[1:])]


def block_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules inside the model's repeated blocks, by their names in the model."""
    inside = {module for block in _outermost_blocks(model) for module in block.modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def _outermost_blocks(module: nn.Module) -> Iterator[nn.Module]:
    listed = _inner_blocks(module)
    yield from listed
    for child in module.children():
        if child not in listed and not isinstance(child, nn.ModuleList):
            # A UNet's middle block stands alone, in no list.
            if "Block" in type(child).__name__ and _is_block(child):
                yield child
            else:
                yield from _outermost_blocks(child)


def _inner_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the blocks in a module's lists, where stock models keep them whatever their classes are called."""
    lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
    blocks = [entry for entries in lists for entry in entries if entry is not None and _is_block(entry)]
    return blocks + [block for entries in lists for block in _inner_blocks(entries)]


def _is_block(module: nn.Module) -> bool:
    return _has_forward(module) and not _is_adapter_layer(module) and any(map(_numel, module.children()))


def _is_adapter_layer(module: nn.Module) -> bool:
    """Recognise peft's layers, which read their children's weights without calling them."""
    return isinstance(getattr(module, "base_layer", None), nn.Module)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _numel(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _reference_counts(module: nn.Module) -> Counter[int]:
    """Count each parameter for each module that holds it, and each layer for each one but a list that holds it."""
    owners = [owner for owner in module.modules() if not isinstance(owner, nn.ModuleList | nn.ModuleDict)]
    held = (each for owner in owners for each in (*owner.parameters(recurse=False), *filter(_numel, owner.children())))
    return Counter(map(id, held))
