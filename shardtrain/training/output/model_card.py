"""The README.md that describes a run's result, on disk and on the Hub."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import yaml

from shardtrain import __version__
from shardtrain.config.schema import TrainConfig
from shardtrain.methods.method import Method
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.output.usage import usage
from shardtrain.utils.files import atomic_write

CARD, SAMPLES = "README.md", "samples.png"
_MARK = "<!-- Written by shardtrain, which replaces this file while this line is in it. -->"
# A card of ours is shorter.
_MOST_CHARACTERS = 4 << 20
_SETTINGS_SHOWN = ("resolution", "learning_rate", "lr_scheduler", "mixed_precision", "use_ema")


def write_model_card(
    config: TrainConfig,
    method: Method,
    facts: dict[str, object],
    cases: list[Case],
    sheet: Path | None,
    repository: str | None,
) -> list[Path]:
    """Write the card, and return its files. A README that the user has made their own is left as it is."""
    run = Path(config.output_dir)
    earlier = ""
    with suppress(FileNotFoundError), (run / CARD).open(encoding="utf-8", errors="replace") as file:
        if _MARK not in (earlier := file.read(_MOST_CHARACTERS)):
            return [run / CARD]
    base = config.pretrained_model_name_or_path
    task = method.family.task
    front: dict[str, object] = {"library_name": "diffusers", "pipeline_tag": task, "tags": ["shardtrain", method.name]}
    denoiser = config.denoiser_name_or_path
    if on_hub := [name for name in (base, denoiser) if name and not Path(name).exists()]:
        front["base_model"] = on_hub if on_hub[1:] else on_hub[0]
    settings: dict[str, object] = {"base_model": base}
    if denoiser:
        settings["denoiser"] = denoiser if denoiser in on_hub else Path(denoiser).name
    settings |= facts
    settings |= {name: getattr(config, name) for name in _SETTINGS_SHOWN}
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n{_MARK}",
        f"# {method.title} for {method.family.pipeline}",
        f"Trained with shardtrain {__version__}. It loads with diffusers alone. Check the base model's licence.",
        f"## Usage\n\n{_fenced(usage(config, method, cases, repository or str(run)), 'python')}",
        f"## Training\n\n{_fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).strip(), 'yaml')}",
    ]
    if f"]({SAMPLES})" in earlier:
        (run / SAMPLES).unlink(missing_ok=True)
    # Any other file of that name is the user's.
    if sheet and not (run / SAMPLES).exists():
        with atomic_write(run / SAMPLES) as scratch:
            shutil.copyfile(sheet, scratch)
        sheet = run / SAMPLES
    if sheet:
        sections.insert(3, f"![Validation images after the last update]({sheet.relative_to(run).as_posix()})")
    with atomic_write(run / CARD) as scratch:
        scratch.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return [run / CARD, *([sheet] if sheet else [])]


def _fenced(text: str, language: str) -> str:
    """Users' text appears only in these, behind a fence longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
