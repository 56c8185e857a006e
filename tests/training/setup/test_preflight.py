"""Nodes that differ are refused before a model loads."""

import os
import shutil
import socket

import pytest

from shardtrain.training.models import ModelSet
from shardtrain.training.setup import preflight
from tests.support.faults import before_calls
from tests.support.runs import refused

HOST = socket.gethostname()


@pytest.fixture
def nodes(tmp_path):
    """Each rank's working directory, so that a relative path stands for a node's own disk."""
    folders = [tmp_path / "node-0", tmp_path / "node-1"]
    for folder in folders:
        folder.mkdir()
    return folders


def refused_early(settings, nodes, before=lambda rank: None):
    def plant(rank):
        os.chdir(nodes[rank])
        before_calls(ModelSet, "load", lambda *_: pytest.fail("a model was loaded"))
        before(rank)

    return refused(settings, 2, before=plant, ranks_on_node=1)


def test_configs_that_differ(job, nodes):
    for rank, folder in enumerate(nodes):
        (folder / "job.yaml").write_text(f"lr_warmup_steps: {rank + 1}\n")
    output = refused_early({**job, "config": "job.yaml"}, nodes)
    assert f"rank 0 on {HOST} and rank 1 on {HOST} differ: --lr_warmup_steps is 1 and 2" in output


@pytest.mark.full
def test_versions_that_differ(job, nodes):
    def plant(rank):
        preflight.version = lambda library: f"0.{rank}" if library == "diffusers" else "1"

    assert "differ: diffusers is 0.0 and 0.1" in refused_early(job, nodes, plant)


@pytest.mark.full
def test_an_output_dir_that_is_not_shared(job, nodes):
    output = refused_early({**job, "output_dir": "out"}, nodes)
    assert f"--output_dir out is not the same folder for rank 0 and for rank 1 on {HOST}" in output
    assert list((nodes[0] / "out").iterdir()) == []


@pytest.mark.full
def test_data_that_one_node_lacks(job, data, nodes):
    shutil.copytree(data, nodes[0] / "pictures")
    output = refused_early({**job, "train_data_dir": "pictures"}, nodes)
    assert "pictures" in output
    assert f"(rank 1 on {HOST})" in output
