"""A trace of a few blocks and short clips, once extended, is the trace of the whole."""

import pytest

from benchmarks.architectures import narrowed, write_pipeline
from shardtrain.commands.plan import planned_job
from shardtrain.planning import stretches
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Cluster
from shardtrain.planning.layout import Layout
from shardtrain.planning.traces import Traces, training_request
from tests.support.pairs import text_settings
from tests.support.tiers import full
from tests.support.tiny import TINY

CLUSTER = Cluster(2, 2, 2**30)
DEEP = {
    "qwen_image": {"transformer": {"num_layers": 10}},
    "sana": {"transformer": {"num_layers": 6}, "text_encoder": {"num_hidden_layers": 5}},
    "wan": {"transformer": {"num_layers": 5}, "text_encoder": {"num_layers": 5}},
    "flux": {"transformer": {"num_layers": 4, "num_single_layers": 8}},
    "z_image": {"transformer": {"n_layers": 8}},
    "wan_vace": {"transformer": {"num_layers": 8, "vace_layers": [0, 2, 4, 6]}},
}


def estimators(folder, family, settings):
    """Return one that abridges, and one that does not."""
    base = write_pipeline(narrowed(TINY[family], **DEEP[family]), folder / "base", weights=False)
    given = {"pretrained_model_name_or_path": str(base), "method": "lora", "resolution": 32, "train_batch_size": 1}
    job, config = planned_job(given | text_settings(family) | settings, CLUSTER)
    return [Estimator(job, config, CLUSTER, Traces(job, config, abridged=abridged)) for abridged in (True, False)]


def figures(estimator, layout):
    prediction = estimator.predict(layout)
    peaks = prediction.peak, prediction.validation_peak, prediction.encoding_peak
    return [*peaks, *prediction.traffic, *estimator.work(layout)]


@pytest.fixture
def called(monkeypatch):
    """The paths of the transformer's units that really run."""
    paths, enter = set(), stretches.Recorder._enter

    def note(recorder, unit, *given):
        paths.update([unit.path] if unit.component == "transformer" else [])
        enter(recorder, unit, *given)

    monkeypatch.setattr(stretches.Recorder, "_enter", note)
    return paths


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("sana", {"method": "full", "precompute": "off"}, {}),
        full("wan", {"quantize_frozen": "nf4", "num_frames": (5,)}, {"recompute": "all_but_attention"}),
        full("qwen_image", {"algorithm": "dpo"}, {}),
        full("flux", {"method": "full"}, {"recompute": "full", "recompute_blocks": 8}),
        full("z_image", {}, {"recompute": "full", "context": 2, "accumulation": 2}),
    ],
)
def test_three_blocks_of_each_stack_give_the_very_same_pass(tmp_path, called, family, settings, layout):
    layout = Layout("full", True, **layout)
    abridged, whole = estimators(tmp_path, family, settings)
    found, few = figures(abridged, layout), set(called)
    assert found == figures(whole, layout)
    assert few < called
    request = training_request(layout, 1)
    assert abridged.traces.get(request) == whole.traces.get(request)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "settings"),
    [("wan", {"num_frames": (41,), "validation_prompt": ("a",)}), ("qwen_image", {"method": "controlnet"})],
)
def test_long_clips_and_controlnets_come_within_two_percent(tmp_path, called, family, settings):
    abridged, whole = estimators(tmp_path, family, settings)
    found, few = figures(abridged, Layout("full", True)), set(called)
    assert found == pytest.approx(figures(whole, Layout("full", True)), rel=0.02)
    assert few < called


@pytest.mark.full
def test_a_model_whose_blocks_depend_on_their_places_is_traced_whole(tmp_path):
    abridged, whole = estimators(tmp_path, "wan_vace", {"num_frames": (5,), "method": "full"})
    assert figures(abridged, Layout("full", True)) == figures(whole, Layout("full", True))
