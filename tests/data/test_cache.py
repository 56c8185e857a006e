"""`shardtrain cache` removes only what shardtrain has written."""

import os

import pytest

from shardtrain.commands.cache import list_and_prune
from tests.data.colours import png, write

NAME = "a" * 32


def prune(root, precompute_dir=None):
    for path in root.rglob("*"):
        os.utime(path, (0, 0))
    return "\n".join(list_and_prune(precompute_dir, 1, None))


@pytest.mark.parametrize(
    "names",
    [("label.txt", f"{NAME}.png"), (f"artifacts/{NAME}.safetensors",), (f"{NAME}.safetensors", "notes.txt")],
)
def test_a_folder_with_any_file_of_the_users_is_not_pruned(tmp_path, names):
    prune(write(tmp_path / NAME, dict.fromkeys(names, "mine")), tmp_path)
    assert all((tmp_path / NAME / name).exists() for name in names)


def test_an_index_is_pruned(load, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "cache"))
    load(write(tmp_path / "data", {"a.png": png(), "a.txt": "a"}), pairs=False)
    load(write(tmp_path / "data", {"b.png": png(), "b.txt": "b"}), pairs=False)
    assert "(removed)" in prune(tmp_path / "cache")
    assert not list((tmp_path / "cache/indexes").iterdir())
