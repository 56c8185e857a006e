"""The flags of `shardtrain status`. Its imports wait until it runs, for the sake of `--help`."""

import argparse
from pathlib import Path

from shardtrain.utils.errors import ShardtrainError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="The output_dir of a run.")
    parser.add_argument("--html", type=Path, metavar="FILE", help="Also write a page with curves, scores and samples.")


def run(arguments: argparse.Namespace) -> None:
    from shardtrain.commands.status.runs import Run
    from shardtrain.commands.status.summary import facts, scores
    from shardtrain.utils.terminal import printable

    runs, problems = [], []
    for folder in dict.fromkeys(arguments.runs):
        # A pattern such as runs/* may match other things, which should not hide the runs among them.
        try:
            runs.append(found := Run.read(folder))
        except ShardtrainError as error:
            problems.append(printable(str(error)))
            continue
        print("\n" * (len(runs) > 1) + printable(found.label))
        for name, text in facts(found):
            print(f"  {name:<12}{printable(text)}", flush=True)
        for number, line in enumerate(scores(found)):
            print(f"  {'' if number else 'scores':<12}{line}", flush=True)
    if arguments.html and runs:
        from shardtrain.commands.status.page import write_page

        write_page(runs, arguments.html)
        print(f"\nWrote {printable(str(arguments.html))}", flush=True)
    if problems:
        raise ShardtrainError("\n  ".join(problems))
