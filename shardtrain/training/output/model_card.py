"""The model card is the README.md that describes a run's result, on disk and on the Hub."""

import re
import shutil
from pathlib import Path

import yaml

from shardtrain import __version__
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import picture_fields
from shardtrain.methods.method import Method
from shardtrain.utils.files import atomic_write

CARD, SAMPLES = "README.md", "samples.png"
_MARK = "<!-- Written by shardtrain, which replaces this file while this line is in it. -->"
_SETTINGS_SHOWN = ("resolution", "learning_rate", "lr_scheduler", "mixed_precision", "use_ema")


def usage(config: TrainConfig, method: Method, result: str) -> str:
    """Return Python that loads the result and makes an image with it."""
    lines = method.usage(result)
    prompt = next(iter(config.validation_prompt), method.example_prompt() or "a photo")
    sides = config.validation_size or (config.resolution,)
    arguments = method.call_arguments(prompt, sides[0], sides[-1])
    if config.validation_inference_steps:
        arguments["num_inference_steps"] = config.validation_inference_steps
    written = [f"{name}={value!r}" for name, value in arguments.items()]
    if pictures := [field for field in picture_fields(method.fields) if field.pipeline_argument]:
        lines.insert(1, "from diffusers.utils import load_image")
    for field in pictures:
        written.append(
            f"{field.pipeline_argument}=load_image({next(iter(field.validation_paths), f'{field.name}.png')!r})"
        )
    return "\n".join([*lines, f"image = pipeline({', '.join(written)}).images[0]"])


def write_model_card(
    config: TrainConfig, method: Method, facts: dict[str, object], sheet: Path | None, repository: str | None
) -> list[Path]:
    """Write the card, and return its files. A README that the user has made their own is left as it is."""
    run = Path(config.output_dir)
    earlier = (run / CARD).read_text(encoding="utf-8", errors="replace") if (run / CARD).exists() else None
    if earlier is not None and _MARK not in earlier:
        return [run / CARD]
    base = config.pretrained_model_name_or_path
    task = "text-to-image" if method.family.tokenizers else "unconditional-image-generation"
    front: dict[str, object] = {"library_name": "diffusers", "pipeline_tag": task, "tags": ["shardtrain", method.name]}
    if base and not Path(base).exists():
        front["base_model"] = base
    settings = {"base_model": base, **facts}
    settings |= {name: getattr(config, name) for name in _SETTINGS_SHOWN}
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n{_MARK}",
        f"# {method.title} for {method.family.pipeline}",
        f"Trained with shardtrain {__version__}. It loads with diffusers alone. Check the base model's licence.",
        f"## Usage\n\n{_fenced(usage(config, method, repository or str(run)), 'python')}",
        f"## Training\n\n{_fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).strip(), 'yaml')}",
    ]
    if f"]({SAMPLES})" in (earlier or ""):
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
