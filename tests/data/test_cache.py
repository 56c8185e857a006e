"""`shardtrain cache` shows and prunes every kind, but nothing that is the user's or that is still needed."""

import os
import shutil
import subprocess
import sys
import tarfile
import time

import datasets
import diffusers
import pytest

from shardtrain.cache.folders import claim
from shardtrain.cache.kinds import COMPILED, CONVERTED, ENCODINGS, KINDS, TABLES, WEIGHTS
from shardtrain.cache.results import Result
from shardtrain.cli import main
from tests.data.colours import png, write
from tests.support.runs import assert_identical, train
from tests.support.single_files import write_single_file

NAME = "a" * 32


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache/datasets"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache/datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


def age(root):
    for path in root.rglob("*"):
        os.utime(path, (0, 0), follow_symlinks=False)


def files_in(root):
    return {path for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def cache(capsys):
    def output(*flags):
        capsys.readouterr()
        main(["cache", *map(str, flags)])
        return capsys.readouterr().out

    return output


@pytest.fixture
def prune(root, cache):
    def output(*flags):
        age(root)
        return cache("--older_than", 1, *flags)

    return output


@pytest.mark.parametrize(
    "names",
    [
        ("label.txt", f"{NAME}.png"),
        (f"artifacts/{NAME}.safetensors",),
        (f"{NAME}.safetensors", "notes.txt"),
        (f"{NAME}.safetensors", ".notes"),
        (".label", "verified/notes.txt"),
    ],
)
def test_a_folder_with_any_file_of_the_users_is_not_pruned(root, prune, names):
    write(root / NAME, dict.fromkeys(names, "mine"))
    assert "(removed)" not in prune("--precompute_dir", root)
    assert files_in(root) == {root / NAME / name for name in names}


def test_no_kind_loses_a_file_of_the_users_or_follows_a_link(root, prune, tmp_path):
    names = [NAME, NAME[:16], f"shardtrain-{NAME}", "node-0"]
    for kind in KINDS:
        write(kind.root, {"notes.txt": "mine", **{f"{name}/.label": "ours" for name in names}})
        write(kind.root, {f"{name}/results/model.safetensors": "mine" for name in names})
    elsewhere = write(tmp_path / "elsewhere", {f"{NAME}.safetensors": "mine"})
    (ENCODINGS.root / ("b" * 32)).symlink_to(elsewhere)
    age(elsewhere)
    before = files_in(tmp_path)
    assert prune().count("/results/model.safetensors)") == 5
    assert files_in(tmp_path) == before


def test_what_reading_data_leaves_is_listed_and_pruned(load, root, cache, prune, tmp_path):
    load(write(tmp_path / "data", {"a.png": png(), "a.txt": "a"}), pairs=False)
    load(write(tmp_path / "data", {"b.png": png(), "b.txt": "b"}), pairs=False)
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        tar.add(tmp_path / "data", "data")
    load(tmp_path / "0.tar", pairs=False)
    table = datasets.Dataset.from_dict({"image": [png()], "text": ["a"]})
    table.to_parquet(tmp_path / "tables/train.parquet")
    for source in ("tables", "tables/train.parquet"):
        load(dataset_name=tmp_path / source, pairs=False)
    load(dataset_name=tmp_path / "tables", pairs=False, cache_dir=root / "other")

    listed = cache()
    for label in (f"the index of {tmp_path}/data", "1 x  listings of tar shards", f"the copy of {tmp_path}/tables"):
        assert label in listed
    others = {path for path in files_in(root / "other") | files_in(TABLES.root) if "shardtrain-" not in str(path)}
    assert prune("--cache_dir", root / "other").count("(removed)") == 1
    assert "kept" not in prune()
    assert files_in(root) == others


def test_a_conversion_stays_while_checkpoints_name_it_and_can_be_made_again(job, base, root, cache, prune, tmp_path):
    path, run = tmp_path / "model.safetensors", job["output_dir"]
    original = diffusers.DiffusionPipeline.from_pretrained(base("sd"))
    write_single_file(original, path)
    single = {"pretrained_model_name_or_path": path, "single_file_config": base("sd"), "precompute": "on"}
    train({**job, **single, "max_train_steps": 1}, ranks=1, env={"SHARDTRAIN_CACHE": root})
    listed = cache()
    for label in ("images encoded for", "hashes of weights", "lengths of captions", "shapes that models"):
        assert label in listed

    assert f"the conversion of {path} (kept, since the checkpoints in {run} name it)" in prune()
    assert files_in(root) == files_in(CONVERTED.root)
    moved = shutil.move(run, tmp_path / "moved")
    assert f"the conversion of {path} (removed)" in prune()
    assert not files_in(root)

    main(["gather", str(moved), "--pipeline", "--base_model", str(path), "--output_dir", str(tmp_path / "pipeline")])
    unet = diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "pipeline/unet")
    assert_identical(unet.state_dict(), original.unet.state_dict())


def test_folders_without_labels(root, prune):
    write(ENCODINGS.root / NAME, {f"{NAME}.safetensors": "", f"verified/{NAME}": ""})
    write(COMPILED.root / "node-0", {"fxgraph/ab/code": "", "7x/kernel.py": ""})
    conversion = write(CONVERTED.root / NAME[:16], {"config.json": "{}"})
    write(CONVERTED.root / ".incomplete-abc", {".label": "a killed conversion", "unet/config.json": "{}"})
    assert "checkpoints of an older shardtrain may name" in prune()
    assert files_in(root) == {conversion / "config.json"}


def test_a_folder_is_in_use_for_as_long_as_the_process_that_claimed_it_lives(root, cache, prune):
    script = (
        "import sys; from shardtrain.cache import folders, kinds; folders.RENEWAL_SECONDS = 0.01; "
        "print(folders.claim(kinds.COMPILED.root / 'node-0', 'code'), flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        age(root)
        deadline = time.monotonic() + 60
        while not (COMPILED.root / "node-0/.label").stat().st_mtime and time.monotonic() < deadline:
            time.sleep(0.01)
        assert "code (kept, since a job may be using it)" in cache("--max_size", "1B")
    assert "code (removed)" in prune()


def test_results_are_pruned_by_their_last_use(root, cache):
    used, idle = (Result.of(WEIGHTS, letter * 32) for letter in "ab")
    assert [each.load_or_compute(lambda: [1]) for each in (used, idle)] == [[1], [1]]
    age(root)
    assert used.load_or_compute(lambda: [2]) == [1]
    assert "1 x  hashes of weights (removed)" in cache("--older_than", 1)
    assert (used.load(), idle.load()) == ([1], None)


def test_a_damaged_result_or_a_cache_that_cannot_be_written_only_costs_time(root):
    write(WEIGHTS.root, {f"{NAME}.json": "[1, "})
    assert Result.of(WEIGHTS, NAME).load_or_compute(lambda: 2) == 2
    assert Result.of(WEIGHTS, NAME).load() == 2
    blocked = claim(WEIGHTS.root / f"{NAME}.json" / "below", "a file is in the way")
    assert Result(blocked / "result").load_or_compute(lambda: 3) == 3
