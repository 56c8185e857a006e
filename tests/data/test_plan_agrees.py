"""`plan` precomputes what the run would, and samples at the size that the run would."""

import re

import pytest
from PIL import Image

from shardtrain.cli import main
from shardtrain.commands import plan
from shardtrain.commands.plan import report
from shardtrain.planning.job import Cluster
from shardtrain.utils.errors import ShardtrainError
from tests.support.models import write_data
from tests.support.runs import flags, train

CLUSTER = Cluster(1, 1, 2**30)


@pytest.fixture
def settings(base):
    return {"pretrained_model_name_or_path": str(base("sd")), "method": "lora", "resolution": 16}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, {"captions"}),
        ({"center_crop": True}, {"captions", "images"}),
        ({"precompute": "on"}, {"captions", "images"}),
        ({"center_crop": True, "precompute": "off"}, set()),
        ({"center_crop": True, "shuffle_caption": True}, {"images"}),
        ({"center_crop": True, "lazy_scan": True}, {"captions"}),
        ({"center_crop": True, "train_text_encoder": True}, {"images"}),
        ({"datasets": ({"train_data_dir": "/absent", "center_crop": True},)}, {"captions", "images"}),
    ],
)
def test_without_data_the_settings_decide(settings, more, expected):
    assert plan.planned_job(settings | more, CLUSTER)[0].precomputed_encoders == expected


def test_what_the_run_refuses_is_refused(settings):
    with pytest.raises(ShardtrainError, match="--precompute on is not possible for captions: their tags"):
        plan.planned_job(settings | {"precompute": "on", "shuffle_caption": True}, CLUSTER)


@pytest.mark.parametrize(
    ("width", "steps", "expected"),
    [
        (16, 6, {"captions", "images"}),
        pytest.param(24, 6, {"captions"}, marks=pytest.mark.full),
        pytest.param(16, 1, set(), marks=pytest.mark.full),
    ],
)
def test_with_data_it_precomputes_what_the_run_does(settings, tmp_path, monkeypatch, width, steps, expected):
    planned = []
    monkeypatch.setattr(report, "_lines", lambda forecast, *_, **__: planned.append(forecast.planned.job) or ())
    settings |= {"train_data_dir": write_data(tmp_path / "data", sizes=((width, 16),)), "center_crop": False}
    settings |= {"precompute": "auto", "precompute_dir": tmp_path / "store", "output_dir": tmp_path / "run"}
    settings |= {"max_train_steps": steps, "train_batch_size": 4}
    main(["plan", *flags(settings), "--devices", "1", "--device_memory", "1GiB"])
    precomputed = set(re.findall(r"(\w+) yes \(", train(settings, ranks=1)))
    assert planned[0].precomputed_encoders == precomputed == expected


def test_samples_take_the_shape_of_the_validation_image_if_it_is_there(settings, tmp_path):
    settings |= {"method": "controlnet", "aspect_ratio_buckets": True, "bucket_step": 8}
    settings |= {"validation_prompt": ("a",), "validation_image": (str(tmp_path / "wide.png"),)}
    assert plan.planned_job(settings, CLUSTER)[0].sampled.size == (16, 16)
    Image.new("RGB", (64, 16)).save(tmp_path / "wide.png")
    assert plan.planned_job(settings, CLUSTER)[0].sampled.size == (32, 8)
