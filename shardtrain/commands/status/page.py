"""The page of `status --html`. Whatever comes from a run's folder goes through `_escaped`."""

import html
import reprlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardtrain.commands.status.chart import chart, swatch
from shardtrain.commands.status.metrics import Curve, curves
from shardtrain.commands.status.runs import Run
from shardtrain.commands.status.samples import data_url, sheets_in, spread
from shardtrain.commands.status.summary import facts
from shardtrain.config.options import OPTIONS
from shardtrain.training.output.records import METRICS
from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.files import atomic_write
from shardtrain.utils.terminal import printable

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>shardtrain status</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; margin: 24px auto; max-width: 1400px;
       padding: 0 20px; overflow-wrap: anywhere }
h2 { margin-top: 32px; border-bottom: 1px solid #ccc }
table { border-collapse: collapse }
th, td { min-width: 7em; padding: 4px 20px 4px 0; border-bottom: 1px solid #eee; text-align: left; vertical-align: top }
figure { margin: 0 }
figcaption { font-weight: 600 }
img { max-width: 100% }
text { font-size: 11px; fill: #555 }
.scroll { overflow-x: auto }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)); gap: 16px }
.swatch { width: 24px; height: 10px; margin-right: 6px }
.legend span { display: inline-block; margin-right: 20px }
.note { color: #666 }
</style>
<h1>shardtrain status</h1>
"""
_LONGEST_TEXT, _MOST_PROMPTS = 2000, 32
_FIRST_CURVES = ("loss", "validation_loss")
_NOT_RECORDED = "(not recorded)"
# A few aliases in a YAML file can stand for gigabytes, so nested values are cut short.
_BOUNDED = reprlib.Repr()
_BOUNDED.maxlevel, _BOUNDED.maxlist, _BOUNDED.maxdict, _BOUNDED.maxstring = 3, 32, 32, _LONGEST_TEXT


def write_page(runs: list[Run], path: Path) -> None:
    written = f'<p class="note">As of {time.strftime("%Y-%m-%d %H:%M %Z")}.</p>'
    page = "\n".join([_HEAD, written, _overview(runs), *_curves(runs), *_settings(runs), *_validation(runs)])
    if path.suffix.lower() not in (".html", ".htm") and path.exists():
        raise ShardtrainError(f"--html: {path} exists, and is not named like a page: choose a name that ends in .html")
    with explain_os_errors(f"--html: cannot write {path}"), atomic_write(path) as scratch:
        scratch.write_text(page + "\n", encoding="utf-8")


def _escaped(value: object) -> str:
    text = _bounded_repr(value)
    return html.escape(printable(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."))


def _bounded_repr(value: object) -> str:
    return value if isinstance(value, str) else _BOUNDED.repr(list(value) if isinstance(value, tuple) else value)


def _table(runs: list[Run], rows: Iterable[tuple[str, list[object]]]) -> str:
    head = "".join(f"<th>{swatch(number)}{_escaped(run.label)}</th>" for number, run in enumerate(runs))
    body = "".join(
        f"<tr><th>{_escaped(name)}</th>{''.join(f'<td>{_escaped(cell)}</td>' for cell in cells)}</tr>"
        for name, cells in rows
    )
    return f'<div class="scroll"><table><tr><th></th>{head}</tr>{body}</table></div>'


def _overview(runs: list[Run]) -> str:
    known = [list(facts(run)) for run in runs]
    names = dict.fromkeys(name for each in sorted(known, key=len, reverse=True) for name, _ in each)
    return _table(
        runs, ((name, ["; ".join(text for key, text in each if key == name) for each in known]) for name in names)
    )


def _curves(runs: list[Run]) -> Iterator[str]:
    by_metric: dict[str, dict[int, Curve]] = {name: {} for name in _FIRST_CURVES}
    for number, run in enumerate(runs):
        with explain_os_errors(printable(str(run.folder / METRICS))):
            found = curves(run.folder / METRICS, run.step) if run.recent else {}
        for name, curve in found.items():
            by_metric.setdefault(name, {})[number] = curve
    if not any(by_metric.values()):
        return
    legend = "".join(f"<span>{swatch(number)}{_escaped(run.label)}</span>" for number, run in enumerate(runs))
    yield f'<h2>Curves</h2><p class="legend">{legend}</p>'
    yield '<p class="note">By update. In a long run, each point is the mean of neighbouring updates.</p>'
    yield '<div class="grid">'
    for name, drawn in by_metric.items():
        if drawn:
            yield f"<figure><figcaption>{_escaped(name)}</figcaption>{chart(drawn)}</figure>"
    yield "</div>"


def _settings(runs: list[Run]) -> Iterator[str]:
    if len(runs) < 2:
        return
    rows: list[tuple[str, list[object]]] = []
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        # A run leaves out the flags that its release or its method lacks. That is no difference from their defaults.
        default = OPTIONS[name].default if name in OPTIONS else None
        if len({_bounded_repr(run.settings.get(name, default)) for run in runs if run.settings}) > 1:
            rows.append((name, [run.settings.get(name, _NOT_RECORDED) for run in runs]))
    yield "<h2>Settings that differ</h2>"
    yield _table(runs, rows) if rows else "<p>None of those that are recorded.</p>"


def _validation(runs: list[Run]) -> Iterator[str]:
    for number, run in enumerate(runs):
        # Later sheets are left from a job that was resumed at an earlier checkpoint.
        sheets = {step: path for step, path in sheets_in(run.folder).items() if step <= run.step}
        if not sheets:
            continue
        shown, prompts = spread(list(sheets)), run.settings.get("validation_prompt")
        yield f"<h2>Validation of {swatch(number)}{_escaped(run.label)}</h2>"
        if isinstance(prompts, list):
            yield f"<ol>{''.join(f'<li>{_escaped(prompt)}</li>' for prompt in prompts[:_MOST_PROMPTS])}</ol>"
            if len(prompts) > _MOST_PROMPTS:
                yield f'<p class="note">{_MOST_PROMPTS} of {len(prompts):,} prompts are listed. run.yaml has all.</p>'
        if len(shown) < len(sheets):
            yield f'<p class="note">{len(shown)} of {len(sheets):,} steps are shown.</p>'
        yield '<div class="grid">'
        for step in shown:
            yield f"<figure><figcaption>Step {step:,}</figcaption>{_sheet(sheets[step])}</figure>"
        yield "</div>"


def _sheet(path: Path) -> str:
    if not (found := data_url(path)):
        return f"{_escaped(str(path))} cannot be read."
    url, share = found
    note = f'<p class="note">Only the top {share:.0%} of {_escaped(str(path))} is shown.</p>' if share < 1 else ""
    return f'<img src="{url}" alt="The samples">{note}'
