"""A LoRA in another tool's format changes the model's weights as it does in that tool.

Those tools adapt the layers of each model's first release. diffusers' converters of whole models, which share nothing
with our table of names, say what such a change is in diffusers' layers.
"""

import json

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from shardtrain import ShardtrainError
from shardtrain.export.lora.adapters import lora_layers
from shardtrain.export.lora.comfyui import comfyui_export
from shardtrain.export.writer import write_export
from tests.export.test_loras import COMFYUI, FILE, all_linear_lora, fused
from tests.support.inprocess import method_for, whole_models
from tests.support.pairs import pair_settings
from tests.support.runs import assert_identical, stored, train
from tests.support.tiers import full

RANK, ALPHA = 3, 1.5
# Some of each model's layers under their first names, each with diffusers' layers that its rows go to.
_FLUX_BLOCK = "transformer_blocks.0."
_QKV = ["attn.to_q", "attn.to_k", "attn.to_v"]
SHAPES = {
    "sdxl": {
        "input_blocks.3.1.transformer_blocks.0.attn2.to_k": (16, 32),
        "input_blocks.3.1.proj_in": (16, 16),
        "input_blocks.2.0.op": (8, 8, 3, 3),
        "middle_block.1.transformer_blocks.0.ff.net.0.proj": (128, 16),
        "middle_block.2.in_layers.2": (16, 16, 3, 3),
        "output_blocks.1.1.transformer_blocks.0.attn1.to_out.0": (16, 16),
        "output_blocks.1.2.conv": (16, 16, 3, 3),
        "output_blocks.2.0.skip_connection": (8, 24, 1, 1),
        "output_blocks.3.0.emb_layers.1": (8, 32),
    },
    "sd3": {
        "joint_blocks.0.x_block.attn.qkv": (48, 16),
        "joint_blocks.0.x_block.attn2.qkv": (48, 16),
        "joint_blocks.0.x_block.adaLN_modulation.1": (144, 16),
        "joint_blocks.1.context_block.attn.qkv": (48, 16),
        "joint_blocks.1.context_block.attn.proj": (16, 16),
        "joint_blocks.1.context_block.mlp.fc1": (64, 16),
        "joint_blocks.2.context_block.adaLN_modulation.1": (32, 16),
        "final_layer.adaLN_modulation.1": (32, 16),
    },
    "flux": {
        "double_blocks.1.img_attn.qkv": (48, 16),
        "double_blocks.1.txt_attn.qkv": (48, 16),
        "double_blocks.0.txt_attn.proj": (16, 16),
        "double_blocks.0.img_mlp.0": (64, 16),
        "double_blocks.0.txt_mod.lin": (96, 16),
        "single_blocks.1.linear1": (112, 16),
        "single_blocks.1.linear2": (16, 80),
        "single_blocks.0.modulation.lin": (48, 16),
        "final_layer.adaLN_modulation.1": (32, 16),
        "guidance_in.out_layer": (16, 16),
    },
    "flux2": {
        "double_blocks.0.img_attn.qkv": (48, 16),
        "double_blocks.0.txt_attn.proj": (16, 16),
        "double_blocks.0.txt_mlp.0": (96, 16),
        "single_blocks.1.linear1": (144, 16),
        "single_blocks.1.linear2": (16, 64),
        "double_stream_modulation_img.lin": (96, 16),
        "final_layer.adaLN_modulation.1": (32, 16),
    },
    "qwen_image": {"transformer_blocks.1.attn.to_out.0": (16, 16), "transformer_blocks.0.img_mlp.net.2": (16, 64)},
    "sana": {"transformer_blocks.1.attn1.to_q": (16, 16), "transformer_blocks.0.ff.conv_inverted": (80, 16, 1, 1)},
    "z_image": {
        "layers.1.attention.qkv": (48, 16),
        "layers.1.attention.out": (16, 16),
        "noise_refiner.0.attention.qkv": (48, 16),
        "layers.0.feed_forward.w2": (16, 42),
    },
    "wan_i2v": {
        "blocks.0.self_attn.q": (24, 24),
        "blocks.1.cross_attn.o": (24, 24),
        "blocks.1.cross_attn.k_img": (24, 24),
        "blocks.0.ffn.0": (32, 24),
        "text_embedding.2": (24, 24),
        "head.head": (16, 24),
    },
}
# How each tool writes a layer's key, and its tensors' names. Only some write an alpha.
FORMATS = {
    "kohya and musubi": (
        lambda name: "lora_unet_" + name.replace(".", "_"),
        "lora_down.weight",
        "lora_up.weight",
        True,
    ),
    "ComfyUI": (lambda name: f"diffusion_model.{name}", "lora_down.weight", "lora_up.weight", True),
    "ai-toolkit": (lambda name: f"diffusion_model.{name}", "lora_A.weight", "lora_B.weight", False),
    "DiffSynth": (lambda name: name, "lora_A.default.weight", "lora_B.default.weight", False),
}


def factors(shape, rank=RANK):
    return torch.randn(rank, *shape[1:]), torch.randn(shape[0], rank, *[1] * (len(shape) - 2))


def product(down, up):
    return (up.flatten(1) @ down.flatten(1)).view(len(up), *down.shape[1:])


def started(family, base, tensors, tmp_path, metadata=None, component=None, **settings):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, tmp_path / "in.safetensors", metadata)
    settings |= {"method": "lora", "lora_model_name_or_path": tmp_path / "in.safetensors"}
    method = method_for({"pretrained_model_name_or_path": base(family), **settings})
    return whole_models(method)[component or method.family.denoiser]


def changes(model):
    return {f"{name}.weight": layer.get_delta_weight("default").detach() for name, layer in lora_layers(model).items()}


class _WholeCheckpoint(dict):
    """Zeros stand for each weight that a converter asks for and the change leaves alone."""

    def __missing__(self, key):
        return torch.zeros(6, 1)

    def pop(self, key, default=None):
        return super().pop(key) if key in self else self[key]

    def get(self, key, default=None):
        return self[key]


def whole_flux_of_zeros():
    streams = ("mod.lin", "attn.qkv", "attn.proj", "mlp.0", "mlp.2", "attn.norm.query_norm", "attn.norm.key_norm")
    singles = ("modulation.lin", "linear1", "linear2", "norm.query_norm", "norm.key_norm")
    layers = [f"double_blocks.{n}.{side}_{name}" for n in (0, 1) for side in ("img", "txt") for name in streams]
    layers += [f"single_blocks.{n}.{name}" for n in (0, 1) for name in singles]
    layers += [f"{name}_in.{end}_layer" for name in ("time", "vector", "guidance") for end in ("in", "out")]
    layers += ["txt_in", "img_in", "final_layer.linear", "final_layer.adaLN_modulation.1"]
    return {
        f"{name}.{part}": torch.zeros(7 * 3072 if "linear1" in name else 6, 1)
        for name in layers
        for part in ("weight", "bias", "scale")
    }


def in_diffusers_layers(changed, model):
    kind, first = type(model).__name__, {f"{name}.weight": change for name, change in changed.items()}
    if kind.startswith(("Qwen", "Sana")):
        return first
    convert, extra = SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"], {}
    if kind == "FluxTransformer2DModel":
        # This converter has the real width written into it, so the one layer that it cuts by that is done here.
        names = [f"single_transformer_blocks.1.{name}.weight" for name in (*_QKV, "proj_mlp")]
        extra = dict(zip(names, first.pop("single_blocks.1.linear1.weight").split([16, 16, 16, 64]), strict=True))
        first = {**whole_flux_of_zeros(), **first}
    elif kind.startswith("SD3"):
        first = _WholeCheckpoint(first | {"context_embedder.weight": torch.zeros(16, 1)})
    elif kind.startswith("UNet"):
        blocks = [
            (part, n)
            for part, count in {"input_blocks": 4, "middle_block": 3, "output_blocks": 4}.items()
            for n in range(count)
        ]
        untouched = [*(f"{part}.{n}.0.in_layers.0" for part, n in blocks), "label_emb.0.0", "label_emb.0.2"]
        first |= {f"{name}.{part}": torch.zeros(1) for name in untouched for part in ("weight", "bias")}
        first |= {key.replace(".weight", ".bias"): torch.zeros(1) for key in first}
        first = {f"model.diffusion_model.{key}": value for key, value in first.items()}
    converted = convert(checkpoint=first, config=dict(model.config))
    return {key: value for key, value in converted.items() if value is not None and value.any()} | extra


@pytest.mark.parametrize("tool", FORMATS)
@pytest.mark.parametrize("family", SHAPES)
def test_each_tool_and_each_model(family, tool, base, tmp_path):
    torch.manual_seed(0)
    stem, down, up, has_alpha = FORMATS[tool]
    tensors, changed = {}, {}
    for name, shape in SHAPES[family].items():
        pair = factors(shape)
        tensors |= {f"{stem(name)}.{down}": pair[0], f"{stem(name)}.{up}": pair[1]}
        tensors |= {f"{stem(name)}.alpha": torch.tensor(ALPHA)} if has_alpha else {}
        changed[name] = product(*pair) * (ALPHA / RANK if has_alpha else 1)
    model = started(family, base, tensors, tmp_path)
    torch.testing.assert_close(changes(model), in_diffusers_layers(changed, model))


@pytest.mark.parametrize(
    ("family", "component", "prefix"),
    [
        ("sd", "text_encoder", "lora_te_"),
        ("sdxl", "text_encoder", "lora_te1_"),
        ("sdxl", "text_encoder_2", "lora_te2_"),
        ("sdxl", "text_encoder_2", "text_encoders.clip_g.transformer."),
        ("sd3", "text_encoder_2", "lora_te2_"),
        ("flux", "text_encoder", "lora_te1_"),
        ("flux", "text_encoder", "text_encoders.clip_l.transformer."),
    ],
)
def test_each_tools_names_for_clip(family, component, prefix, base, tmp_path):
    weights, tensors, expected = load_file(base(family) / component / "model.safetensors"), {}, {}
    for layer in ("encoder.layers.0.self_attn.out_proj", "encoder.layers.1.mlp.fc1"):
        down, up = factors(next(weight.shape for key, weight in weights.items() if key.endswith(f"{layer}.weight")))
        stem = f"{prefix}text_model.{layer}".replace(".", prefix[-1])
        tensors |= {
            f"{stem}.lora_down.weight": down,
            f"{stem}.lora_up.weight": up,
            f"{stem}.alpha": torch.tensor(ALPHA),
        }
        expected[f"{layer}.weight"] = product(down, up) * ALPHA / RANK
    encoder = started(family, base, tensors, tmp_path, component=component, train_text_encoder=True)
    torch.testing.assert_close({key.removeprefix("text_model."): t for key, t in changes(encoder).items()}, expected)


@pytest.mark.parametrize(
    ("key", "first_name"),
    [
        ("blocks.1.attn.a_to_qkv.lora_{A}.default.weight", "double_blocks.1.img_attn.qkv"),
        ("blocks.0.attn.b_to_out.lora_{A}.default.weight", "double_blocks.0.txt_attn.proj"),
        ("blocks.0.ff_a.0.lora_{A}.default.weight", "double_blocks.0.img_mlp.0"),
        ("blocks.0.norm1_b.linear.lora_{A}.default.weight", "double_blocks.0.txt_mod.lin"),
        ("single_blocks.1.to_qkv_mlp.lora_{A}.default.weight", "single_blocks.1.linear1"),
        ("single_blocks.1.proj_out.lora_{A}.default.weight", "single_blocks.1.linear2"),
        ("double_blocks.1.processor.qkv_lora2.{down}.weight", "double_blocks.1.txt_attn.qkv"),
        ("base_model.model.single_blocks.1.linear2.lora_{A}.weight", "single_blocks.1.linear2"),
    ],
)
def test_other_names_for_flux(key, first_name, base, tmp_path):
    down, up = factors(SHAPES["flux"][first_name])
    own = {key.format(A="A", down="down"): down, key.format(A="B", down="up"): up}
    usual = {f"diffusion_model.{first_name}.lora_A.weight": down, f"diffusion_model.{first_name}.lora_B.weight": up}
    assert_identical(*(changes(started("flux", base, tensors, tmp_path)) for tensors in (own, usual)))


@pytest.mark.parametrize(
    "family",
    ["sd", full("sdxl"), full("sd3"), "flux", full("qwen_image"), full("z_image"), full("flux2"), full("wan_i2v")],
)
def test_all_that_we_write_is_read_back_by_us_and_by_diffusers(family, base, data, tmp_path):
    method, manifest, adapters = all_linear_lora(family, base, data, tmp_path)
    write_export(comfyui_export(manifest, adapters), adapters, tmp_path)
    components = method.trained_components()
    settings = {**pair_settings(family, "lora", base, data), "rank": 4, "lora_alpha": None}
    for name in (FILE, COMFYUI):
        again = method_for({**settings, "lora_model_name_or_path": tmp_path / name})
        loaded = whole_models(again)
        merged = {
            c: {
                f"{n}.weight": layer.base_layer.weight + layer.get_delta_weight("default")
                for n, layer in lora_layers(loaded[c]).items()
            }
            for c in components
        }
        expected = fused(base(family), tmp_path / FILE, components)
        torch.testing.assert_close(merged, {c: {key: expected[c][key] for key in merged[c]} for c in components})
    if family == "flux2":
        # diffusers has no name for this layer that ComfyUI reads as the same one.
        for name in (FILE, COMFYUI):
            save_file(
                {k: t for k, t in load_file(tmp_path / name).items() if "norm_out" not in k}, tmp_path / f"cut-{name}"
            )
            (tmp_path / f"cut-{name}").replace(tmp_path / name)
        expected = fused(base(family), tmp_path / FILE, components)
    torch.testing.assert_close(fused(base(family), tmp_path / COMFYUI, components), expected)


def test_adapters_that_were_fused_along_a_diagonal_get_their_own_rank_back(base, tmp_path):
    pairs = [factors((16, 16)) for _ in _QKV]
    stem = "lora_unet_double_blocks_0_img_attn_qkv"
    tensors = {
        f"{stem}.lora_down.weight": torch.cat([down for down, _ in pairs]),
        f"{stem}.alpha": torch.tensor(3 * RANK),
    }
    model = started(
        "flux", base, tensors | {f"{stem}.lora_up.weight": torch.block_diag(*(up for _, up in pairs))}, tmp_path
    )
    assert [layer.r["default"] for layer in lora_layers(model).values()] == [RANK] * 3
    expected = {f"{_FLUX_BLOCK}{name}.weight": product(*pair) for name, pair in zip(_QKV, pairs, strict=True)}
    torch.testing.assert_close(changes(model), expected)


def test_a_locon_with_a_middle_factor(base, tmp_path):
    down, middle, up = torch.randn(RANK, 8, 1, 1), torch.randn(RANK, RANK, 3, 3), torch.randn(8, RANK, 1, 1)
    stem, convolve, image = (
        "lora_unet_down_blocks_0_resnets_0_conv1",
        torch.nn.functional.conv2d,
        torch.randn(1, 8, 5, 5),
    )
    tensors = {f"{stem}.lora_{name}.weight": t for name, t in {"down": down, "mid": middle, "up": up}.items()}
    layer = started("sd", base, tensors, tmp_path).down_blocks[0].resnets[0].conv1
    expected = layer.base_layer(image) + convolve(convolve(convolve(image, down), middle, padding=1), up)
    torch.testing.assert_close(layer(image), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "shape"), [("dora_scale", (24, 1)), ("magnitude", (24,))])
def test_a_dora_beside_a_plain_adapter(name, shape, base, tmp_path):
    (down, up), magnitudes, inputs = factors((24, 24)), torch.rand(shape) + 0.5, torch.randn(5, 24)
    tensors = {
        f"blocks.{n}.self_attn.q.lora_{part}.weight": t.clone()
        for n in (0, 1)
        for part, t in {"A": down, "B": up}.items()
    }
    model = started("wan", base, tensors | {f"blocks.0.self_attn.q.{name}": magnitudes}, tmp_path)
    for number, block in enumerate(model.blocks):
        layer = block.attn1.to_q
        weight = layer.base_layer.weight + up @ down
        weight = weight if number else weight * magnitudes.view(-1, 1) / weight.norm(dim=1, keepdim=True)
        torch.testing.assert_close(layer(inputs), inputs @ weight.T + layer.base_layer.bias, atol=1e-4, rtol=1e-4)


def test_a_bias_difference_is_added_as_it_is_and_zeros_are_nothing(base, tmp_path):
    (down, up), bias, inputs, stem = factors((24, 24)), torch.randn(24), torch.randn(5, 24), "diffusion_model.blocks.0"
    tensors = {f"{stem}.self_attn.q.{name}": t for name, t in {"lora_down.weight": down, "lora_up.weight": up}.items()}
    tensors |= {f"{stem}.self_attn.q.diff_b": bias, f"{stem}.self_attn.q.alpha": torch.tensor(ALPHA)}
    layer = started("wan", base, tensors | {f"{stem}.norm3.diff": torch.zeros(24)}, tmp_path).blocks[0].attn1.to_q
    torch.testing.assert_close(layer(inputs), layer.base_layer(inputs) + inputs @ (up @ down).T * ALPHA / RANK + bias)


def test_the_alphas_in_diffusers_header(base, tmp_path):
    tensors = {
        f"transformer.blocks.{n}.attn1.to_q.lora_{p}.weight": t
        for n in (0, 1)
        for p, t in zip("AB", factors((24, 24)), strict=True)
    }
    config = {"r": RANK, "lora_alpha": 6, "alpha_pattern": {"blocks.1.attn1.to_q": 1}, "lora_dropout": 0.25}
    header = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": value for key, value in config.items()})}
    layers = lora_layers(started("wan", base, tensors, tmp_path, header)).values()
    assert [(layer.scaling["default"], layer.lora_dropout["default"].p) for layer in layers] == [
        (2, 0.25),
        (1 / 3, 0.25),
    ]


def test_adapters_for_t5_are_left_out_with_a_warning(base, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("shardtrain.utils.log.log.propagate", True)
    stems = ("lora_unet_double_blocks_0_img_attn_proj", "lora_te3_encoder_block_0_layer_0_SelfAttention_q")
    tensors = {
        f"{stem}.lora_{p}.weight": t for stem in stems for p, t in zip(("down", "up"), factors((16, 16)), strict=True)
    }
    assert list(changes(started("flux", base, tensors, tmp_path))) == [f"{_FLUX_BLOCK}attn.to_out.0.weight"]
    assert any("stays frozen here, which is left out: lora_te3" in message for message in caplog.messages)


_Q = "diffusion_model.blocks.0.self_attn.q"
_PLAIN = {f"{_Q}.lora_A.weight": torch.ones(2, 24), f"{_Q}.lora_B.weight": torch.ones(24, 2)}
REFUSED = {
    "it holds LoKr": {
        f"{_Q}.lokr_w1": torch.ones(4, 4),
        f"{_Q}.lokr_w2": torch.ones(6, 6),
        f"{_Q}.alpha": torch.tensor(1),
    },
    "it holds LoHa": {f"{_Q}.hada_w1_a": torch.ones(24, 2)},
    "it holds changes to whole weights": {**_PLAIN, "diffusion_model.blocks.0.norm3.diff": torch.ones(24)},
    "normalises each input": {**_PLAIN, f"{_Q}.dora_scale": torch.ones(1, 24)},
    "for a layer of 30 inputs and 24 outputs": {**_PLAIN, f"{_Q}.lora_A.weight": torch.ones(2, 30)},
    "not finite": {**_PLAIN, f"{_Q}.lora_A.weight": torch.full((2, 24), torch.nan)},
    "both adapt blocks.0.attn1.to_q": _PLAIN
    | {key.replace("diffusion_model.", ""): t.clone() for key, t in _PLAIN.items()},
    "are of two adapters": {**_PLAIN, f"{_Q}.lora_A.other.weight": torch.ones(2, 24)},
    "no place for: .*lora_A": {f"{_Q}.lora_A.weight": torch.ones(2, 24)},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_true_cause(cause, base, tmp_path):
    with pytest.raises(ShardtrainError, match=rf"in\.safetensors .*{cause}"):
        started("wan", base, REFUSED[cause], tmp_path)


def test_a_headers_rank_is_checked_against_the_tensors(base, tmp_path):
    header = {"lora_adapter_metadata": json.dumps({"diffusion_model.r": 10**9})}
    with pytest.raises(ShardtrainError, match="has a rank of 1000000000, and its tensors have 2"):
        started("wan", base, _PLAIN, tmp_path, header)


@pytest.mark.full
def test_a_resume_keeps_the_adapters_and_scales_of_its_checkpoint(base, data, tmp_path):
    stem, source = "lora_unet_mid_block_attentions_0_proj_in", tmp_path / "start.safetensors"
    tensors = {f"{stem}.lora_{p}.weight": 0.1 * t for p, t in zip(("down", "up"), factors((16, 16, 1, 1)), strict=True)}
    save_file(tensors | {f"{stem}.alpha": torch.tensor(ALPHA)}, source)
    settings = {"pretrained_model_name_or_path": base("sd"), "train_data_dir": data, "output_dir": tmp_path / "run"}
    settings |= {"method": "lora", "lora_model_name_or_path": source, "checkpointing_steps": 1}
    train(settings)
    unbroken = stored(tmp_path / "run/checkpoint-3")
    # As another release might read the same file: with the scale in the weights.
    save_file({key: tensor * (ALPHA / RANK) ** 0.5 for key, tensor in tensors.items()}, source)
    train({**settings, "resume_from_checkpoint": "checkpoint-1"})
    assert_identical(stored(tmp_path / "run/checkpoint-3"), unbroken)


def test_a_three_dimensional_convolution_and_a_header_without_an_alpha(base, tmp_path):
    down, up = torch.randn(RANK, 4, 1, 2, 2), torch.randn(24, RANK, 1, 1, 1)
    tensors = {"transformer.patch_embedding.lora_A.weight": down, "transformer.patch_embedding.lora_B.weight": up}
    model = started("wan", base, tensors, tmp_path, {"lora_adapter_metadata": json.dumps({"transformer.r": RANK})})
    clip, layer = torch.randn(1, 4, 1, 4, 4), model.patch_embedding
    expected = torch.nn.functional.conv3d(clip, product(down, up) * LoraConfig().lora_alpha / RANK, stride=(1, 2, 2))
    torch.testing.assert_close(layer(clip) - layer.base_layer(clip), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.full
def test_a_resume_gives_new_text_adapters_no_dropout_of_the_denoisers(base, data, tmp_path):
    unet = diffusers.UNet2DConditionModel.from_pretrained(base("sd") / "unet")
    get_peft_model(unet, LoraConfig(r=2, target_modules=["to_q"], lora_dropout=0.3)).save_pretrained(tmp_path / "start")
    settings = {"pretrained_model_name_or_path": base("sd"), "train_data_dir": data, "output_dir": tmp_path / "run"}
    settings |= {"method": "lora", "lora_model_name_or_path": tmp_path / "start", "train_text_encoder": True}
    train(settings | {"checkpointing_steps": 1}, 1)
    unbroken = stored(tmp_path / "run/checkpoint-3")
    train(settings | {"resume_from_checkpoint": "checkpoint-1"}, 1)
    assert_identical(stored(tmp_path / "run/checkpoint-3"), unbroken)
