"""--fp8_training, with the float8 products that torch has for the CPU."""

import re
import sys
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from shardtrain import ShardtrainError
from shardtrain.methods.low_precision import train_in_float8
from shardtrain.sharding.quantization import float8
from shardtrain.sharding.quantization.float8 import cast_frozen_weights, float8_layers, use_float8
from tests.sharding.test_quantizing import Stack, quantized_copy
from tests.support import emulated_gpu
from tests.support.faults import before_calls, before_updates
from tests.support.inprocess import method_for
from tests.support.pairs import pair_settings, validation_settings
from tests.support.runs import assert_same_training, column, distance, refused, train
from tests.support.tiers import slow
from tests.test_emulated_gpu import emulate
from tests.training.test_quantized import WHOLE, weights


def torchaos(model):
    return convert_to_float8_training(deepcopy(model), config=Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"))


def output_and_gradients(model, inputs):
    output = model(inputs)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output, *torch.autograd.grad(output.square().sum(), [inputs, *trained])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["trained", "frozen", "frozen, cast once", "quantized"])
def test_a_layer_gives_the_bits_of_torchaos_own(dtype, kind):
    model = plain = Stack(nn.Linear(32, 48)).to(dtype).requires_grad_(kind == "trained")
    if kind == "quantized":
        model = quantized_copy(plain, "int8")
        plain.blocks[0][0].weight.copy_(model.blocks[0][0].weight)
    plain, inputs = deepcopy(plain), torch.randn(3, 7, 32, dtype=dtype, requires_grad=True)
    assert use_float8(model) == 1
    if kind == "frozen, cast once":
        cast_frozen_weights(model)
    torch.testing.assert_close(
        output_and_gradients(model, inputs), output_and_gradients(torchaos(plain), inputs), rtol=0, atol=0
    )
    assert output_and_gradients(model, inputs[:, :0])[0].shape == (3, 0, 48)
    with torch.no_grad():
        assert torch.equal(model(inputs), plain(inputs))


@pytest.mark.parametrize("tokens", [1, 7, 4173])
def test_any_number_of_tokens_passes_torchs_checks_for_cuda(tokens, monkeypatch):
    """Fake CUDA tensors are held to the sizes and strides that the kernels need."""
    products, scaled_mm = [], torch._scaled_mm

    def checked(*args, **kwargs):
        def on_cuda(value):
            is_tensor = isinstance(value, torch.Tensor)
            return (
                torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
                if is_tensor
                else value
            )

        with FakeTensorMode():
            products.append(scaled_mm(*map(on_cuda, args), **{name: on_cuda(each) for name, each in kwargs.items()}))
        return scaled_mm(*args, **kwargs)

    monkeypatch.setattr(torch, "_scaled_mm", checked)
    model = Stack(nn.Linear(32, 48)).requires_grad_(True)
    use_float8(model)
    output_and_gradients(model, torch.randn(1, 32, tokens, requires_grad=True).transpose(1, 2))
    assert len(products) == 2
    with pytest.raises(RuntimeError, match="divisible by 16"):
        ones = torch.ones(32, 32).to(torch.float8_e4m3fn)
        checked(ones[:, :7], ones.t()[:7], torch.ones(()), torch.ones(()))


def test_only_the_blocks_large_layers_are_converted(base):
    settings = {"pretrained_model_name_or_path": base("flux"), "method": "lora", "rank": 16, "fp8_training": True}
    models = {name: blueprint.model for name, blueprint in method_for(settings).make_blueprints().items()}
    converted = [name for name, layer in models["transformer"].named_modules() if layer in float8_layers(layer)]
    assert len(converted) == 2 * 12 + 2 * 5
    assert all(re.match(r"(single_)?transformer_blocks\.\d\.(attn|ff|proj_)", name) for name in converted)
    assert [name for name, model in models.items() if float8_layers(model)] == ["transformer"]


@pytest.mark.parametrize(
    ("method", "flags", "layout"),
    [
        ("full", {}, {"recompute": "selective"}),
        slow("full", {}, {"context_parallel_size": 2, "train_batch_size": 4}),
        slow("controlnet", {"quantize_frozen": "int8"}, {"train_batch_size": 1, "gradient_accumulation_steps": 2}),
        slow("lora", {"quantize_frozen": "nf4"}, {"recompute": "full"}),
    ],
    ids=str,
)
def test_layouts_agree_and_stay_close_to_plain_training(base, data, tmp_path, method, flags, layout):
    settings = {**pair_settings("flux", method, base, data), **flags, "checkpointing_steps": 1, "learning_rate": 1e-3}
    settings |= {"train_text_encoder": None, "text_encoder_lr": None}
    plain, whole, sharded = (tmp_path / name for name in ("plain", "whole", "sharded"))
    train({**settings, **WHOLE, "output_dir": plain, "train_batch_size": 4}, ranks=1)
    train({**settings, **WHOLE, "output_dir": whole, "train_batch_size": 4, "fp8_training": True}, ranks=1)
    assert "layers computing in float8" in train({**settings, **layout, "output_dir": sharded, "fp8_training": True})
    moved = distance(weights(plain), weights(plain, 1))
    assert_same_training(weights(sharded), weights(whole), weights(whole, 1), 0.01)
    assert 0 < distance(weights(whole), weights(plain)) < 0.15 * moved
    assert column(whole, "loss") == pytest.approx(column(plain, "loss"), rel=0.01)

    def contents(run):
        files = [path for path in run.rglob("*.safetensors") if "shards" not in path.parts]
        return {(path.relative_to(run), key, t.shape, t.dtype) for path in files for key, t in load_file(path).items()}

    assert contents(sharded) == contents(plain) != set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [{"quantize_frozen": "nf4"}, {"quantize_frozen": "fp8", "fp8_training": True}, {"fp8_training": True}],
    ids=str,
)
def test_blocks_compile_whole_and_train_alike(base, data, tmp_path, flags):
    def without_graph_breaks(rank):
        compile_module = nn.Module.compile
        nn.Module.compile = lambda module, **_: compile_module(module, backend="aot_eager", fullgraph=True)

    settings = {**pair_settings("flux", "lora", base, data), **WHOLE, **flags, "checkpointing_steps": 1}
    train({**settings, "output_dir": tmp_path / "eager"}, ranks=1)
    train(
        {**settings, "output_dir": tmp_path / "compiled", "compile": True}, 1, before=without_graph_breaks, timeout=500
    )
    assert_same_training(
        weights(tmp_path / "compiled"), weights(tmp_path / "eager"), weights(tmp_path / "eager", 1), 0.02
    )


@pytest.mark.full
def test_a_quantised_base_in_bf16_on_the_emulated_gpu(base, data, tmp_path):
    settings = {
        **pair_settings("z_image", "controlnet", base, data),
        **validation_settings("z_image", "controlnet", data),
    }
    settings |= {"fp8_training": True, "quantize_frozen": "fp8", "mixed_precision": "bf16", "max_train_steps": 2}
    output = train({**settings, "output_dir": tmp_path / "gpu"}, ranks=1, before=emulate)
    assert re.search(r"controlnet \(trained\).*stored in fp8.*computing in float8", output)
    train({**settings, "output_dir": tmp_path / "cpu", "num_validation_images": 0}, ranks=1)
    assert column(tmp_path / "gpu", "loss") == pytest.approx(column(tmp_path / "cpu", "loss"), rel=0.02)


@pytest.mark.full
def test_a_gpu_without_float8_is_refused(job):
    def ampere(rank):
        emulated_gpu.install()
        torch.cuda.get_device_properties = lambda *_: SimpleNamespace(total_memory=80 << 30, major=8, minor=0)

    assert "needs compute capability 8.9" in refused({**job, "fp8_training": True}, before=ampere)


def test_a_missing_torchao_is_named(base, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    with pytest.raises(ShardtrainError, match="pip install torchao"):
        method_for({"pretrained_model_name_or_path": base("sd"), "fp8_training": True}).make_blueprints()


def test_a_model_with_no_layer_to_convert_is_refused():
    with pytest.raises(ShardtrainError, match="nothing to convert"):
        train_in_float8([Stack(nn.Linear(24, 32))])


@pytest.mark.full
@pytest.mark.parametrize("layout", [WHOLE, {}], ids=["whole", "sharded"])
def test_a_frozen_weight_is_cast_once_unless_it_is_sharded(base, data, tmp_path, layout):
    def report_casts(rank):
        before_calls(float8, "_for_output", lambda *_: print("\ncast"))
        before_updates(lambda step: print("\nupdate"))

    settings = {**pair_settings("flux", "lora", base, data), **layout, "fp8_training": True, "output_dir": tmp_path}
    at_start, _, later = train(settings, 1, before=report_casts).partition("\nupdate")
    assert ("\ncast" in at_start, "\ncast" in later) == (layout == WHOLE, layout != WHOLE)
