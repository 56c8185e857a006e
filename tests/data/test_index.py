"""The index on disk: built in parts, resumed, trusted, mended, and scanned lazily."""

import errno
import io
import shutil

import pytest
from PIL import ExifTags, Image

from shardtrain.data.index import checking, listing
from shardtrain.data.samples import BadPicture, PictureFile
from shardtrain.data.sources.tar_index import TarMember
from shardtrain.utils import text
from shardtrain.utils.errors import ShardtrainError
from tests.data.colours import jsonl, png, tar, trained_on, write
from tests.support.models import write_data
from tests.support.runs import assert_identical, column, stored, train

COUNT = 40
EXPECTED = [(n, f"café {n}") for n in range(COUNT)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(listing, "_SMALLEST_PART", 4)
    rows = jsonl({"image": f"{n}.png", "text": caption} for n, caption in EXPECTED)
    return write(tmp_path / "data", {f"{n}.png": png(n) for n in range(COUNT)} | {"metadata.jsonl": rows})


@pytest.fixture
def checks(monkeypatch):
    """The parts that are checked, as against taken from the last start."""
    done, real = [], checking.Checker._check
    monkeypatch.setattr(checking.Checker, "_check", lambda self, part: done.append(part) or real(self, part))
    return done


def test_an_interrupted_build_goes_on_and_a_change_redoes_only_its_part(load, folder, checks, monkeypatch):
    real = PictureFile.read
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PictureFile, "read", lambda file: real(file) if file.name != "20.png" else signal_stop())
        load(folder, pairs=False)
    interrupted = len(checks)
    assert trained_on(load(folder, pairs=False)) == EXPECTED
    assert 1 < interrupted < len(set(checks)) == len(checks) - 1

    checks.clear()
    monkeypatch.setattr(listing, "list_metadata", None)
    assert trained_on(load(write(folder, {"3.png": png(77)}), pairs=False))[3] == (77, "café 3")
    assert len(checks) == 1


def signal_stop():
    raise KeyboardInterrupt


def test_a_folders_captions_are_read_again_only_if_they_change(load, folder, checks):
    (folder / "metadata.jsonl").unlink()
    load(write(folder, {f"{n}.txt": caption for n, caption in EXPECTED}), pairs=False)
    checks.clear()
    assert dict(trained_on(load(write(folder, {"3.txt": "other"}), pairs=False))) == dict(EXPECTED) | {3: "other"}
    assert len(checks) == 1


def test_a_restart_says_what_the_first_start_said(load, folder, said):
    (folder / "metadata.jsonl").write_bytes((folder / "metadata.jsonl").read_text().encode("cp1252"))
    messages = [(load(folder, pairs=False, trust_index=trust), said())[1] for trust in (False, False, True)]
    assert "was read as Windows-1252" in messages[0]
    assert len(set(messages)) == 1


def test_a_trusted_index_looks_at_no_file_until_one_proves_it_wrong(load, folder):
    first = load(folder, pairs=False, trust_index=True).fingerprint
    write(folder, {"3.png": png(77)})
    moved = folder.rename(folder.with_name("moved"))
    trusted = load(folder, pairs=False, trust_index=True)
    assert trusted.fingerprint == first
    moved.rename(folder)
    with pytest.raises(ShardtrainError, match=r'"3.png" has changed'):
        trained_on(trusted)
    assert trained_on(load(folder, pairs=False, trust_index=True))[3] == (77, "café 3")
    assert [bucket.size for bucket in load(folder, pairs=False, trust_index=True, resolution=8).buckets] == [(8, 8)]


@pytest.mark.parametrize(
    "pattern", ["*.table/items.jsonl", "*.table/items.places", "*.table/rows", "*.note", "*.listed", "*.checked"]
)
@pytest.mark.parametrize(
    "damage",
    [lambda content: content[: len(content) // 2], lambda content: content.replace(b"1", b"2")],
    ids=["cut", "changed"],
)
def test_a_damaged_index_is_never_trained_on_and_is_rebuilt(load, folder, tmp_path, pattern, damage):
    load(folder, pairs=False)
    for path in (tmp_path / "cache").glob(f"indexes/*/{pattern}"):
        path.write_bytes(damage(path.read_bytes()))
    if "table" not in pattern:
        (folder / "0.png").touch()
        shutil.rmtree(next((tmp_path / "cache").glob("indexes/*/*.table")))
    try:
        found = trained_on(load(folder, pairs=False))
    except ShardtrainError as error:
        assert "Start again, and it will be rebuilt" in str(error)
        found = trained_on(load(folder, pairs=False))
    assert found == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
def test_a_file_of_many_blocks_reads_like_a_small_one(load, refusal, folder, monkeypatch, name, encoding):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    lines = (folder / "metadata.jsonl").read_text().splitlines()
    (folder / "metadata.jsonl").unlink()
    if name.endswith("csv"):
        lines = ["image,text", *(f'{n}.png,"{caption}"' for n, caption in EXPECTED)]
    assert trained_on(load(write(folder, {name: "\r\n".join(lines).encode(encoding)}), pairs=False)) == EXPECTED
    assert f'row {len(lines)}: image "x9.png" not found' in refusal(
        write(folder, {name: "\r\n".join(lines).replace("39.", "x9.").encode(encoding)}), pairs=False
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_lazy_scan_finds_the_upright_size_without_decoding(load, tmp_path, monkeypatch, kind):
    tags, file = Image.Exif(), io.BytesIO()
    tags[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (32, 8)).save(file, kind, exif=tags)
    settings = {"pairs": False, "default_caption": "a", "aspect_ratio_buckets": True, "bucket_step": 8}
    with monkeypatch.context() as patch:
        patch.setattr("shardtrain.data.index.scan.decode_source", None)
        lazy = load(write(tmp_path, {"a.png": file.getvalue()}), lazy_scan=True, **settings)
    assert [bucket.size for bucket in lazy.buckets] == [(8, 32)]
    assert list(lazy.buckets) == list(load(tmp_path, **settings).buckets)
    assert trained_on(lazy) == [(0, "a")]


@pytest.mark.full
def test_a_sample_found_bad_in_training_is_replaced_alike_on_any_layout_and_counted(job, tmp_path):
    data = write_data(tmp_path / "data")
    for name in ("images/2.png", "edges/5.png"):
        (data / name).write_bytes((data / name).read_bytes()[:200])
    job = {**job, "train_data_dir": data, "lazy_scan": True, "max_train_steps": 7, "checkpointing_steps": 4}
    output = train({**job, "train_batch_size": 1}, ranks=3)
    assert 'image "images/2.png" cannot be read' in output
    assert "6 samples were bad, and replaced" in output, "each of the two, in each of three epochs"
    alone = {**job, "train_batch_size": 3, "output_dir": tmp_path / "alone"}
    train({**alone, "max_train_steps": 4}, ranks=1)
    assert "6 samples were bad" in train({**alone, "resume_from_checkpoint": "latest"}, ranks=1)
    assert column(tmp_path / "alone", "loss") == pytest.approx(column(job["output_dir"], "loss"), rel=1e-4)


@pytest.mark.full
def test_a_resumed_run_keeps_the_version_of_its_order(job, tmp_path):
    def with_short_sorts(rank):
        from shardtrain.data.sampling import order

        order._MOST_SORTED = 0

    def with_order_version_1(rank):
        from shardtrain.training.setup import startup

        startup.ORDER_VERSION = 1

    job = {**job, "checkpointing_steps": 1}
    train(job, ranks=1, before=with_order_version_1)
    again = {**job, "output_dir": tmp_path / "again", "resume_from_checkpoint": job["output_dir"] / "checkpoint-1"}
    assert "warning" not in train(again, ranks=1, before=with_short_sorts)
    assert_identical(stored(tmp_path / "again/checkpoint-3"), stored(job["output_dir"] / "checkpoint-3"))
    train({**job, "output_dir": tmp_path / "new"}, ranks=1, before=with_short_sorts)
    assert column(tmp_path / "new", "loss") != column(job["output_dir"], "loss")


@pytest.mark.full
def test_nodes_with_caches_of_their_own_keep_the_index_with_the_run(job, tmp_path):
    def hide_the_cache(rank):
        from shardtrain.distributed.launch import shared_folders

        real = shared_folders.appears
        shared_folders.appears = lambda path: real(path) and not (rank and "cache" in path.parts)

    train(job, before=hide_the_cache, env={"SHARDTRAIN_CACHE": tmp_path / "cache"})
    assert list(job["output_dir"].glob(".indexes/*/*.table"))
    assert not list((tmp_path / "cache").rglob("*.table"))


@pytest.mark.parametrize(("written", "place"), [("sub\\a.png", "data/sub/a.png"), ("a.png", "a.png")])
def test_a_missing_file_is_found_once_it_is_in_any_place_where_it_may_be(load, folder, monkeypatch, written, place):
    monkeypatch.chdir(folder.parent)
    write(folder, {"rows.jsonl": jsonl({"image": name, "text": "a"} for name in ("1.png", written))})
    settings = {"jsonl_for_train": folder / "rows.jsonl", "pairs": False, "skip_bad_samples": True}
    assert trained_on(load(**settings)) == [(1, "a")]
    write(folder.parent, {place: png(77)})
    assert trained_on(load(**settings)) == [(1, "a"), (77, "a")]


@pytest.mark.parametrize("name", ["3.png", "3.txt"])
def test_a_passing_fault_of_the_disk_is_not_remembered(load, folder, monkeypatch, name):
    (folder / "metadata.jsonl").unlink()
    write(folder, {f"{n}.txt": caption for n, caption in EXPECTED})
    real = io.open

    def failing(path, *arguments, **options):
        if str(path).endswith(f"/{name}"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", failing)
        patch.setattr("io.open", failing)
        assert len(load(folder, pairs=False, skip_bad_samples=True)) == COUNT - 1
    assert sorted(trained_on(load(folder, pairs=False, skip_bad_samples=True))) == EXPECTED


def test_a_passing_fault_while_a_shard_is_listed_is_not_remembered(load, refusal, tmp_path, monkeypatch):
    def failing(member):
        raise BadPicture("cannot be read (Input/output error)")

    write(tmp_path, {"0.tar": tar({"a.png": png(7), "a.txt": "a"})})
    with monkeypatch.context() as patch:
        patch.setattr(TarMember, "read", failing)
        assert "Input/output error" in refusal(tmp_path, pairs=False)
    assert trained_on(load(tmp_path, pairs=False)) == [(7, "a")]


@pytest.mark.full
def test_a_bad_sample_that_is_alone_in_its_bucket_is_replaced_from_another(job, tmp_path):
    data = write_data(tmp_path / "data", 3, sizes=((16, 16), (16, 16), (32, 8)))
    (data / "images/2.png").write_bytes((data / "images/2.png").read_bytes()[:200])
    job = {**job, "train_data_dir": data, "lazy_scan": True, "aspect_ratio_buckets": True, "bucket_step": 8}
    output = train({**job, "train_batch_size": 1, "max_train_steps": 3}, ranks=1)
    assert 'image "images/2.png" cannot be read' in output
    assert len(column(job["output_dir"], "loss")) == 3
