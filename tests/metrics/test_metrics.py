import numpy as np
import pytest
from PIL import Image, ImageChops
from safetensors.torch import load_file

from shardtrain import ShardtrainError
from shardtrain.config.schema import TrainConfig
from shardtrain.data.media.transforms import Canny
from shardtrain.demo.circles import Circle
from shardtrain.metrics.chosen import ChosenMetrics
from shardtrain.metrics.control import Control
from shardtrain.metrics.features import Kid
from shardtrain.training.evaluation.cases import Case
from tests.support.inprocess import algorithm_for
from tests.support.judging import plain_kid, write_dinov2


def test_kid_and_its_error_equal_the_estimate_and_the_jackknife_taken_pair_by_pair():
    chance = np.random.default_rng(0)
    made, real = chance.normal(0.5, size=(5, 8)), chance.normal(size=(9, 8))
    without_made = [plain_kid(np.delete(made, row, 0), real) for row in range(5)]
    without_real = [plain_kid(made, np.delete(real, row, 0)) for row in range(9)]
    expected = plain_kid(made, real), np.sqrt(4 * np.var(without_made) + 8 * np.var(without_real))
    assert Kid(TrainConfig()).summarize(made, real) == pytest.approx(expected)


def test_kid_has_no_bias_and_its_error_is_about_its_spread():
    chance, kid = np.random.default_rng(0), Kid(TrainConfig())

    def repeated(shift):
        draws = ((chance.normal(shift, size=(40, 8)), chance.normal(size=(60, 8))) for _ in range(400))
        return np.array([kid.summarize(*each) for each in draws]).T

    alike, _ = repeated(0)
    assert abs(alike.mean()) < 3 * alike.std() / 20
    values, errors = repeated(0.7)
    assert errors.mean() == pytest.approx(values.std(), rel=0.15)


def test_control_falls_as_a_sample_leaves_its_edges():
    disc = Circle(12, 16, 8, "yellow").disc()
    case = Case("", {"image": Canny.apply(disc, Canny.usual_strength())}, disc.size, transform=("image", "canny"))
    control = Control(TrainConfig())
    scores = [control.measure(ImageChops.offset(disc, pixels, 0), case) for pixels in (0, 1, 3, 9)]
    assert scores[0] == pytest.approx(1)
    assert scores[0] > scores[1] > 0.7 > scores[2] > scores[3]
    assert control.measure(Image.new("RGB", disc.size), case) == 0


def chosen(base, **settings):
    algorithm = algorithm_for({"pretrained_model_name_or_path": base("sd"), "method": "lora", **settings})
    return ChosenMetrics(algorithm._config, algorithm)


def test_two_metrics_of_one_model_count_it_once(base, tmp_path):
    metrics = chosen(base, validation_metrics=("kid", "similarity", "jpeg_size"), metric_model=write_dinov2(tmp_path))
    assert metrics.memory_bytes() == sum(tensor.nbytes for tensor in load_file(tmp_path / "model.safetensors").values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation_metrics": ("kdi",)}, "kdi is not supported: choose from kid, similarity, control, jpeg_size"),
        ({"validation_metrics": ("kid",)}, "kid needs 3 or more held-out pictures"),
        ({"validation_metrics": ("kid",), "num_validation_images": 2}, "3 or more samples, and there would be 2"),
        ({"validation_metrics": ("control",)}, "needs --conditioning_transform"),
        ({"validation_metrics": ("similarity",), "algorithm": "dmd2"}, "--algorithm dmd2 reads none"),
        ({"validation_metrics": ("similarity",), "metric_model": "text_encoder"}, "not a DINOv2"),
        ({"validation_metrics": ("clip",)}, "needs --reward_model"),
        ({"validation_metrics": ("clip",), "reward_model": "text_encoder"}, "no CLIP-style model"),
        ({"keep_best": "validation_loss"}, "is not measured in this run: pass --validation_samples"),
        (
            {"keep_best": "kid", "validation_metrics": ("control",)},
            "add it to --validation_metrics, or choose from control",
        ),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(base, settings, message, monkeypatch):
    monkeypatch.chdir(base("sd"))
    with pytest.raises(ShardtrainError, match=message):
        chosen(base, **settings).check([Case("a cat", {}, (16, 16))])
