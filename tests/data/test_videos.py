"""Videos as samples: their sources, buckets and windows."""

import json
import shutil
import tarfile
from dataclasses import replace

import pytest
from PIL import Image

from shardtrain.cli import main
from shardtrain.config.schema import READING_VERSION
from shardtrain.data.batches import Collator
from shardtrain.data.dataset import load_dataset
from shardtrain.data.encodings.store import encoding_key
from shardtrain.data.fields import video_field
from shardtrain.data.media.images import to_image
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.data.sampling.stream import SampleStream, possible_inputs
from shardtrain.training.progress import Progress
from shardtrain.training.setup import startup
from shardtrain.utils.errors import ShardtrainError
from tests.support.fields import config_and_fields, mixture_of
from tests.support.ranks import Job
from tests.support.runs import assert_identical, stored, train
from tests.support.videos import number_of, numbered_frames, write_video

# The frames of each file, and their rate.
FILES = {"a.mp4": (9, 16), "b.webm": (6, 16), "c.MKV": (18, 32), "d.gif": (5, 16), "e.png": (1, 0), "f.gif": (1, 0)}
EXPECTED = {"a": [*range(9)], "b": [*range(5)], "c": [*range(0, 18, 2)], "d": [*range(5)], "e": [0], "f": [0]}


def as_folder(folder):
    folder.mkdir(exist_ok=True)
    for name, (count, fps) in FILES.items():
        if fps:
            write_video(folder / name.lower(), numbered_frames(count), fps).rename(folder / name)
        else:
            Image.fromarray(numbered_frames(1)[0]).save(folder / name)
        (folder / name).with_suffix(".txt").write_text(name[0])
    return folder


def as_jsonl(folder):
    rows = [json.dumps({"video": name, "caption": name[0]}) for name in FILES]
    (as_folder(folder) / "metadata.jsonl").write_text("\n".join(rows))
    return folder


def as_csv(folder):
    (as_folder(folder) / "metadata.csv").write_text(
        "".join(["video;prompt\r\n", *(f"{name};{name[0]}\r\n" for name in FILES)])
    )
    return folder


def as_tar(folder):
    with tarfile.open(folder / "0.tar", "w") as tar:
        tar.add(as_folder(folder / "files"), "")
    return folder / "0.tar"


@pytest.fixture
def clips(pool):
    def loaded(source, seed=0, reading_version=READING_VERSION, **settings):
        config, fields = config_and_fields(pairs=False, train_data_dir=source, **{"num_frames": (5, 9), **settings})
        config = replace(config, reading_version=reading_version)
        fields = (video_field(config, 16), *fields[1:])
        dataset = load_dataset(config, fields, 0, pool, skip_bad=False)
        return dataset, SampleStream(mixture_of(dataset, fields, config), [], seed, 1), fields

    return loaded


def frames_at(position, stream, fields):
    raw = Collator(fields, "bilinear")(stream.visits(range(position, position + 1)), 1).raw
    return raw["caption"][0], [number_of(to_image(frame.numpy())) for frame in raw["image"][0].unbind(1)]


@pytest.mark.parametrize("layout", [as_folder, as_jsonl, as_csv, as_tar])
def test_every_source_gives_clips_at_the_runs_rate_and_images_as_single_frames(layout, clips, tmp_path):
    source = layout(tmp_path)
    for _ in ("scanned", "remembered"):
        dataset, stream, fields = clips(source)
        assert {bucket: len(items) for bucket, items in dataset.buckets.items()} == {
            Bucket((16, 16), n): 2 for n in (1, 5, 9)
        }
        assert dict(frames_at(position, stream, fields) for position in range(6)) == EXPECTED


def test_a_run_on_images_passes_videos_over_and_takes_a_gifs_first_frame(clips, load, said, tmp_path):
    clips(as_folder(tmp_path))
    said()
    assert {bucket: len(items) for bucket, items in load(tmp_path, pairs=False).buckets.items()} == {
        Bucket((16, 16)): 3
    }
    assert '"a.mp4" and 2 more' in said()


def test_windows_cover_a_long_video_follow_the_seed_and_can_all_be_precomputed(clips, tmp_path):
    write_video(tmp_path / "long.mkv", numbered_frames(35))
    _, stream, fields = clips(tmp_path, default_caption="", random_flip=True)
    drawn = [frames_at(position, stream, fields)[1] for position in range(24)]
    assert sorted(set(map(tuple, drawn))) == [tuple(range(first, first + 9)) for first in (0, 8, 17, 26)]

    _, again, _ = clips(tmp_path, default_caption="", random_flip=True)
    assert [frames_at(position, again, fields)[1] for position in (23, 5)] == [drawn[23], drawn[5]]
    _, other, _ = clips(tmp_path, seed=1, default_caption="", random_flip=True)
    assert [frames_at(position, other, fields)[1] for position in range(24)] != drawn

    stored = set(map(encoding_key, possible_inputs(stream.distinct_groups()[0], 0, "image")))
    assert stored == {encoding_key([visit.image]) for visit in stream.visits(range(100))}
    assert len(stored) == 4 * 2


def test_a_turned_video_goes_to_the_bucket_of_its_upright_shape(clips, tmp_path):
    write_video(tmp_path / "phone.mp4", numbered_frames(5, (64, 32)), rotation=90)
    dataset, *_ = clips(tmp_path, default_caption="", bucket_list="16,32;32,16")
    assert list(dataset.buckets) == [Bucket((16, 32), 5)]


def test_a_video_is_refused_as_a_mask(clips, tmp_path):
    write_video(tmp_path / "a.mp4", numbered_frames(5))
    (tmp_path / "metadata.csv").write_text("video,mask,text\na.mp4,a.mp4,a\n")
    with pytest.raises(ShardtrainError, match=r'mask "a\.mp4" is a video, and must be a still image'):
        clips(tmp_path, masked_loss=True)


def test_check_data_reports_short_and_damaged_videos_and_shows_frames(base, tmp_path):
    folder = as_folder(tmp_path / "data")
    write_video(folder / "short.mp4", numbered_frames(3))
    (folder / "cut.mp4").write_bytes((folder / "a.mp4").read_bytes()[:500])
    flags = [
        "check-data",
        "--train_data_dir",
        str(folder),
        "--method",
        "lora",
        "--default_caption",
        "",
        "--resolution",
        "16",
    ]
    flags += ["--num_frames", "5", "9", "--sheet", str(tmp_path / "sheet.png")]
    for model, usable in ((None, 6), ("wan", 6), ("wan_i2v", 4)):
        arguments = flags + (["--pretrained_model_name_or_path", str(base(model))] if model else [])
        with Job(lambda arguments=arguments: main(arguments), 1) as job:
            assert job.wait() == [1]
            assert f"{usable} of 8 samples are usable" in job.output
            assert "2 at 16w x 16h and 9 frames" in job.output
            assert '"short.mp4" is too short: its 0.19 s are 3 frames at 16 fps' in job.output
            assert 'video "cut.mp4" is cut short' in job.output
            assert ('"e.png" is an image, so there is nothing to follow' in job.output) == (model == "wan_i2v")
    assert (tmp_path / "sheet.png").exists()


def write_odd_clips(folder):
    for name in ("a.mp4", "b.webp", "c.avi", "d.ts", "e.png"):
        write_video(folder / name, numbered_frames(5))
    write_video(folder / "f.mp4", numbered_frames(5)).rename(folder / "f.jpg")
    Image.fromarray(numbered_frames(1)[0]).save(folder / "g.webp")
    for name in "abcdefg":
        (folder / f"{name}.txt").write_text(name)
    return folder


def test_what_a_file_holds_decides_whether_it_is_a_clip_except_in_a_run_that_began_before(clips, load, tmp_path):
    def lengths(**settings):
        dataset, stream, fields = clips(tmp_path, **settings)
        return {name: len(frames) for name, frames in (frames_at(at, stream, fields) for at in range(len(dataset)))}

    write_odd_clips(tmp_path)
    assert lengths() == {**dict.fromkeys("abcdef", 5), "g": 1}
    assert lengths(reading_version=1) == {"a": 5, "b": 1, "e": 1, "f": 5, "g": 1}
    (tmp_path / "f.jpg").unlink()
    assert sorted(item["caption"][0] for item in next(iter(load(tmp_path, pairs=False).buckets.values()))) == [*"beg"]


def test_a_checkpoint_that_records_no_reading_version_resumes_on_the_samples_that_it_began_with(base, tmp_path):
    settings = {"pretrained_model_name_or_path": base("wan"), "method": "lora", "num_frames": 5, "max_train_steps": 4}
    settings |= {"train_data_dir": write_odd_clips(tmp_path / "data"), "max_sequence_length": 16}
    settings |= {"output_dir": tmp_path / "run", "checkpointing_steps": 2}

    def read_as_released(rank):
        startup.READING_VERSION, recorded = 1, Progress.to_manifest
        Progress.to_manifest = lambda own: {
            key: value for key, value in recorded(own).items() if key != "reading_version"
        }

    assert "5 samples" in train(settings, 1, before=read_as_released)
    unbroken = stored(tmp_path / "run/checkpoint-4")
    shutil.rmtree(tmp_path / "run/checkpoint-4")
    assert "5 samples" in train({**settings, "resume_from_checkpoint": "latest"}, 1)
    assert_identical(stored(tmp_path / "run/checkpoint-4"), unbroken)
    assert "5 samples" in train({**settings, "resume_from_checkpoint": "latest", "max_train_steps": 5}, 1)
    assert "7 samples" in train({**settings, "output_dir": tmp_path / "new", "max_train_steps": 1}, 1)


@pytest.mark.parametrize("names_model", [False, True])
def test_check_data_needs_no_method_to_check_clips(base, tmp_path, names_model):
    settings = {"train_data_dir": write_odd_clips(tmp_path / "data"), "num_frames": 5, "sheet": tmp_path / "sheet.png"}
    settings |= {"pretrained_model_name_or_path": base("wan") if names_model else None}
    assert "7 of 7 samples are usable" in train(settings, 1, command="check-data")
