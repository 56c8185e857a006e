"""CUDA graphs on the emulated device: the bits of the eager path, or a reason and the eager path itself."""

import itertools
import re
import shutil
from contextlib import contextmanager

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.architectures import write_pipeline
from shardtrain.algorithms import graphs
from shardtrain.distributed.cuda_graphs import mark_in_graph
from shardtrain.distributed.device import send
from shardtrain.families.base.draws import Draws
from shardtrain.methods.controlnet import ControlNet
from shardtrain.methods.method import Method
from shardtrain.sharding.replicas import replicated
from shardtrain.training.hooks import add_update_hook
from tests.support import emulated_gpu
from tests.support.faults import before_calls, before_updates, is_tracing
from tests.support.pairs import pair_settings, validation_settings
from tests.support.reference import train_controlnet
from tests.support.runs import COMMON, assert_identical, assert_same_training, column, stored, stored_group, train
from tests.support.tiers import full, tiered, tiered_pairs

WHOLE = {"sharding_strategy": "none", "shard_frozen": "off"}
OFF = "CUDA graphs are off for this run: "


def emulate(rank):
    """Print how many graphs each update has replayed."""
    emulated_gpu.install()

    @contextmanager
    def count(state):
        emulated_gpu.replays.clear()
        emulated_gpu.waits.clear()
        yield
        if rank == 0:
            print(f"\nreplays: {len(emulated_gpu.replays)} waits: {len(emulated_gpu.waits)}", flush=True)

    add_update_hook(count)


def counts(output, word="replays:"):
    rows = [line.split() for line in output.splitlines() if line.startswith("replays:")]
    return [int(row[row.index(word) + 1]) for row in rows]


@pytest.fixture(scope="module")
def two_shapes(data, tmp_path_factory):
    """Settings for data of which three samples are tall, and the others wide."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("shapes") / "data")
    for path in folder.glob("*/[0-2].png"):
        Image.open(path).resize((16, 24)).save(path)
    return {"train_data_dir": folder, "bucket_list": "16,24;24,16", "max_train_steps": 7}


def same_as_eager(settings, folder, ranks=1, before=emulate):
    """Train with and without graphs, demand the same bits, and return the output of the run with them."""
    settings = {"max_train_steps": 4, **settings, **WHOLE}
    outputs = {
        mode: train({**settings, "cuda_graphs": mode, "output_dir": folder / mode}, ranks, before=before)
        for mode in ("on", "off")
    }
    last = f"checkpoint-{settings['max_train_steps']}"
    assert_identical(stored(folder / "on" / last), stored(folder / "off" / last))
    assert column(folder / "on", "loss") == column(folder / "off", "loss")
    assert not any(counts(outputs["off"]))
    return outputs["on"]


@pytest.mark.parametrize(
    "pair",
    tiered_pairs(
        quick=["wan-lora"],
        also=[
            "sdxl-lora",
            "flux-controlnet",
            "z_image-lora",
            "sdxl_union-controlnet",
            "sd_inpaint-lora",
            "wan_vace-lora",
        ],
    ),
)
def test_every_family_and_method(base, data, tmp_path, pair):
    family, method = pair
    settings = {**pair_settings(family, method, base, data), "train_batch_size": 1, "max_train_steps": 5}
    settings |= {} if family == "unconditional" else {"mixed_precision": "bf16", "precompute": "on"}
    output = same_as_eager(settings, tmp_path)
    if family.startswith(("qwen_image", "z_image")):
        # Their stock code waits for the device, and their captions vary in length.
        assert output.count(OFF) == 1
    else:
        assert OFF not in output
        assert sum(counts(output)) >= 2


@pytest.mark.full
def test_two_ranks_accumulate_validate_and_resume_as_a_plain_loop_would(job, data, tmp_path):
    settings = {**job, **WHOLE, **validation_settings("sd", "controlnet", data), "cuda_graphs": "on"}
    settings |= {"train_batch_size": 1, "gradient_accumulation_steps": 2, "max_train_steps": 5, "use_ema": True}
    settings |= {"checkpointing_steps": 2, "deterministic": True, "precompute": "on"}
    output = train(settings, before=emulate)
    # The second update has the check's replay too.
    assert counts(output) == [0, 3, 2, 2, 2]
    assert counts(output, "waits:")[2:] == [1, 1, 1]
    reference, last = train_controlnet({**COMMON, **settings}, 4), job["output_dir"] / "checkpoint-5"
    for group, expected in (("model", "weights"), ("ema", "ema")):
        assert_same_training(stored_group(last, group), reference[expected], reference["start"])

    shutil.copytree(job["output_dir"] / "checkpoint-2", tmp_path / "again/checkpoint-2")
    again = {"output_dir": tmp_path / "again", "resume_from_checkpoint": "latest", "num_validation_images": 0}
    assert counts(train({**settings, **again}, before=emulate)) == [0, 3, 2]
    assert_identical(stored(tmp_path / "again/checkpoint-5"), stored(last))


@pytest.mark.full
def test_buckets_dropout_recomputation_and_a_trained_text_encoder_on_two_ranks(base, data, two_shapes, tmp_path):
    settings = {**pair_settings("sd", "lora", base, data), "lora_dropout": 0.3, "recompute": "full"}
    output = same_as_eager({**settings, **two_shapes, "train_batch_size": 1}, tmp_path, ranks=2)
    # Each of the two shapes is captured in one update, and has a check's replay in another.
    assert sorted(counts(output)) == [0, 0, 1, 1, 1, 2, 2]


@pytest.mark.full
def test_a_skipped_update_and_a_new_loss_scale_leave_the_graph_valid(base, data, tmp_path):
    def overflow_in_the_third_update(rank):
        emulate(rank)

        @contextmanager
        def rescale(state):
            state.progress.loss_scale = {0: 256.0, 2: 2.0**60, 3: 16.0}.get(state.progress.step, 256.0)
            yield

        add_update_hook(rescale)

    settings = {**pair_settings("sd", "lora", base, data), "train_text_encoder": None, "text_encoder_lr": None}
    output = same_as_eager({**settings, "mixed_precision": "fp16"}, tmp_path, before=overflow_in_the_third_update)
    assert "update 3 was skipped" in output
    assert counts(output) == [0, 2, 1, 1]


@pytest.mark.full
def test_captions_of_varying_length_are_said_once_and_run_eagerly(base, data, tmp_path):
    """Wan's are padded only where they are stored."""
    settings = {**pair_settings("wan", "lora", base, data), "num_frames": 5, "proportion_empty_prompts": 0.5}
    output = same_as_eager({**settings, "max_train_steps": 5}, tmp_path)
    assert output.count(OFF) == output.count(OFF + "the captions vary in length") == 1


@pytest.mark.full
def test_shapes_past_the_cap_run_eagerly(job, two_shapes, tmp_path):
    def one_graph(rank):
        emulate(rank)
        graphs.MOST_GRAPHS = 1

    output = same_as_eager({**job, **two_shapes}, tmp_path, before=one_graph)
    assert output.count("Further shapes run eagerly") == 1
    assert counts(output).count(0) > 1 < sum(counts(output))


@pytest.mark.slow
def test_a_replayed_sdxl_update_dispatches_under_a_twentieth_of_the_operations(data, tmp_path):
    """The model has all of SDXL's layers. Views count too, and the figures are printed."""

    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.operations += 1
            return func(*args, **(kwargs or {}))

    def count_operations(rank):
        @contextmanager
        def counted(state):
            with Count() as count:
                yield
            print(f"\noperations: {count.operations}")

        emulated_gpu.install()
        add_update_hook(counted)

    base = write_pipeline("narrow-sdxl", tmp_path / "base", weights=True)
    settings = {**WHOLE, "pretrained_model_name_or_path": base, "train_data_dir": data, "resolution": 64}
    settings |= {"mixed_precision": "bf16", "precompute": "on", "train_batch_size": 1}
    outputs = [
        train({**settings, "cuda_graphs": mode, "output_dir": tmp_path / mode}, 1, before=count_operations, timeout=900)
        for mode in ("off", "on")
    ]
    eager, replayed = (int(re.findall(r"operations: (\d+)", output)[-1]) for output in outputs)
    print(f"{eager:,} operations eagerly, and {replayed:,} with a graph")
    assert replayed < eager / 20


def _term(make):
    """Add `make(prediction)`, a factor, times each sample's mean square to the loss."""
    Method.loss_terms = lambda self, prediction, target, inputs: (
        {} if is_tracing() else {"planted": prediction.square().flatten(1).mean(1) * make(prediction)}
    )


def _steps():
    step = [0]
    before_updates(lambda number: step.__setitem__(0, number))
    return step


def _host_draw():
    def normal(draws, purpose, shape):
        generator = torch.Generator().manual_seed(draws._seeds[0])
        drawn = torch.randn(len(draws._seeds), *shape, generator=generator)
        return drawn if is_tracing() else drawn.pin_memory().to(draws.device, non_blocking=True)

    Draws.normal = normal


def _python_scalar():
    step = _steps()
    _term(lambda prediction: float(step[0]))


def _reallocated_buffer():
    buffers = []
    before_updates(lambda step: buffers.__setitem__(slice(None), [torch.ones((), device="cuda")]))
    _term(lambda prediction: buffers[0])


def _early_mark():
    early = []
    before_calls(replicated._Bucket, "collect", lambda count, bucket: early.append(mark_in_graph()))
    replicated.mark_in_graph = early.pop


def _own_loss():
    ControlNet.loss = lambda self, *arguments: Method.loss(self, *arguments)


DIFFERS = "a replay differs from the eager pass"
FAULTS = {
    "a host draw": (_host_draw, DIFFERS),
    "a Python scalar": (_python_scalar, DIFFERS),
    "a reallocated buffer": (_reallocated_buffer, f"{DIFFERS} by nan"),
    "a mark before its bucket is filled": (_early_mark, DIFFERS),
    "a sent tensor": (lambda: _term(lambda p: send(torch.ones(1), p.device)), "the loss sends a tensor from the host"),
    "a wait": (lambda: _term(lambda p: p.mean().item()), "called a synchronizing CUDA operation"),
    "a plug-in's loss": (_own_loss, "--method controlnet has a `loss` of its own"),
}


@pytest.mark.parametrize("name", tiered(FAULTS, quick=["a Python scalar"]))
def test_what_a_graph_would_get_wrong_is_said_once_and_runs_eagerly(job, tmp_path, name):
    plant, reason = FAULTS[name]
    output = same_as_eager({**job, "max_train_steps": 3}, tmp_path, before=lambda rank: (emulate(rank), plant()))
    assert output.count(OFF) == output.count(OFF + reason) == 1
    assert counts(output)[-1] == 0


@pytest.mark.full
def test_one_ranks_failure_is_told_and_ends_all_ranks_graphs(job):
    def fail_on_the_second_rank(rank):
        emulate(rank)
        captures = itertools.count()
        if rank == 1:
            _term(lambda p: p.mean().item() * 0 if next(captures) < 2 else 0)
        else:
            _term(lambda p: 0)

    output = train({**job, **WHOLE, "cuda_graphs": "on"}, before=fail_on_the_second_rank)
    assert output.count(OFF) == 1
    assert counts(output) == [0, 0, 0]


@pytest.mark.parametrize(
    ("layout", "before", "reason"),
    [(WHOLE, None, "there is no GPU"), full({}, emulate, "they need --sharding_strategy")],
)
def test_a_layout_that_rules_graphs_out_says_so(job, layout, before, reason):
    output = train({**job, **layout, "cuda_graphs": "on", "max_train_steps": 1}, ranks=1, before=before)
    assert output.count(OFF + reason) == 1
