"""`gather --single_file`, read back by the stock classes' `from_single_file`."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.architectures import ARCHITECTURES, clip_sizes, narrowed, write_pipeline
from shardtrain.export import stored_model
from tests.export.test_lora_files import saved
from tests.export.test_loras import FILE, RELEASE, all_linear_lora, assert_close, failure, fused, gather
from tests.families.test_own_denoiser import in_bfl_layout
from tests.support.pairs import pair_settings
from tests.support.runs import assert_identical, train
from tests.support.tiers import full, tiered
from tests.support.tiny import TINY

WEIGHTS = "diffusion_pytorch_model.safetensors"


@torch.no_grad()
def scatter_norms(model):
    """As initialised all norms are alike, and two that changed places would not show."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)


def base_with_lora(family, architecture, data, folder):
    base = write_pipeline(architecture, folder / "base", weights=True, adjust=scatter_norms)
    all_linear_lora(family, lambda family: base, data, folder)
    return base


def single_file(source, folder, *flags):
    gather(source, "--single_file", "--output_dir", folder, *flags)
    return folder / "model.safetensors"


def fused_pipeline(base, lora):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    pipeline.load_lora_weights(str(lora))
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    return pipeline


def assert_same_pipeline(path, expected, config):
    found = type(expected).from_single_file(path, config=str(config))
    for name in {"unet", "vae", "text_encoder", "text_encoder_2"} & expected.components.keys():
        assert_close(getattr(found, name).state_dict(), getattr(expected, name).state_dict())
    call = {"num_inference_steps": 2, "height": 64, "width": 64, "output_type": "pt"}
    first, second = (each("a cat", generator=torch.manual_seed(0), **call).images for each in (found, expected))
    assert first.std() > 0.01
    torch.testing.assert_close(first, second, atol=1e-3, rtol=0)


@torch.no_grad()
def assert_same_transformer(path, expected, config):
    found = type(expected).from_single_file(path, config=str(config), subfolder="transformer")
    assert_close(found.state_dict(), expected.state_dict())
    sizes, inputs = expected.config, {"timestep": torch.tensor([0.5])}
    if "text_dim" in sizes:
        inputs["hidden_states"] = torch.randn(1, sizes.in_channels, 2, 4, 4)
        inputs["encoder_hidden_states"] = torch.randn(1, 512, sizes.text_dim)
        inputs["encoder_hidden_states_image"] = torch.randn(1, 5, sizes.image_dim) if sizes.image_dim else None
        if "vace_in_channels" in sizes:
            inputs["control_hidden_states"] = torch.randn(1, sizes.vace_in_channels, 2, 4, 4)
    else:
        inputs["hidden_states"], inputs["img_shapes"] = torch.randn(1, 8, sizes.in_channels), [[(1, 2, 2), (1, 2, 2)]]
        inputs["encoder_hidden_states"] = torch.randn(1, 3, sizes.joint_attention_dim)
    torch.testing.assert_close(found(**inputs).sample, expected(**inputs).sample, atol=1e-4, rtol=1e-4)


# diffusers tells SDXL's encoders apart in a file by their widths.
_TWO_WIDTHS = {
    "unet": {"cross_attention_dim": 8 + 24, "projection_class_embeddings_input_dim": 6 * 4 + 24},
    "text_encoder": clip_sizes(8, 2, 2),
    "text_encoder_2": clip_sizes(24, 2, 2),
}
_CHECKPOINTS = {
    "sdxl": narrowed(TINY["sdxl"], **_TWO_WIDTHS),
    "sd2": TINY["sd_v"],
    "sd at its real depth": ARCHITECTURES["narrow-sd15"],
    "sdxl at its real depth": narrowed(ARCHITECTURES["narrow-sdxl"], **_TWO_WIDTHS),
}


@pytest.mark.parametrize("model", tiered(list(_CHECKPOINTS), quick=["sdxl"]))
def test_a_merge_as_a_whole_checkpoint(model, data, tmp_path):
    base = base_with_lora("sd", _CHECKPOINTS[model], data, tmp_path)
    path = single_file(tmp_path / FILE, tmp_path, "--base_model", base)
    expected = fused_pipeline(base, tmp_path / FILE)
    for name in ("unet", "vae"):
        getattr(expected, name).save_config(base / name)  # With the defaults, which `from_single_file` needs written.
    assert_same_pipeline(path, expected, base)
    tensors = load_file(path)
    # diffusers takes these in either shape, and ComfyUI only as convolutions.
    assert {t.ndim for key, t in tensors.items() if ".attn_1." in key and key.endswith(("q.weight", "out.weight"))} == {
        4
    }
    assert ("v_pred" in tensors) == (model == "sd2")


@pytest.mark.parametrize(
    "family", [full("qwen_image"), full("qwen_image_edit_plus"), full("wan"), full("wan_vace"), "wan_i2v"]
)
def test_a_merge_as_a_transformer_alone(family, data, tmp_path):
    base = base_with_lora(family, TINY[family], data, tmp_path)
    path = single_file(tmp_path / FILE, tmp_path, "--base_model", base)
    assert_same_transformer(path, fused_pipeline(base, tmp_path / FILE).transformer, base)
    keys = load_file(path).keys()
    # ComfyUI tells the models apart by these. diffusers would also take its own names.
    assert ("txt_norm.weight" if "qwen" in family else "head.modulation") in keys
    assert not [key for key in keys if "wan" in family and ("attn1" in key or "attn2" in key or "embedder" in key)]
    assert ("img_emb.proj.0.bias" in keys) == (family == "wan_i2v")
    assert ("vace_blocks.0.before_proj.weight" in keys) == (family == "wan_vace")
    assert ("__index_timestep_zero__" in keys) == (family == "qwen_image_edit_plus")


def test_flux_has_its_authors_layout(data, tmp_path, monkeypatch, capsys):
    """`from_single_file` reads Flux only at its real width, which tests/slow/test_large_single_file.py has."""
    monkeypatch.setattr(stored_model, "CHUNK_BYTES", 200)
    base = base_with_lora("flux", TINY["flux"], data, tmp_path)
    path = single_file(tmp_path / FILE, tmp_path, "--base_model", base)
    assert "the text_encoder changed too" in capsys.readouterr().err
    assert_close(load_file(path), in_bfl_layout(fused(base, tmp_path / FILE, ["transformer"])["transformer"]))


@pytest.mark.full
def test_a_fine_tuned_sd_with_its_schedule(base, data, tmp_path):
    settings = {**pair_settings("sd", "full", base, data), "output_dir": tmp_path / "run", "max_train_steps": 1}
    train({**settings, "use_ema": True, "prediction_type": "v_prediction"})
    expected = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "run")
    path = single_file(tmp_path / "run", tmp_path / "fp32")
    assert_same_pipeline(path, expected, tmp_path / "run")
    half = load_file(single_file(tmp_path / "run", tmp_path / "fp16", "--dtype", "fp16"))
    assert_identical(half, {key: tensor.half() for key, tensor in load_file(path).items()})
    assert "v_pred" in half


@pytest.mark.full
def test_a_fine_tuned_expert_needs_no_base_model(base, data, tmp_path):
    moved = shutil.copytree(base("wan_experts"), tmp_path / "base")
    settings = pair_settings("wan_high", "full", lambda family: moved, data)
    train({**settings, "expert": "low", "output_dir": tmp_path / "run", "max_train_steps": 1})
    shutil.rmtree(moved)
    expected = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "run/transformer_2")
    assert_same_transformer(single_file(tmp_path / "run", tmp_path), expected, tmp_path / "run")


@pytest.mark.full
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_that_widens_sd_for_inpainting(method, base, data, tmp_path):
    run = tmp_path / "run"
    train(
        {**pair_settings("sd", method, base, data), "inpaint": True, "output_dir": run, "max_train_steps": 1}, ranks=1
    )
    expected = diffusers.DiffusionPipeline.from_pretrained(run)
    found = diffusers.StableDiffusionInpaintPipeline.from_single_file(single_file(run, tmp_path), config=str(run))
    assert found.unet.conv_in.weight[:, 4:].any()
    assert_close(found.unet.state_dict(), expected.unet.state_dict())


def test_the_oddities_of_published_files_change_nothing(base, tmp_path):
    odd, lora = shutil.copytree(base("sd"), tmp_path / "odd"), tmp_path / "lora.safetensors"
    saved(lora, {"time_embed.0": (32, 8)})
    vae = load_file(odd / "vae" / WEIGHTS)
    for names in (("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")):
        vae |= {key.replace(*names): tensor.clone() for key, tensor in vae.items()}
    save_file({key: tensor for key, tensor in vae.items() if "to_q" not in key}, odd / "vae" / WEIGHTS)
    clip = {key.removeprefix("text_model."): t for key, t in load_file(odd / "text_encoder/model.safetensors").items()}
    save_file(clip | {"embeddings.position_ids": torch.arange(48)}, odd / "text_encoder/model.safetensors")
    schedule = odd / "scheduler/scheduler_config.json"
    marked = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    schedule.write_text(json.dumps(json.loads(schedule.read_text()) | marked))
    found, usual = (
        load_file(single_file(lora, tmp_path / name, "--base_model", model))
        for name, model in (("found", odd), ("usual", base("sd")))
    )
    assert_identical(found, usual | dict.fromkeys(("v_pred", "ztsnr"), torch.empty(0)))


def test_other_models_are_refused_with_the_reason(base, tmp_path, capsys):
    lora, out = tmp_path / "lora.safetensors", ("--single_file", "--output_dir", tmp_path / "out")
    saved(lora, {"layers.1.attention.out": (16, 16)})
    assert "not for a ZImageTransformer2DModel" in failure(capsys, lora, "--base_model", base("z_image"), *out)
    assert "this checkpoint holds controlnet" in failure(capsys, RELEASE / "controlnet", *out)
    assert not (tmp_path / "out").exists()
