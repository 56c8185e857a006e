"""The formats, and the layers that hold them."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from benchmarks.architectures import ARCHITECTURES, new_part
from shardtrain.planning.meter import Meter
from shardtrain.sharding.quantization import convert as quantizing
from shardtrain.sharding.quantization.convert import packed_sources, quantize, quantized_layers
from shardtrain.sharding.quantization.formats import FORMATS
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.sharding.weights.lazy import LazyTensor
from shardtrain.sharding.weights.loading import materialize
from tests.support.inprocess import CPU, method_for, whole_models
from tests.support.quantized import NF4_LEVELS, rounded

every_format = pytest.mark.parametrize("format_name", FORMATS)


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(layer, nn.SiLU(inplace=True)) for layer in layers)
        self.requires_grad_(False)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def quantized_copy(model, format_name):
    blueprint = Blueprint(deepcopy(model).to("meta"), {k: LazyTensor.of(t) for k, t in model.state_dict().items()})
    quantize(blueprint.model, format_name)
    materialize(blueprint, CPU)
    return blueprint.model


def round_trip(weight, format_name, dtype=torch.float32):
    chosen = FORMATS[format_name]
    packed = chosen.pack(weight)
    assert packed.shape == (len(weight), chosen.row_bytes(weight.shape[1]))
    return chosen.unpack(packed, weight.shape[1], dtype, torch.tensor(chosen.levels))


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@every_format
@pytest.mark.parametrize("shape", [(1, 17), (5, 64), (33, 131)])
def test_values_are_rounded_to_the_nearest_code(format_name, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 1, shape[0])[:, None]
    assert error(round_trip(weight, format_name), rounded(weight, format_name)) < 1e-4
    assert error(round_trip(weight, format_name, torch.float16), rounded(weight, format_name)) < 0.01
    assert not round_trip(torch.zeros(shape), format_name).any()


def test_nf4_has_the_published_levels():
    assert FORMATS["nf4"].levels == pytest.approx(NF4_LEVELS.tolist(), abs=6e-5)


@every_format
def test_any_range_of_rows_is_read_a_little_at_a_time_and_gives_the_same_bits(format_name, monkeypatch):
    monkeypatch.setattr(quantizing, "_VALUES_AT_ONCE", 200)
    model, reads = Stack(nn.Linear(100, 11, bias=False)), []
    weight = model.blocks[0][0].weight.detach()
    quantize(model.to("meta"), format_name)
    source = LazyTensor((11, 100), lambda rows: reads.append(rows) or weight[rows])
    (packed,) = packed_sources(model, {"blocks.0.0.weight": source}, CPU).values()
    for rows in (slice(4, 9), slice(11, 11)):
        assert torch.equal(packed.read(rows), FORMATS[format_name].pack(weight)[rows])
    assert reads == [slice(4, 6), slice(6, 8), slice(8, 9)]


@every_format
@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(70, 24), (2, 5, 70)), (nn.Conv2d(8, 6, 3, stride=2, padding=1, groups=2), (2, 8, 8, 7))],
    ids=["linear", "convolution"],
)
def test_a_layer_computes_as_torchs_does_with_its_weight(format_name, layer, shape):
    plain, inputs = Stack(deepcopy(layer)), torch.randn(shape, requires_grad=True)
    model = quantized_copy(plain, format_name)
    assert len(quantized_layers(model)) == 1
    plain.blocks[0][0].weight.copy_(model.blocks[0][0].weight)
    found, expected = ((y := each(inputs), *torch.autograd.grad(y.square().sum(), inputs)) for each in (model, plain))
    torch.testing.assert_close(found, expected)


@every_format
def test_no_expanded_weight_is_kept_for_the_backward_pass(format_name):
    model = quantized_copy(Stack(*(nn.Linear(256, 256) for _ in range(8))), format_name)
    with Meter([*model.parameters(), *model.buffers()]) as meter:
        output = model(torch.randn(1, 256, requires_grad=True))
        kept = meter.live_bytes
        output.sum().backward()
    one_weight = 4 * 256 * 256
    assert kept < 0.1 * one_weight
    assert meter.peak_bytes < 2 * one_weight


@pytest.mark.parametrize("family", ["flux", "flux2_klein"])
def test_tied_tables_stay_tied_and_models_keep_their_dtype(base, family):
    settings = {"pretrained_model_name_or_path": base(family), "method": "lora", "mixed_precision": "fp16"}
    plain, models = (whole_models(method_for({**settings, "quantize_frozen": each})) for each in ("no", "nf4"))
    assert [name for name, model in models.items() if not quantized_layers(model)] == ["vae"]
    for name, model in models.items():
        assert model.dtype == plain[name].dtype
        assert len(list(model.parameters())) == len(list(plain[name].parameters()))
        for path, layer in quantized_layers(model).items():
            # T5 asks for the dtype of `wo`, which stays in fp32 when the rest is fp16.
            assert layer.weight.dtype == plain[name].get_submodule(path).weight.dtype
    assert models["text_encoder"].get_input_embeddings() in quantized_layers(models["text_encoder"]).values()


@pytest.mark.parametrize(("name", "shared"), [("flux2", "stream_modulation"), ("wan-14b", "time_proj")])
def test_layers_that_every_block_depends_on_stay_unquantised_at_their_real_size(name, shared):
    with torch.device("meta"):
        model = new_part(ARCHITECTURES[name], "transformer").requires_grad_(False)
    quantize(model, "nf4")
    packed = {name for name, module in model.named_modules() if isinstance(module, quantizing.Quantized)}
    assert any(shared in name for name, _ in model.named_modules())
    assert packed
    assert [name for name in packed if "blocks." not in name] == []
