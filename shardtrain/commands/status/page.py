"""The page of `status --html`: one file, which links to the samples where they lie. Its template escapes all text."""

import base64
import hashlib
import os
import reprlib
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from shardtrain.commands.status.figures import LEADING, figures, written
from shardtrain.commands.status.runs import Run
from shardtrain.commands.status.samples import gallery
from shardtrain.commands.status.summary import facts
from shardtrain.config.options import OPTIONS
from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.files import atomic_write
from shardtrain.utils.terminal import printable

_LONGEST_TEXT = 2000
_NOT_RECORDED = "(not recorded)"
# A few aliases in a YAML file can stand for gigabytes, so nested values are cut short.
_BOUNDED = reprlib.Repr()
_BOUNDED.maxlevel, _BOUNDED.maxlist, _BOUNDED.maxdict, _BOUNDED.maxstring = 3, 32, 32, _LONGEST_TEXT


def write_page(runs: list[Run], path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") and path.exists():
        raise ShardtrainError(f"--html: {path} exists, and is not named like a page: choose a name that ends in .html")
    assets = files(__package__) / "assets"
    template, style, script = ((assets / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": _text, "url": lambda file: _url(file, path), "anchor": _anchor}
    page = environment.from_string(template).render(
        style=Markup(style),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        now=datetime.now().astimezone(),
        runs=runs,
        names=_short_names(runs),
        facts=[list(facts(run)) for run in runs],
        sections=figures(runs),
        leading=LEADING,
        written=written,
        gallery=gallery(runs),
        differences=_differences(runs),
    )
    with explain_os_errors(f"--html: cannot write {path}"), atomic_write(path) as scratch:
        scratch.write_text(page, encoding="utf-8")


def _url(file: Path, page: Path) -> str:
    """Return a relative link, so that the page can be served or moved together with the runs."""
    return quote(os.fsencode(os.path.relpath(file, page.parent)))


def _anchor(heading: str) -> str:
    return heading.lower().replace(" ", "-")


def _text(value: object) -> str:
    text = " ".join(_bounded_repr(value).split())
    return printable(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "...")


def _bounded_repr(value: object) -> str:
    return value if isinstance(value, str) else _BOUNDED.repr(list(value) if isinstance(value, tuple) else value)


def _short_names(runs: list[Run]) -> list[str]:
    """Name each run by as little of its path as tells it from the others."""
    folders = [Path(os.path.normpath(run.folder.absolute())) for run in runs]
    common = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(common)) for folder in folders]


def _differences(runs: list[Run]) -> dict[str, list[object]]:
    """Return each run's value of the settings in which the runs differ."""
    rows = {}
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        # A run leaves out the flags that its release or its method lacks. That is no difference from their defaults.
        default = OPTIONS[name].default if name in OPTIONS else None
        if len({_bounded_repr(run.settings.get(name, default)) for run in runs if run.settings}) > 1:
            rows[name] = [run.settings.get(name, _NOT_RECORDED) for run in runs]
    return rows
