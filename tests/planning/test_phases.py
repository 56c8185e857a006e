"""What `plan` predicts for encoding, validation and the export, against the allocator's peak in a real run."""

import re
from pathlib import Path

import pytest
import torch
from torch import profiler

from benchmarks.architectures import narrowed, write_pipeline
from shardtrain.distributed import device
from shardtrain.planning.auto import predictions
from shardtrain.planning.job import Cluster
from shardtrain.training import run
from shardtrain.training.evaluation.validation import Validator
from shardtrain.training.output import folder
from shardtrain.training.setup import build
from tests.planning.test_plan import GIB, estimator_for
from tests.support import models
from tests.support.pairs import text_settings
from tests.support.runs import COMMON, refused, train
from tests.support.tiers import full
from tests.support.tiny import TINY

VALIDATING = {"validation_prompt": ("a",), "num_validation_images": 1, "validation_inference_steps": 2}
WIDE_TEXT = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 3}
MID_SIZES = {
    "sd": {"unet": {"block_out_channels": [64, 128]}, "vae": {"block_out_channels": [32, 64]}},
    "z_image": {
        "transformer": {"cap_feat_dim": 256},
        "text_encoder": WIDE_TEXT,
        "vae": {"block_out_channels": [32, 64]},
    },
    "wan": {"vae": {"base_dim": 32}, "transformer": {"ffn_dim": 4096}},
}


def in_bf16(family, place, **sizes):
    """Weights that need no cast would stay in their mapped file, and not be counted."""
    return write_pipeline(narrowed(TINY[family], **sizes), place, weights=True, adjust=lambda model: model.bfloat16())


def measure_phases(rank):
    """Print the most that tensors held in each phase. One recording spans the run, so that it sees the weights too."""

    def marked(owner, name, phase):
        inner = getattr(owner, name)

        def wrapper(*arguments, **named):
            with profiler.record_function(f"phase {phase}"):
                return inner(*arguments, **named)

        setattr(owner, name, wrapper)

    def recorded(*arguments, inner=run._run):
        with profiler.profile(profile_memory=True) as recording:
            result = inner(*arguments)
        events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        # The profiler also counts a file of weights that is mapped.
        mapped = {
            path.stat().st_size
            for path in Path(arguments[0].config.pretrained_model_name_or_path).rglob("*.safetensors")
        }
        changes = [event for event in events if event.name() == "[memory]" and abs(event.nbytes()) not in mapped]
        times, held = torch.tensor([[event.start_ns(), event.nbytes()] for event in changes]).T
        held = held.cumsum(0)
        for event in (event for event in events if event.name().startswith("phase ")):
            before, within = times < event.start_ns(), (times >= event.start_ns()) & (times <= event.end_ns())
            print(f"\nmeasured {event.name()[6:]} {torch.cat([held[before][-1:], held[within]]).max()}")
        return result

    if rank == 0:
        marked(build, "encode_ahead", "encoding")
        marked(Validator, "run", "validation")
        marked(Validator, "run_on_result", "result")
        marked(folder, "write_result", "export")
        run._run = recorded


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("sd", 1, {"method": "controlnet", "resolution": 64}),
        full("sd", 2, {"method": "full", "resolution": 64, "validation_mode": "summon"}),
        full("sd", 2, {"method": "full", "resolution": 64, "validation_mode": "sharded"}),
        full("z_image", 1, {"method": "lora", "resolution": 64}),
        # At smaller heights the CPU unfolds a 3-D convolution into 27 copies, which it does at no real size.
        full("wan", 1, {"method": "lora", "bucket_list": "512,16", "validation_size": (16, 512), "num_frames": (5,)}),
    ],
)
def test_each_phase_is_predicted_within_a_tenth(family, ranks, settings, data, tmp_path):
    model = in_bf16(family, tmp_path / "base", **MID_SIZES[family])
    settings = {**COMMON, **VALIDATING, **text_settings(family), **settings, "precompute": "on", "center_crop": True}
    settings |= {"pretrained_model_name_or_path": str(model), "validation_steps": 1, "max_train_steps": 2}
    settings |= {"sharding_strategy": "none", "shard_frozen": "off"} if ranks == 1 else {}
    own = {
        "train_data_dir": models.video_data(data, False) if family == "wan" else data,
        "output_dir": tmp_path / "out",
    }
    own |= {"validation_image": data / "edges/0.png"} if settings["method"] == "controlnet" else {}
    own |= {"skip_bad_samples": True, "async_checkpointing": False, "precompute_dir": tmp_path / "store"}
    output = train(settings | own, ranks, before=measure_phases)
    measured = {name: int(value) for name, value in re.findall(r"measured (\w+) (\d+)", output)}
    predicted = next(predictions(*estimator_for({**settings, "report_to": ()}, Cluster(ranks, ranks, GIB, True))))
    print(
        "predicted / measured:",
        predicted.encoding_peak / measured["encoding"],
        predicted.validation_peak / measured["validation"],
        measured,
        predicted.peak,
    )
    assert predicted.encoding_peak == pytest.approx(measured["encoding"], rel=0.1)
    assert predicted.validation_peak == pytest.approx(measured["validation"], rel=0.1)
    assert max(measured["result"], measured["export"]) < 1.1 * max(predicted.peak, predicted.validation_peak)


@pytest.fixture(scope="module")
def large_samples(tmp_path_factory):
    """Settings with which decoding a sample takes several times what an update does."""
    model = in_bf16("sd", tmp_path_factory.mktemp("sd"), vae={"block_out_channels": [64, 8], "sample_size": 64})
    settings = {**COMMON, **VALIDATING, "pretrained_model_name_or_path": str(model), "method": "lora"}
    return settings | {"validation_size": (160,), "max_train_steps": 2, "validation_steps": 1}


@pytest.mark.full
def test_a_sample_is_decoded_in_tiles_when_it_must_be(large_samples, data, tmp_path):
    def predicted(memory):
        return next(predictions(*estimator_for({**large_samples, "report_to": ()}, Cluster(1, 1, memory, True))))

    whole = predicted(GIB)
    tiled = predicted(memory := whole.validation_peak)
    assert (whole.layout.tiles_vae, tiled.layout.tiles_vae) == (False, True)

    def plant(rank):
        device.memory_bytes = lambda *_: memory
        measure_phases(rank)

    own = {"train_data_dir": data, "output_dir": tmp_path}
    output = train(large_samples | own, 1, before=plant)
    assert "decodes its samples in tiles" in output
    measured = int(re.search(r"measured validation (\d+)", output)[1])
    print("predicted / measured:", tiled.validation_peak / measured, whole.validation_peak / measured)
    assert tiled.validation_peak == pytest.approx(measured, rel=0.1)
    assert measured < 0.6 * whole.validation_peak


@pytest.mark.parametrize(
    "by_sources", [False, full(True)], ids=["its own size", "sources that are smaller than the run"]
)
def test_start_up_refuses_a_validation_that_cannot_fit(large_samples, data, tmp_path, by_sources):
    def plant(rank):
        device.memory_bytes = lambda *_: 3 * 2**20

    own = {"train_data_dir": data, "output_dir": tmp_path}
    if by_sources:
        sources = [{"train_data_dir": str(own.pop("train_data_dir")), "resolution": 16}]
        own |= {"datasets": sources, "resolution": 160, "validation_size": None}
    output = refused(large_samples | own, before=plant)
    assert re.search("validation would need about .* a device has 3 MiB. Try .*--validation_size", output)
    assert "(frozen)" not in output, "before any model loads"


def test_plan_counts_a_text_encoder_that_is_larger_than_all_of_an_update(tmp_path):
    model = models.write("wan", tmp_path, text_encoder={"d_ff": 2**16})
    settings = {"pretrained_model_name_or_path": str(model), "method": "lora", "resolution": 16, "num_frames": (5,)}
    cluster = Cluster(1, 1, 16 * 2**20)
    prediction = next(predictions(*estimator_for(settings | text_settings("wan") | {"precompute": "on"}, cluster)))
    assert prediction.update_fits(cluster)
    assert not prediction.fits(cluster)
    assert prediction.needed(cluster) > (model / "text_encoder/model.safetensors").stat().st_size


@pytest.mark.full
def test_a_quantised_encoders_expanded_weight_counts_once_for_a_batch(tmp_path):
    model = models.write("wan", tmp_path, text_encoder={"d_ff": 2**14, "d_model": 256}, transformer={"text_dim": 256})
    settings = {"pretrained_model_name_or_path": str(model), "method": "lora", "resolution": 16, "num_frames": (5,)}
    settings |= {"max_sequence_length": 2, "precompute": "on", "quantize_frozen": "int8", "train_batch_size": 1}
    one, eight = (next(predictions(*estimator_for(settings, Cluster(1, 1, GIB, on_host)))) for on_host in (True, False))
    assert one.encoding_peak < eight.encoding_peak < 1.15 * one.encoding_peak


@pytest.mark.full
def test_a_run_that_makes_no_sample_is_not_refused_for_their_size(large_samples, data, tmp_path):
    def plant(rank):
        device.memory_bytes = lambda *_: 3 * 2**20

    own = {"train_data_dir": data, "output_dir": tmp_path, "num_validation_images": 0, "with_prior_preservation": True}
    own |= {"class_prompt": "a", "class_data_dir": data / "edges", "num_class_images": 2}
    assert "Finished" in train(large_samples | own, 1, before=plant)
