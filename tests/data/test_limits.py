"""Input past a limit is refused where it is read, and users' text stays text."""

import json
import tarfile

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFile

from shardtrain import ShardtrainError
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.cli import _parser
from shardtrain.commands.settings import read_settings
from shardtrain.config.parsing import read_yaml, to_yaml
from shardtrain.data.sources.captions import MAX_CAPTION_CHARACTERS
from shardtrain.training.setup.settings import resolve_config
from tests.data.colours import jsonl, pictures, png, rows, tar, texts, write
from tests.support.runs import start, train

ESCAPES = "\x1b[2J\nerror: forged"
SHORT_LINES = "a cat\n" * (MAX_CAPTION_CHARACTERS // 5)


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": png(), "a.txt": SHORT_LINES},
        {"a.png": png(), "a.txt": SHORT_LINES * 10},
        {"0.tar": tar({"a.png": png(), "a.txt": SHORT_LINES})},
        {"0.tar": tar({"a.png": png(), "a.json": json.dumps({"text": SHORT_LINES})})},
        {"a.png": png(), "metadata.csv": f'image,text\na.png,"{SHORT_LINES}"\n'},
        {"a.png": png(), "metadata.json": json.dumps([{"image": "a.png", "text": SHORT_LINES}])},
    ],
    ids=["file", "large file", "tar", "JSON in a tar", "CSV", "JSON"],
)
def test_a_caption_has_one_limit_whatever_its_source(refusal, tmp_path, files):
    message = refusal(write(tmp_path, files), pairs=False)
    assert "limit" in message
    assert list(files)[-1] in message


def test_a_huge_manifest_is_refused_unread(tmp_path):
    with (tmp_path / "manifest.json").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ShardtrainError, match=r"manifest\.json: larger than the limit of 64 MiB"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"instance_prompt: &a {'x' * 200_000}\nvalidation_prompt: [{'*a, ' * 5000}]", "aliases spelled out"),
        (f"instance_prompt: &a {'x' * 200_000}\nvalidation_prompt: [{'*a, ' * 5}]", "aliases spelled out"),
        (f"datasets: [&a {{train_data_dir: a}}, {'*a, ' * 20_000}]", "20,001 sources"),
        ("datasets: &a [*a]", "not valid YAML"),
        ('output_dir: "C:\\UDEADBEEF"', "not valid YAML"),
    ],
    ids=["many aliases", "five", "sources", "a circle", "no character"],
)
def test_the_limit_is_on_the_expanded_settings(tmp_path, text, message):
    with pytest.raises(ShardtrainError, match=message):
        resolve_config(read_yaml(write(tmp_path, {"a.yaml": text}) / "a.yaml"), None)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--tracker_project_name", "../../x", "would lead out of the run's"),
        ("--tracker_project_name", "/x", "would lead out of the run's"),
        ("--validation_prompt", "a \udcff", "character 3 is not valid UTF-8"),
    ],
)
def test_text_that_cannot_be_kept_is_refused_when_parsed(flag, value, message):
    with pytest.raises(ShardtrainError, match=f"{flag}.*{message}"):
        read_settings(_parser().parse_args(["train", flag, value]))


@given(
    st.lists(st.sampled_from([*"a :#-'\"\\\n\r\t\xa0\x85\x1b\x1a\u2028\ufeff", "style:\xa0"]), min_size=1).map("".join)
)
def test_any_prompt_comes_back_from_run_yaml(tmp_path_factory, prompt):
    path = tmp_path_factory.getbasetemp() / "prompt.yaml"
    path.write_text(to_yaml({"validation_prompt": [prompt], "validation_negative_prompt": prompt}))
    assert read_yaml(path) == {"validation_prompt": (prompt,), "validation_negative_prompt": prompt}
    assert yaml.safe_load(path.read_text())["validation_prompt"] == [prompt]


def test_running_out_of_memory_is_not_blamed_on_the_file(refusal, tmp_path, monkeypatch):
    def load(image):
        raise MemoryError

    write(tmp_path, pictures("{}.png", None) | texts("{}.txt"))
    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    message = refusal(tmp_path, pairs=False, skip_bad_samples=True)
    assert "ran out of host memory while decoding" in message
    assert "skip" not in message


def test_escapes_in_names_are_spelled_out_in_all_that_is_printed(job, tmp_path):
    lost = {"file_name": f"a {ESCAPES}.png", "conditioning_image": "edges/0.png", "text": "a"}
    data = write(tmp_path / f"data{ESCAPES}", {**pictures(), "metadata.jsonl": jsonl([*rows(), lost])})
    check = {"train_data_dir": data, "sheet": tmp_path / f"{ESCAPES}.png", "skip_bad_samples": True}
    job = {**job, "train_data_dir": data, "output_dir": tmp_path / f"out{ESCAPES}", "max_train_steps": 1}
    outputs = [train(check, 1, command="check-data"), train({**job, "skip_bad_samples": True}, 1)]
    with start({**job, "output_dir": tmp_path / "other"}, 1) as failing:
        assert failing.wait() != [0]
        outputs.append(failing.output)
    for output in outputs:
        assert r"\x1b[2J\nerror: forged" in output
        assert "\x1b[2J" not in output
        assert "\nerror: forged" not in output


def test_json_and_merge_keys_mean_what_they_say(tmp_path):
    merging = "datasets:\n- &a {train_data_dir: a, random_flip: true}\n- {<<: *a, train_data_dir: b}\n"
    write(tmp_path, {"a.yaml": json.dumps({"instance_prompt": "a \N{CAT}"}), "b.yaml": merging})
    assert read_yaml(tmp_path / "a.yaml") == {"instance_prompt": "a \N{CAT}"}
    assert read_yaml(tmp_path / "b.yaml")["datasets"][1] == {"train_data_dir": "b", "random_flip": True}


def test_a_tars_header_has_a_limit(refusal, tmp_path):
    header = tarfile.TarInfo("a")
    header.type, header.size = tarfile.XHDTYPE, 7 << 30
    with (tmp_path / "0.tar").open("wb") as file:
        file.write(header.tobuf(tarfile.USTAR_FORMAT))
        file.truncate(8 << 30)
    assert "has a header past the limit" in refusal(tmp_path / "0.tar", pairs=False)
