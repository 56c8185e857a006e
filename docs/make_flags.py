"""The generator of flags.md: python docs/make_flags.py > docs/flags.md"""

from collections import defaultdict
from statistics import mode

from shardtrain.config.options import OPTIONS, Option, options_by_section
from shardtrain.config.stock import STOCK_FLAGS
from shardtrain.families.registry import FAMILIES
from shardtrain.training.setup.settings import methods_for, resolve_config, setting_owners

_INTRODUCTION = """# Flags

`train`, `plan` and `check-data` take these flags. Each is also a key in the YAML file of `--config`, and the command
line wins. A switch takes an optional value, as in `--use_ema false`. A flag of another method or family is refused,
and one that has no effect gets a warning.

Paths in a config may use `~` and `$VARIABLES`. Write `$$` for a dollar sign.

The defaults are those of an SD ControlNet; [the others](#defaults-by-family-and-method) follow. `make docs` generates
this page."""


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        value = " ".join(map(str, value))
    return "" if value in (None, "") else f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _scope(name: str) -> list[str]:
    """Return sentences that name the components that take a flag, or those that do not if they are fewer."""
    sentences = []
    for _, taken_by in setting_owners():
        owners = [owner for owner, names in taken_by.items() if name in names]
        others = [owner for owner in taken_by if owner not in owners]
        if owners and others:
            sentences.append(
                f"Not for {', '.join(others)}." if len(others) < len(owners) else f"For {', '.join(owners)}."
            )
    return sentences


def _row(option: Option, default: object) -> str:
    notes = [option.facts.help.replace("<cat-toy>", "`<cat-toy>`")]
    if option.choices:
        notes.append(f"{'Any' if option.is_list else 'One'} of {', '.join(map(_shown, option.choices))}.")
    names = ", ".join(f"`--{spelling}`" for spelling in option.spellings)
    return f"| {names} | {_shown(default)} | {' '.join(notes + _scope(option.name))} |"


def _differences(own: dict[str, object], usual: dict[str, object]) -> str:
    return ", ".join(f"{k} {_shown(v) or 'unset'}" for k, v in own.items() if v != usual[k] and k != "method")


def _defaults(usual: dict[str, object]) -> list[str]:
    """Return each method's commonest defaults, followed by the families that depart from them."""
    by_method: dict[str, dict[str, dict[str, object]]] = defaultdict(dict)
    for family in FAMILIES:
        for method in methods_for(family):
            by_method[method][family.name] = resolve_config({"method": method}, family).flat()
    lines = [
        "",
        "## Defaults by family and method",
        "",
        "Each method changes the defaults above, and some families change them further.",
    ]
    for method, families in by_method.items():
        common = {k: mode([own[k] for own in families.values() if k in own] or [v]) for k, v in usual.items()}
        alike = defaultdict(list)
        for name, own in families.items():
            alike[_differences(own, common)].append(name)
        lines += ["", f"**`--method {method}`:** {_differences(common, usual) or 'as above'}."]
        exceptions = [f"- {', '.join(names)}: {changed}" for changed, names in alike.items() if changed]
        lines += ["", *exceptions] if exceptions else []
    return lines


def _stock_flags() -> list[str]:
    ignored, refused = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, flag in STOCK_FLAGS.items():
        allowed = "".join(f" other than `{value}`" for value in flag.harmless or () if value != "false")
        (ignored if flag.harmless is None else refused)[flag.reason].append(f"`--{name}`{allowed}")
    lines = ["", "## Other flags of diffusers' scripts"]
    for heading, flags in ("These are not needed, and get a note:", ignored), ("These are refused:", refused):
        lines += ["", heading, "", *(f"- {', '.join(names)}: {reason}." for reason, names in flags.items())]
    return lines


def page() -> str:
    usual, lines = {name: option.default for name, option in OPTIONS.items()}, [_INTRODUCTION]
    usual |= resolve_config({}, FAMILIES["sd"]).flat()
    for section, options in options_by_section().items():
        lines += ["", f"## {section}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [_row(option, usual[option.name]) for option in options]
    return "\n".join(lines + _defaults(usual) + _stock_flags()) + "\n"


if __name__ == "__main__":
    print(page(), end="")
