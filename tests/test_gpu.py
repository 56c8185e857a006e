"""What only a GPU can show: its kernels and streams, NCCL, fp16 scaling, offload and determinism."""

import json
import os
import shutil
from importlib.util import find_spec

import pytest
import torch

import shardtrain
from shardtrain.distributed.device import has_float8
from shardtrain.distributed.world import join
from tests.library.test_recipes import RECIPES, UNET, batch, run
from tests.support import emulated_gpu, models
from tests.support.pairs import PAIRS, pair_settings, validation_settings
from tests.support.ranks import on_ranks
from tests.support.reference import train_controlnet
from tests.support.runs import COMMON, assert_identical, assert_same_training, column, stored, stored_group, train

HAS_GPU = bool(os.environ["SHARDTRAIN_TEST_GPUS"])
# `make gpu-report ARGS=--rehearse` runs these on CPU ranks, so that a mistake in them shows before a GPU is at hand.
REHEARSING = "SHARDTRAIN_TEST_GPUS_ON_CPU" in os.environ
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (HAS_GPU or REHEARSING), reason="needs a GPU")]

WHOLE = {"sharding_strategy": "none", "shard_frozen": "off"}
# An older FSDP cannot shard quantised weights.
WHOLE_BYTES = {} if torch.__version__ >= "2.12" else {"shard_frozen": "off"}
CONTROLS = [("sd_inpaint", "lora"), ("flux_concat", "lora"), ("sdxl_union", "controlnet"), ("wan_vace", "lora")]
LAYOUTS = {
    "sharded": (2, {"validation_mode": "sharded", "recompute": "full"}),
    "grad_op, deferred": (2, {"sharding_strategy": "grad_op", "gradient_accumulation_steps": 2}),
    "hybrid": (4, {"sharding_strategy": "hybrid", "shard_group_size": 2}),
    "whole": (2, {**WHOLE, "precompute": "on", "offload_ema": True, "recompute": "selective"}),
    "offloaded": (2, {"cpu_offload": True, "dataloader_num_workers": 1}),
    "offloaded replicas": (2, {**WHOLE, "cpu_offload": True}),
    "one rank": (1, {"sharding_strategy": None, "shard_frozen": None, "precompute": None}),
}


def train_on_gpus(settings, ranks=2, **options):
    """Train with a global batch of four."""
    size = 4 // ranks // settings.get("gradient_accumulation_steps", 1)
    output = train({**settings, "train_batch_size": size}, ranks, on_gpus=HAS_GPU, **options)
    assert f"on {ranks} x {'cuda' if HAS_GPU else 'cpu'}" in output


@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS.values(), ids=LAYOUTS)
def test_nccl_gives_the_weights_of_a_plain_cpu_loop(job, data, ranks, settings):
    validation = validation_settings("sd", "controlnet", data)
    train_on_gpus({**job, **validation, "use_ema": True, "checkpointing_steps": 1, **settings}, ranks)
    reference = train_controlnet({**COMMON, **job}, 4)
    for group, expected in (("model", "weights"), ("ema", "ema")):
        assert_same_training(
            stored_group(job["output_dir"] / "checkpoint-3", group), reference[expected], reference["start"], 1e-2
        )


@pytest.mark.parametrize(("family", "method"), [*PAIRS, *CONTROLS])
def test_a_cpu_run_continues_on_gpus_as_it_would_have(base, data, tmp_path, family, method):
    settings = {**pair_settings(family, method, base, data), "use_ema": True, "checkpointing_steps": 1}
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    train({**settings, **WHOLE, "output_dir": cpu, "train_batch_size": 4, "num_validation_images": 0}, ranks=1)
    shutil.copytree(cpu / "checkpoint-1", gpu / "checkpoint-1")
    resumed = {"output_dir": gpu, "resume_from_checkpoint": "latest"}
    train_on_gpus({**settings, **validation_settings(family, method, data), **resumed})
    assert column(gpu, "loss") == pytest.approx(column(cpu, "loss")[1:], rel=1e-3)
    start, expected, found = (
        stored_group(p) for p in (cpu / "checkpoint-1", cpu / "checkpoint-3", gpu / "checkpoint-3")
    )
    assert_same_training(found, expected, start, 1e-2)


@pytest.mark.parametrize("family", sorted({family for family, _ in PAIRS}))
def test_bf16_gradients_are_those_of_the_cpu(base, data, tmp_path, family):
    """Other attention kernels run here than in fp32, or under --deterministic."""
    settings = {**pair_settings(family, "full", base, data), **WHOLE, "num_validation_images": 0}
    settings |= {"mixed_precision": "bf16", "learning_rate": 1e-5}
    train({**settings, "output_dir": tmp_path / "cpu", "train_batch_size": 4}, ranks=1)
    train_on_gpus({**settings, "output_dir": tmp_path / "gpu"}, ranks=1)
    assert column(tmp_path / "gpu", "grad_norm") == pytest.approx(column(tmp_path / "cpu", "grad_norm"), rel=0.1)


@pytest.mark.parametrize("layout", [{}, WHOLE], ids=["sharded", "whole"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_validates_and_resumes_bit_identically(job, data, precision, layout):
    run = job["output_dir"]
    settings = {**job, **layout, **validation_settings("sd", "controlnet", data)}
    settings |= {"mixed_precision": precision, "deterministic": True}
    train_on_gpus({**settings, "checkpointing_steps": 1})
    assert column(run, "loss")[0] == pytest.approx(train_controlnet({**COMMON, **job}, 4)["loss"][0], rel=0.03)
    scale = json.loads((run / "checkpoint-3/manifest.json").read_text())["progress"]["loss_scale"]
    assert (scale is not None) == (precision == "fp16")
    unbroken = stored(run / "checkpoint-3")
    train_on_gpus({**settings, "resume_from_checkpoint": "checkpoint-1"})
    assert_identical(stored(run / "checkpoint-3"), unbroken)


@pytest.mark.parametrize(
    ("format_name", "ranks", "layout"),
    [("int8", 2, {}), ("fp8", 1, WHOLE), ("nf4", 1, {"cpu_offload": True, "recompute": "full"})],
    ids=["int8, sharded", "fp8, whole", "nf4, streamed"],
)
def test_a_quantised_base_trains_as_on_the_cpu(base, data, tmp_path, format_name, ranks, layout):
    layout = layout | WHOLE_BYTES
    settings = {**pair_settings("flux", "lora", base, data), "quantize_frozen": format_name, "checkpointing_steps": 1}
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    train({**settings, **WHOLE, "output_dir": cpu, "train_batch_size": 4}, ranks=1)
    train_on_gpus({**settings, **layout, **validation_settings("flux", "lora", data), "output_dir": gpu}, ranks)
    start, expected, found = (
        stored_group(p) for p in (cpu / "checkpoint-1", cpu / "checkpoint-3", gpu / "checkpoint-3")
    )
    assert_same_training(found, expected, start, 1e-2)


@pytest.mark.parametrize(("method", "format_name"), [("full", "no"), ("lora", "int8")])
def test_float8_follows_bf16_at_any_number_of_tokens(base, data, tmp_path, method, format_name):
    if not on_ranks(1, lambda: has_float8(join().device), on_gpus=HAS_GPU)[0]:
        pytest.skip("this GPU has no float8")
    settings = {**pair_settings("flux", method, base, data), "quantize_frozen": format_name, **WHOLE_BYTES}
    settings |= {"mixed_precision": "bf16", "learning_rate": 1e-5, "max_sequence_length": 7}
    train_on_gpus({**settings, "output_dir": tmp_path / "bf16"})
    train_on_gpus({**settings, "output_dir": tmp_path / "float8", "fp8_training": True})
    for name, tolerance in {"loss": 0.02, "grad_norm": 0.1}.items():
        assert column(tmp_path / "float8", name) == pytest.approx(column(tmp_path / "bf16", name), rel=tolerance)


@pytest.mark.parametrize(
    "option",
    [
        {"optimizer": "prodigy", "learning_rate": 1},
        {"optimizer": "adafactor", "adam_epsilon": None},
        {"optimizer": "muon"},
        {"context_parallel_size": 2},
    ],
    ids=lambda option: str(next(iter(option.values()))),
)
def test_optimizers_and_context_parallelism_train_as_on_the_cpu(base, data, tmp_path, option):
    settings = {**pair_settings("flux", "lora", base, data), "checkpointing_steps": 1, **option}
    settings |= {"global_batch_size": 2, "train_batch_size": None}
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    train({**settings, "output_dir": cpu, "context_parallel_size": None}, ranks=1)
    train({**settings, "output_dir": gpu}, on_gpus=HAS_GPU)
    ends = (stored_group(path) for path in (gpu / "checkpoint-3", cpu / "checkpoint-3", cpu / "checkpoint-1"))
    assert_same_training(*ends, tolerance=2e-2)


def emulate_in_rehearsal(rank):
    if not HAS_GPU:
        emulated_gpu.install()


def two_runs(settings, option, folder, ranks=1):
    """Train without and with `option`. Return the second run's output, and the weights for `assert_same_training`."""
    settings = {**WHOLE, "checkpointing_steps": 1, "max_train_steps": 4, **settings}
    for name, own in (("plain", {}), ("tuned", option)):
        run = {**settings, **own, "output_dir": folder / name}
        output = train(run, ranks, before=emulate_in_rehearsal, on_gpus=HAS_GPU, timeout=400)
    paths = ("tuned/checkpoint-4", "plain/checkpoint-4", "plain/checkpoint-1")
    return output, [stored_group(folder / path) for path in paths]


GRAPHED = {
    "controlnet": ("sdxl", "controlnet", 1, {"use_ema": True, "mixed_precision": "bf16"}),
    "two ranks, accumulating": ("sd", "full", 2, {"gradient_accumulation_steps": 2, "recompute": "selective"}),
    "dropout, fp16": ("sd", "lora", 1, {"lora_dropout": 0.2, "recompute": "full", "mixed_precision": "fp16"}),
    "transformer": ("flux", "lora", 1, {"recompute": "all_but_attention", "mixed_precision": "bf16"}),
    "video": ("wan", "lora", 1, {"precompute": "on", "num_frames": 5}),
}


@pytest.mark.parametrize(("family", "method", "ranks", "settings"), GRAPHED.values(), ids=GRAPHED)
def test_graphs_give_the_bits_of_eager(base, data, tmp_path, family, method, ranks, settings):
    settings = {**pair_settings(family, method, base, data), **validation_settings(family, method, data), **settings}
    output, weights = two_runs({**settings, "deterministic": True}, {"cuda_graphs": "on"}, tmp_path, ranks)
    assert "Replaying CUDA graphs" in output
    assert "CUDA graphs are off" not in output
    assert_identical(*weights[:2])


def test_graphs_pass_their_check_with_kernels_that_do_not_repeat_exactly(job, tmp_path):
    output, weights = two_runs({**job, "mixed_precision": "bf16"}, {"cuda_graphs": "on"}, tmp_path)
    assert "CUDA graphs are off" not in output
    assert_same_training(*weights, 0.1)


def test_graphs_that_cannot_be_captured_leave_the_device_usable(base, data, tmp_path):
    settings = {**pair_settings("z_image", "lora", base, data), "lora_dropout": 0.2, "deterministic": True}
    output, weights = two_runs(settings, {"cuda_graphs": "on"}, tmp_path)
    assert output.count("CUDA graphs are off") == 1
    assert_identical(*weights[:2])


@pytest.mark.parametrize("backend", ["cudnn", "flash3"])
def test_an_attention_backend_passes_its_check_and_gives_flashs_gradients(base, data, tmp_path, backend):
    if backend == "flash3" and not find_spec("flash_attn_interface"):
        pytest.skip("FlashAttention-3 is not installed")
    settings = {**pair_settings("flux", "full", base, data), "mixed_precision": "bf16", "learning_rate": 1e-5}
    output, _ = two_runs({**settings, "recompute": "all_but_attention"}, {"attention_backend": backend}, tmp_path)
    assert "Every other shape is checked too" in output
    assert "Another kernel" not in output
    assert column(tmp_path / "tuned", "grad_norm") == pytest.approx(column(tmp_path / "plain", "grad_norm"), rel=0.05)


@pytest.mark.parametrize("recompute", [{}, {"recompute": "all_but_attention", "recompute_blocks": 3}], ids=str)
def test_compiled_blocks_follow_eager(base, data, tmp_path, recompute):
    settings = {**WHOLE, **pair_settings("flux", "lora", base, data), "checkpointing_steps": 1}
    train_on_gpus({**settings, "output_dir": tmp_path / "eager"}, 1)
    train_on_gpus({**settings, **recompute, "compile": True, "output_dir": tmp_path / "compiled"}, 1, timeout=400)
    paths = ("compiled/checkpoint-3", "eager/checkpoint-3", "eager/checkpoint-1")
    assert_same_training(*(stored_group(tmp_path / path) for path in paths), 1e-2)


def test_8bit_adam_follows_adam(data, tmp_path):
    models.write("sd", tmp_path / "base", unet={"block_out_channels": [32, 64]})
    settings = {"pretrained_model_name_or_path": tmp_path / "base", "train_data_dir": data, "method": "full"}
    settings |= {"checkpointing_steps": 1, "learning_rate": 1e-3}
    train_on_gpus({**settings, "output_dir": tmp_path / "adam"})
    # On the CPU, compiling torchao's update for each shape would take minutes.
    env = {} if HAS_GPU else {"TORCHDYNAMO_DISABLE": 1}
    train_on_gpus({**settings, "use_8bit_adam": True, "output_dir": tmp_path / "8bit"}, timeout=400, env=env)
    paths = ("8bit/checkpoint-3", "adam/checkpoint-3", "adam/checkpoint-1")
    assert_same_training(*(stored_group(tmp_path / path) for path in paths), 0.1)


def test_tf32_follows_fp32(job):
    train_on_gpus({**job, "allow_tf32": True}, env={"NVIDIA_TF32_OVERRIDE": 1})
    assert column(job["output_dir"], "loss") == pytest.approx(train_controlnet({**COMMON, **job}, 4)["loss"], rel=0.01)


@pytest.mark.parametrize("title", RECIPES)
def test_the_librarys_recipes_train_and_resume(base, tmp_path, title):
    def on_device(number, rank):
        return {name: tensor.to(join().device) for name, tensor in batch(number, rank).items()}

    def work():
        before = UNET.from_pretrained(folder, subfolder="unet").state_dict()
        for numbers in (range(8), range(8, 16)):
            unet = run(title, folder, tmp_path, numbers, on_device)["unet"]
        after = shardtrain.full_state_dict(unet)
        assert all(tensor.isfinite().all() for tensor in after.values())
        start = {name: before.get(name, torch.zeros(())).to(tensor.dtype) for name, tensor in after.items()}
        trained = [
            name for name, parameter in unet.named_parameters() if parameter.requires_grad and "lora_A" not in name
        ]
        return sum((after[name] - start[name]).abs().sum().item() for name in trained)

    folder = base("sd")
    first, second = on_ranks(2, work, on_gpus=HAS_GPU)
    assert first == second > 0
