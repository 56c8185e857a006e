"""Each way to save time or memory leaves the result alone."""

import json
import re
import shutil
import weakref
from contextlib import ExitStack, contextmanager

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from shardtrain.sharding.data_parallel import trained_parameters
from shardtrain.sharding.recompute import RECOMPUTE_MODES
from shardtrain.training.hooks import add_update_hook
from tests.support import models
from tests.support.faults import alter_losses
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.pairs import pair_settings, validation_settings
from tests.support.runs import assert_identical, assert_same_training, column, refused, stored, stored_group, train
from tests.support.tiers import full

# torchao compiles its update for each shape, which would take minutes here and is not what is being tested.
UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1"}


def weights(run, step=3):
    return stored_group(run / f"checkpoint-{step}")


@pytest.mark.full
def test_cpu_offload_trains_validates_and_resumes_bit_identically(job, data, tmp_path):
    settings = {**job, "use_ema": True, "checkpointing_steps": 1, **validation_settings("sd", "controlnet", data)}
    train({**settings, "output_dir": tmp_path / "plain"})
    shutil.copytree(tmp_path / "plain/checkpoint-1", job["output_dir"] / "checkpoint-1")
    train({**settings, "cpu_offload": True, "resume_from_checkpoint": "latest"})
    assert_identical(stored(job["output_dir"] / "checkpoint-3"), stored(tmp_path / "plain/checkpoint-3"))


def test_8bit_adam_follows_adam_and_resumes(base, data, tmp_path):
    models.write("sd", tmp_path / "base", unet={"block_out_channels": [32, 64]})
    settings = {
        **pair_settings("sd", "full", base, data),
        "pretrained_model_name_or_path": tmp_path / "base",
        "checkpointing_steps": 1,
        "learning_rate": 1e-3,
    }
    train({**settings, "output_dir": tmp_path / "fp32"})
    settings["use_8bit_adam"] = True
    train({**settings, "output_dir": tmp_path / "8bit"}, env=UNCOMPILED)
    unbroken, start = stored(tmp_path / "8bit/checkpoint-3"), weights(tmp_path / "fp32", 1)
    assert any(".scales." in name for name in unbroken)
    assert_same_training(weights(tmp_path / "8bit"), weights(tmp_path / "fp32"), start, tolerance=0.05)

    def count_expanded_moments(rank):
        from torchao.optim.subclass_8bit import OptimState8bit

        dequantize, alive = OptimState8bit.dequantize, weakref.WeakSet()

        def counted(moment, *arguments, **options):
            values = dequantize(moment, *arguments, **options)
            alive.add(values.untyped_storage())
            assert len(alive) <= 8, "a save must not expand all moments at once"
            return values

        OptimState8bit.dequantize = counted

    resumed = {**settings, "resume_from_checkpoint": tmp_path / "8bit/checkpoint-1"}
    train({**resumed, "output_dir": tmp_path / "same"}, env=UNCOMPILED, before=count_expanded_moments)
    assert_identical(stored(tmp_path / "same/checkpoint-3"), unbroken)
    train({**resumed, "output_dir": tmp_path / "other"}, ranks=1, env=UNCOMPILED)
    assert_same_training(weights(tmp_path / "other"), weights(tmp_path / "8bit"), start, tolerance=0.05)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "recompute",
    [{"gradient_checkpointing": True}, full({"recompute": "all_but_attention", "recompute_blocks": 3})],
    ids=["full", "all but attention in three blocks"],
)
def test_compiled_blocks_train_alike_and_export_stock_keys(base, data, tmp_path, backend, recompute):
    def choose_backend(rank):
        def counting(graph, inputs, **options):
            print("compiled a graph")
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        compile_module = torch.nn.Module.compile
        torch.nn.Module.compile = lambda module, **options: compile_module(module, backend=counting, **options)

    settings = {
        **pair_settings("flux", "full", base, data),
        **validation_settings("flux", "full", data),
        "checkpointing_steps": 1,
    }
    train({**settings, "output_dir": tmp_path / "eager"})
    compiled = {**settings, **recompute, "output_dir": tmp_path / "compiled", "compile": True}
    output = train(compiled, before=choose_backend, timeout=550)
    assert "compiled a graph" in output
    assert_same_training(weights(tmp_path / "compiled"), weights(tmp_path / "eager"), weights(tmp_path / "eager", 1))
    file = "transformer/diffusion_pytorch_model.safetensors"
    assert load_file(tmp_path / "compiled" / file).keys() == load_file(base("flux") / file).keys()
    assert (
        json.loads((tmp_path / "compiled/transformer/config.json").read_text())["_class_name"]
        == "FluxTransformer2DModel"
    )


@pytest.mark.slow
def test_blocks_compile_once_for_all_buckets_and_not_again_after_a_requeue(base, tmp_path):
    def report_compilations(rank):
        @contextmanager
        def report(state):
            yield
            counters = torch._dynamo.utils.counters
            print(f"\ngraphs {counters['stats']['unique_graphs']} misses {counters['inductor']['fxgraph_cache_miss']}")

        add_update_hook(report)

    (tmp_path / "data").mkdir()
    for number, size in enumerate([(16, 16), (16, 24), (32, 16), (32, 24)]):
        Image.new("RGB", size, (60 * number, 0, 0)).save(tmp_path / f"data/{number}.png")
    settings = {"pretrained_model_name_or_path": base("flux"), "method": "lora", "max_sequence_length": 8}
    settings |= {"train_data_dir": tmp_path / "data", "default_caption": "a", "bucket_list": "16,16;24,16;16,32;24,32"}
    settings |= {"compile": True, "train_batch_size": 1, "output_dir": tmp_path / "out"}
    found = []
    for number, more in enumerate([{"max_train_steps": 4}, {"max_train_steps": 8, "resume_from_checkpoint": "latest"}]):
        (tmp_path / f"node-{number}").mkdir()
        env = {"TMPDIR": tmp_path / f"node-{number}", "SHARDTRAIN_CACHE": tmp_path / "cache"}
        output = train({**settings, **more}, 1, before=report_compilations, env=env, timeout=550)
        found.append([tuple(map(int, pair)) for pair in re.findall(r"graphs (\d+) misses (\d+)", output)])
    assert "4 samples (1 at" in output
    assert len(set(found[0])) == 1
    assert min(found[0][0]) > 0
    assert found[1][-1][1] == 0
    assert any((tmp_path / "cache/compiled").rglob("*.py"))


@pytest.mark.full
def test_frozen_blocks_that_no_gradient_reaches_run_and_gather_once(job):
    @contextmanager
    def count_calls(state):
        with ExitStack() as stack:
            for name in ("down_blocks.0.resnets.0", "mid_block.resnets.1", "up_blocks.0.resnets.0"):
                if state.progress.step == 1 and torch.distributed.get_rank() == 0:
                    layer = state.models.loaded["unet"].get_submodule(name).conv1
                    stack.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: print("\nran", name)))
            yield

    output = train(
        {**job, "gradient_checkpointing": True, "profile": True, "max_train_steps": 4, "wrap_min_params": 1},
        before=lambda rank: add_update_hook(count_calls),
    )
    assert sorted(re.findall(r"ran (\w+)", output)) == ["down_blocks", "mid_block", "up_blocks", "up_blocks"]

    events = json.loads((job["output_dir"] / "profile.json").read_text())["traceEvents"]
    gathers = [event["name"] for event in events if event["name"].startswith("FSDP::all_gather (")]
    # In two updates. The ControlNet has blocks of the same names as the UNet's first half, and gathers each twice.
    assert gathers.count("FSDP::all_gather (up_blocks.0.resnets.0)") == 2 * 2
    for name in ("down_blocks.0.resnets.0", "mid_block.resnets.1", "mid_block.attentions.0"):
        assert gathers.count(f"FSDP::all_gather ({name})") == 2 * (2 + 1), name


def test_utilisation_is_the_models_arithmetic_over_the_stated_peak(job):
    train(
        {
            **job,
            "peak_tflops": 0.001,
            "gradient_checkpointing": True,
            "gradient_accumulation_steps": 2,
            "max_train_steps": 1,
        },
        ranks=1,
    )
    method = method_for(job)
    models = whole_models(method)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        method.loss(models, random_batch(), CPU).value.backward()
    run = job["output_dir"]
    flops = column(run, "model_flops_utilization")[0] * column(run, "step_seconds")[0] * 1e9
    assert flops == pytest.approx(2 * counter.get_total_flops(), rel=0.1)
    assert 0 < column(run, "data_wait_seconds")[0] < column(run, "step_seconds")[0]


@pytest.mark.full
def test_running_out_of_memory_names_the_next_flag(job):
    def exhaust(rank):
        alter_losses(lambda loss, batch: torch.empty(2**60, dtype=torch.uint8) if rank else loss)

    output = refused({**job, "mixed_precision": "bf16"}, ranks=2, before=exhaust)
    assert re.search("rank 1 ran out of memory.* Try --recompute full", output)


@pytest.mark.parametrize(
    ("family", "method"), [full("sd", "controlnet"), full("sdxl", "lora"), full("sd3", "full"), ("flux", "full")]
)
def test_recomputing_gives_the_same_bits_and_selective_repeats_no_matrix_product(base, data, family, method):
    method = method_for(pair_settings(family, method, base, data))
    found = {}
    for mode in RECOMPUTE_MODES:
        loaded = whole_models(method, mode)
        with FlopCounterMode(display=False) as counter:
            method.loss(loaded, random_batch(), CPU).value.backward()
        gradients = {name: p.grad for name, p in trained_parameters(loaded).items() if p.grad is not None}
        found[mode] = (gradients, counter.get_total_flops())
        assert_identical(gradients, found["off"][0])
    assert found["off"][1] == found["selective"][1] < found["full"][1]
