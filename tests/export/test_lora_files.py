"""`gather` on a LoRA's file, with no checkpoint."""

import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.export.test_loras import COMFYUI, FILE, all_linear_lora, assert_close, failure, fused, gather, header, loaded
from tests.families.test_own_denoiser import in_bfl_layout, tuned
from tests.methods.test_lora_formats import ALPHA, RANK, SHAPES, factors, in_diffusers_layers, product
from tests.support.runs import assert_identical
from tests.support.single_files import write_single_file
from tests.support.tiers import full


def saved(path, shapes, metadata=None):
    """Write a LoRA as kohya's tools do, and return what it adds to each of the layers in `shapes`."""
    torch.manual_seed(0)
    tensors, changes = {}, {}
    for name, shape in shapes.items():
        stem, (down, up) = "lora_unet_" + name.replace(".", "_"), (0.1 * each for each in factors(shape))
        tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
        tensors[f"{stem}.alpha"], changes[name] = torch.tensor(ALPHA), product(down, up) * ALPHA / RANK
    save_file(tensors, path, metadata)
    return changes


@pytest.mark.parametrize("family", [full("sdxl"), "flux", full("wan_i2v"), full("sd3"), full("z_image")])
def test_another_tools_file_is_converted_and_merged(family, base, tmp_path):
    path, model = tmp_path / "theirs.safetensors", ("--base_model", base(family), "--output_dir", tmp_path)
    changes = saved(path, SHAPES[family], {"ss_output_name": "theirs", "ss_network_alpha": "1.5"})
    name = "unet" if family == "sdxl" else "transformer"
    denoiser = getattr(diffusers.DiffusionPipeline.from_pretrained(base(family)), name)
    expected = {name: denoiser.state_dict()}
    for key, change in in_diffusers_layers(changes, denoiser).items():
        expected[name][key] = expected[name][key] + change
    gather(path, *model)
    assert_close(fused(base(family), tmp_path / FILE, [name]), expected)
    assert header(tmp_path / FILE).keys() == {"format", "lora_adapter_metadata", "ss_output_name"}
    gather(path, "--merge", *model)
    assert_close(loaded(base(family), tmp_path, [name]), expected)


@pytest.mark.parametrize("family", [full("sdxl"), full("flux2"), "wan", full("wan_vace")])
def test_there_and_back_needs_only_configs(family, base, data, tmp_path):
    all_linear_lora(family, base, data, tmp_path)
    configs = shutil.copytree(base(family), tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    model = ("--base_model", configs, "--output_dir", tmp_path)
    gather(tmp_path / FILE, "--format", "comfyui", *model)
    assert load_file(tmp_path / COMFYUI).keys() != load_file(tmp_path / FILE).keys()
    gather(tmp_path / COMFYUI, "--weight_name", "back", *model)
    assert_identical(load_file(tmp_path / "back.safetensors"), load_file(tmp_path / FILE))


@pytest.mark.parametrize(
    ("family", "component", "layer", "shape", "pipeline"),
    [
        ("sd", "unet", "conv_in", (8, 9, 3, 3), "StableDiffusionInpaintPipeline"),
        full("sd", "unet", "conv_in", (8, 8, 3, 3), "StableDiffusionInstructPix2PixPipeline"),
        full("sdxl", "unet", "conv_in", (8, 8, 3, 3), "StableDiffusionXLInstructPix2PixPipeline"),
        full("flux", "transformer", "x_embedder", (16, 32), "FluxControlPipeline"),
    ],
)
def test_a_file_that_widens_its_base(family, component, layer, shape, pipeline, base, tmp_path, capsys):
    path, model = tmp_path / "wide.safetensors", ("--base_model", base(family), "--output_dir", tmp_path / "out")
    expected = saved(path, {layer: shape})[layer]
    narrow = load_file(base(family) / component / "diffusion_pytorch_model.safetensors")[f"{layer}.weight"]
    expected[:, : narrow.shape[1]] += narrow
    gather(path, "--merge", "--pipeline", *model)
    found = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")
    assert type(found).__name__ == pipeline
    assert_close(getattr(found, component).get_submodule(layer).weight, expected)
    gather(path, "--single_file", *model)
    key = "img_in.weight" if family == "flux" else "model.diffusion_model.input_blocks.0.0.weight"
    assert_close(load_file(tmp_path / "out/model.safetensors")[key], expected)
    gather(path, "--format", "comfyui", *model)
    assert "ComfyUI cannot apply it" in capsys.readouterr().err


def test_the_expert_is_asked_for_unless_the_header_names_it(base, tmp_path, capsys):
    path, merge = tmp_path / "a.safetensors", ("--merge", "--base_model", base("wan_experts"), "--output_dir")
    saved(path, {"blocks.0.self_attn.q": (24, 24)})
    assert "pass --expert" in failure(capsys, path, *merge, tmp_path / "asked")
    gather(path, "--expert", "high", *merge, tmp_path / "asked")
    saved(path, {"blocks.0.self_attn.q": (24, 24)}, {"expert": "low"})
    gather(path, *merge, tmp_path / "named")
    written = [each.parent.name for each in sorted(tmp_path.glob("*/*/config.json"))]
    assert written == ["transformer", "transformer_2"]


def test_what_is_wrong_with_a_file_is_said_and_nothing_is_lost(base, tmp_path, capsys):
    path, out = tmp_path / FILE, ("--output_dir", tmp_path / "out")
    flux, wan = (("--base_model", base(family)) for family in ("flux", "wan"))
    assert "no such file" in failure(capsys, path)
    path.write_text("no tensors")
    assert "damaged or incomplete" in failure(capsys, path, *flux, *out)
    saved(path, {"blocks.0.self_attn.q": (24, 30)}, {"base_model": "their/model"})
    assert 'names "their/model"' in failure(capsys, path, *out)
    assert "it holds lora_unet_blocks_0" in failure(capsys, path, *flux, *out)
    assert "for a layer of 30 inputs" in failure(capsys, path, *wan, *out)
    saved(path, {"blocks.0.self_attn.q": (24, 24), "blocks.9.self_attn.q": (24, 24)})
    assert "has no place for: lora_unet_blocks_9" in failure(capsys, path, *wan, *out)
    saved(path, {"blocks.0.self_attn.q": (24, 24)})
    before = path.read_bytes()
    assert "would replace" in failure(capsys, path, *wan, "--output_dir", tmp_path, "--overwrite")
    assert "is the base model" in failure(capsys, path, *wan, "--merge", "--output_dir", base("wan"), "--overwrite")
    assert path.read_bytes() == before
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_a_merge_from_one_file_into_another(base, tmp_path):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base("sd"))
    lora, theirs = tmp_path / "lora.safetensors", tmp_path / "theirs.safetensors"
    write_single_file(pipeline, theirs)
    change = saved(lora, {"time_embed.0": (32, 8)})["time_embed.0"]
    model = ("--base_model", theirs, "--single_file_config", base("sd"))
    gather(lora, "--single_file", "--lora_scale", -2, *model, "--output_dir", tmp_path)
    expected = load_file(theirs)
    expected["model.diffusion_model.time_embed.0.weight"] -= 2 * change
    assert_close(load_file(tmp_path / "model.safetensors"), expected)


def test_a_merge_into_a_tuned_denoiser_leaves_t5_out_with_a_warning(base, tmp_path, capsys):
    lora, theirs = tmp_path / "lora.safetensors", tmp_path / "theirs.safetensors"
    expected = in_bfl_layout(tuned(base("flux") / "transformer"))
    save_file(expected, theirs)
    expected["double_blocks.1.img_attn.qkv.weight"] += saved(
        lora, {"double_blocks.1.img_attn.qkv": (48, 16)}
    ).popitem()[1]
    save_file(load_file(lora) | {"lora_te3_encoder_block_0_q.lora_up.weight": torch.ones(2, 2)}, lora)
    gather(
        lora, "--single_file", "--base_model", base("flux"), "--denoiser_name_or_path", theirs, "--output_dir", tmp_path
    )
    assert "left out: lora_te3" in capsys.readouterr().err
    assert_close(load_file(tmp_path / "model.safetensors"), expected)


def test_a_file_that_is_only_partly_dora_is_merged_but_not_converted(base, tmp_path, capsys):
    path, model = tmp_path / "lora.safetensors", ("--base_model", base("wan"), "--output_dir", tmp_path)
    saved(path, {"blocks.0.self_attn.q": (24, 24), "blocks.0.self_attn.k": (24, 24)})
    save_file(load_file(path) | {"lora_unet_blocks_0_self_attn_q.dora_scale": torch.full((24, 1), 3.0)}, path)
    assert "only some of the adapters are DoRA" in failure(capsys, path, *model)
    gather(path, "--single_file", *model)
    assert_close(
        load_file(tmp_path / "model.safetensors")["blocks.0.self_attn.q.weight"].norm(dim=1), torch.full((24,), 3.0)
    )
