"""The runs' samples, arranged by prompt, run and step."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardtrain.commands.status.runs import Run
from shardtrain.training.evaluation.record import SHEET, CaseFiles

_MOST_STEPS, _MOST_PROMPTS, _MOST_SEEDS = 12, 200, 8
_SAMPLE = re.compile(r"prompt-([0-9]+)-image-([0-9]+)\.\w+")
# A record is only a file, and must not make the page show what lies outside its folder.
_PLAIN_NAME = re.compile(r"\w[\w.-]*")


class Sample(NamedTuple):
    path: Path
    # What each metric shows beside it, such as the closest training picture.
    matches: dict[str, Path]


@dataclass
class Strip:
    """One run's samples of one prompt."""

    conditions: list[Path]
    # For each seed, its samples by step.
    seeds: list[dict[int, Sample]] = field(default_factory=list)

    @property
    def steps(self) -> set[int]:
        return {step for seed in self.seeds for step in seed}


@dataclass
class Prompt:
    text: str
    # By the run's number.
    strips: dict[int, Strip] = field(default_factory=dict)

    @property
    def steps(self) -> list[int]:
        return sorted({step for strip in self.strips.values() for step in strip.steps}, reverse=True)


class Gallery(NamedTuple):
    prompts: list[Prompt]
    # Each run's newest contact sheet, by the run's number.
    sheets: dict[int, Path]
    left_out: list[str]


def gallery(runs: list[Run]) -> Gallery:
    # The same prompt may come several times, with other conditions.
    prompts: dict[tuple[str, int], Prompt] = {}
    sampled = [[step for step in run.validations if step not in run.records or run.records[step].cases] for run in runs]
    every = sorted({step for steps in sampled for step in steps})
    shown = {*_spread(every), *(steps[-1] for steps in sampled if steps), *(run.best_step for run in runs)}
    sheets, seeds = dict[int, Path](), 0
    for number, run in enumerate(runs):
        for step in reversed([step for step in sampled[number] if step in shown]):
            folder, seen = run.validations[step], Counter[str]()
            if (folder / SHEET).is_file():
                sheets.setdefault(number, folder / SHEET)
            for case in run.records[step].cases if step in run.records else _unrecorded_cases(run, folder):
                seen[case.prompt] += 1
                prompt = prompts.setdefault((case.prompt, seen[case.prompt]), Prompt(case.prompt))
                _add(prompt.strips.setdefault(number, Strip([])), case, folder, step)
                seeds = max(seeds, len(case.samples))
    counts = {
        "steps": (len(shown.intersection(every)), len(every)),
        "prompts": (_MOST_PROMPTS, len(prompts)),
        "seeds": (_MOST_SEEDS, seeds),
    }
    left_out = [f"{some:,} of {total:,} {what} are shown." for what, (some, total) in counts.items() if some < total]
    return Gallery(list(prompts.values())[:_MOST_PROMPTS], sheets, left_out)


def _add(strip: Strip, case: CaseFiles, folder: Path, step: int) -> None:
    strip.conditions = strip.conditions or [folder / name for name in case.conditions if _PLAIN_NAME.fullmatch(name)]
    for seed, name in enumerate(filter(_PLAIN_NAME.fullmatch, case.samples[:_MOST_SEEDS])):
        if seed == len(strip.seeds):
            strip.seeds.append({})
        matches = {metric: names[seed] for metric, names in case.matches.items() if seed < len(names)}
        plain = {metric: folder / match for metric, match in matches.items() if _PLAIN_NAME.fullmatch(match)}
        strip.seeds[seed][step] = Sample(folder / name, plain)


def _unrecorded_cases(run: Run, folder: Path) -> list[CaseFiles]:
    """Describe a validation that is under way, or that an earlier release made, from its files' names and run.yaml."""
    given = run.settings.get("validation_prompt")
    texts = [text for text in given if isinstance(text, str)] if isinstance(given, list) else []
    matches = filter(None, (_SAMPLE.fullmatch(path.name) for path in folder.glob("prompt-*")))
    cases: dict[int, CaseFiles] = {}
    for number, _, name in sorted((int(match[1]), int(match[2]), match[0]) for match in matches):
        cases.setdefault(number, CaseFiles(texts[number % len(texts)] if texts else "", [], [])).samples.append(name)
    return list(cases.values())


def _spread(steps: list[int]) -> list[int]:
    """Choose a few of the steps evenly, with the first and the last among them."""
    if len(steps) <= _MOST_STEPS:
        return steps
    return [steps[place * (len(steps) - 1) // (_MOST_STEPS - 1)] for place in range(_MOST_STEPS)]
