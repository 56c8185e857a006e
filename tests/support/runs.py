"""Running the real command on forked ranks, and reading what it leaves."""

import json
import os
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from shardtrain.cli import main
from tests.support.ranks import Job

# `auto` would leave a tiny model whole. The large epsilon keeps Adam from magnifying rounding in tiny gradients.
COMMON = {
    "sharding_strategy": "full",
    "shard_frozen": "on",
    "resolution": 16,
    "seed": 7,
    "train_batch_size": 2,
    "max_train_steps": 3,
    "learning_rate": 1e-2,
    "lr_scheduler": "constant",
    "adam_epsilon": 1e-3,
    "report_to": "none",
    "precompute": "off",
}


def flags(settings):
    """A setting of None is left out."""
    arguments = []
    for name, value in {**COMMON, **settings}.items():
        if value is not None:
            arguments += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return arguments


def start(settings, ranks=2, *, before=None, command="train", **options):
    """`before(rank)` runs first in each rank: the place to plant a fault or a probe."""
    arguments = [command, *flags(settings)]

    def work():
        if before:
            before(int(os.environ["RANK"]))
        main(arguments)

    return Job(work, ranks, **options)


def train(settings, ranks=2, *, timeout=180, **options):
    """The output of a run that must succeed."""
    with start(settings, ranks, **options) as job:
        job.results(timeout)
        return job.output


def refused(settings, ranks=1, **options):
    """The output of a run that must fail on every rank, with one message."""
    with start(settings, ranks, **options) as job:
        assert 0 not in job.wait(), job.output
        assert job.output.count("error: ") == 1, job.output
        return job.output


def metrics(run):
    path = Path(run, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def column(run, name):
    return [row[name] for row in metrics(run)]


def stored(checkpoint):
    """Every tensor of a checkpoint, put together with nothing but the documented format."""

    pieces = {}
    for path in Path(checkpoint, "shards").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            offsets = json.loads(file.metadata()["DCP_SHARDING_INFO"])
        for name, tensor in load_file(path).items():
            pieces.setdefault(name, []).append((offsets[name]["saved_offsets"], tensor))
    return {
        name: found[0][1] if len(found) == 1 else torch.cat([tensor for _, tensor in sorted(found, key=lambda p: p[0])])
        for name, found in pieces.items()
    }


def stored_group(checkpoint, group="model"):
    prefix = f"{group}/"
    return {name.removeprefix(prefix): t for name, t in stored(checkpoint).items() if name.startswith(prefix)}


def distance(first, second):
    assert first.keys() == second.keys()
    return sum((first[name].double() - second[name].double()).square().sum() for name in first).sqrt().item()


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert first
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def assert_same_training(found, reference, start, tolerance=1e-3):
    moved = distance(reference, start)
    assert moved > 0
    assert distance(found, reference) <= tolerance * moved
