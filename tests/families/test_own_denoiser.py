"""--denoiser_name_or_path, as a folder and as a single file."""

import os
import re
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from shardtrain import ShardtrainError
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.cli import main
from shardtrain.config.groups.model import ModelSource
from shardtrain.data.digests import digest, weights_digest
from shardtrain.families.loading.base_model import find_base_model
from shardtrain.families.loading.denoiser_file import DenoiserFile
from shardtrain.sharding.weights.blueprint import empty_model
from shardtrain.utils.log import log
from tests.support.inprocess import method_for, whole_models
from tests.support.pairs import pair_settings, validation_settings
from tests.support.runs import assert_identical, flags, refused, stored, train
from tests.support.single_files import write_single_file

WEIGHTS = "diffusion_pytorch_model.safetensors"
_EMBEDDERS = {"timestep": "time_in", "text": "vector_in", "guidance": "guidance_in"}
_BFL_NAMES = [
    (
        r"time_text_embed\.(\w+)_embedder\.linear_(\d)",
        lambda m: f"{_EMBEDDERS[m[1]]}.{('in', 'out')[m[2] == '2']}_layer",
    ),
    (r"^x_embedder", "img_in"),
    (r"^context_embedder", "txt_in"),
    (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    (r"^proj_out", "final_layer.linear"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"^transformer_blocks", "double_blocks"),
    (r"(single.*)\.(attn\.to_[qkv]|proj_mlp)", r"\1.linear1"),
    (r"(single.*)\.attn\.norm_", r"\1.norm.norm_"),
    (r"proj_out", "linear2"),
    (r"norm\.linear", "modulation.lin"),
    (r"norm1\.linear", "img_mod.lin"),
    (r"norm1_context\.linear", "txt_mod.lin"),
    (r"\.attn\.to_[qkv]", ".img_attn.qkv"),
    (r"\.attn\.add_._proj", ".txt_attn.qkv"),
    (r"\.attn\.to_out\.0", ".img_attn.proj"),
    (r"\.attn\.to_add_out", ".txt_attn.proj"),
    (r"\.attn\.norm_added_", ".txt_attn.norm.norm_"),
    (r"\.attn\.norm_", ".img_attn.norm.norm_"),
    (r"norm_q\.weight", "query_norm.scale"),
    (r"norm_k\.weight", "key_norm.scale"),
    (r"ff\.net\.(\d)(\.proj)?", r"img_mlp.\1"),
    (r"ff_context\.net\.(\d)(\.proj)?", r"txt_mlp.\1"),
]


def in_bfl_layout(state, prefix=""):
    def place(name):
        return next((n for n, end in enumerate(("_q", "_k", "_v", "proj_mlp")) if end in name), 0)

    parts = {}
    for name in sorted(state, key=place):
        pieces = state[name].chunk(2)[::-1] if name.startswith("norm_out") else [state[name]]
        for pattern, replacement in _BFL_NAMES:
            name = re.sub(pattern, replacement, name)
        parts.setdefault(prefix + name, []).extend(pieces)
    return {name: torch.cat(pieces) for name, pieces in parts.items()}


def tuned(folder, dtype=torch.float32):
    """Other weights for the model in `folder`."""
    torch.manual_seed(3)
    return {name: (t + 0.02 * torch.randn_like(t)).to(dtype) for name, t in load_file(folder / WEIGHTS).items()}


def as_fp32(state):
    return {name: tensor.float() for name, tensor in state.items()}


def saved(state, path):
    save_file(state, path)
    return path


def lora_method(family, base, data, denoiser, **settings):
    plain = {**pair_settings(family, "lora", base, data), "denoiser_name_or_path": denoiser}
    return method_for({**plain, **settings})


def shown_pipeline(method):
    """The base model, as the model card's code loads it."""
    namespace = {}
    exec("\n".join(method.family.loading_code()), namespace)
    return namespace["pipeline"]


def found_weights(base, path):
    source = ModelSource(pretrained_model_name_or_path=str(base), denoiser_name_or_path=str(path))
    found = find_base_model(source)
    return as_fp32(load_file(found.components[found.own_denoiser.component].folder / WEIGHTS))


@pytest.mark.parametrize(
    ("prefix", "dtype", "norms"),
    [
        ("", torch.bfloat16, ".scale"),
        ("model.diffusion_model.", torch.float8_e4m3fn, ".scale"),
        ("diffusion_model.", torch.float8_e5m2, ".weight"),
    ],
)
def test_flux_files_as_they_are_shared(base, tmp_path, prefix, dtype, norms):
    state = as_fp32(tuned(base("flux") / "transformer", dtype))
    file = {name.replace(".scale", norms): t.to(dtype) for name, t in in_bfl_layout(state, prefix).items()}
    file |= {"vae.decoder.weight": torch.ones(2)} if prefix else {}
    assert_identical(found_weights(base("flux"), saved(file, tmp_path / "tuned.safetensors")), state)


def test_a_file_that_is_replaced_with_the_same_size_and_time_is_converted_again(base, tmp_path):
    state = as_fp32(tuned(base("flux") / "transformer", torch.float32))
    path = saved(state, tmp_path / "tuned.safetensors")
    found_weights(base("flux"), path)
    before, other = path.stat(), {name: tensor + 1 for name, tensor in state.items()}
    os.utime(saved(other, path), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_identical(found_weights(base("flux"), path), other)


@pytest.mark.slow
def test_flux_at_its_real_width_equals_diffusers_conversion(tmp_path):
    """diffusers converts no other width."""
    model = empty_model(diffusers.FluxTransformer2DModel, {"num_layers": 1, "num_single_layers": 1})
    state = {name: torch.empty(t.shape, dtype=torch.bfloat16).uniform_() for name, t in model.state_dict().items()}
    path = saved(in_bfl_layout(state), tmp_path / "tuned.safetensors")
    del state
    file, expected = DenoiserFile(path, model), convert_flux_transformer_checkpoint_to_diffusers(load_file(path))
    assert file.suits_stock_loader
    assert file.specs().keys() == expected.keys()
    assert all(torch.equal(file.read(name), tensor) for name, tensor in expected.items())


def test_a_unet_is_taken_from_a_whole_checkpoint_with_its_marks(base, data, tmp_path, monkeypatch):
    pipeline, state, warnings = diffusers.DiffusionPipeline.from_pretrained(base("sd")), tuned(base("sd") / "unet"), []
    pipeline.unet.load_state_dict(state)
    write_single_file(pipeline, tmp_path / "whole.safetensors")
    whole = load_file(tmp_path / "whole.safetensors")
    monkeypatch.setattr(log, "warning", warnings.append)
    method = lora_method("sd", base, data, saved(whole | {"v_pred": torch.empty(0)}, tmp_path / "v.safetensors"))
    assert "only its denoiser is used, and not its cond_stage_model, first_stage_model" in warnings[0]
    assert method.family.objective.scheduler_config["prediction_type"] == "v_prediction"
    assert "from_single_file" in "".join(method.family.loading_code())
    shown = shown_pipeline(method)
    assert shown.scheduler.config.prediction_type == "v_prediction"
    assert_identical(shown.unet.state_dict(), state)

    prefix = "model.diffusion_model."
    bare = {name.removeprefix(prefix): tensor for name, tensor in whole.items() if name.startswith(prefix)}
    method = lora_method("sd", base, data, saved(bare, tmp_path / "bare.safetensors"))
    assert_identical(shown_pipeline(method).unet.state_dict(), state)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_file_with_the_names_of_diffusers(base, data, tmp_path, prefix):
    state = tuned(base("qwen_image") / "transformer")
    path = saved({prefix + name: tensor for name, tensor in state.items()}, tmp_path / "tuned.safetensors")
    assert_identical(found_weights(base("qwen_image"), path), state)
    assert_identical(shown_pipeline(lora_method("qwen_image", base, data, path)).transformer.state_dict(), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scaled_fp8": torch.empty(0)}, "quantised with scales"),
        ({"img_in.scale_weight": torch.ones(())}, "quantised with scales"),
        ({"img_in.weight_scale": torch.ones(())}, "quantised with scales"),
        ({"img_in.weight": torch.ones(16, 16, dtype=torch.int8)}, "quantised: x_embedder.weight is of I8"),
        ({"img_in.factor": torch.ones(())}, "no place for img_in.factor"),
        ({"img_in.lora_A.weight": torch.ones(2, 2)}, "is a LoRA"),
        ({"img_in.weight": torch.ones(16, 32)}, r"x_embedder.weight has shape \[16, 32\] instead of \[16, 16\]"),
        ({"txt_in.bias": None}, "it lacks 'txt_in.bias'"),
        ({"__index_timestep_zero__": torch.empty(0)}, "references at timestep zero"),
    ],
)
def test_a_file_that_would_load_wrongly_is_refused(base, tmp_path, change, message):
    file = in_bfl_layout(tuned(base("flux") / "transformer")) | change
    path = saved({name: tensor for name, tensor in file.items() if tensor is not None}, tmp_path / "bad.safetensors")
    with pytest.raises(ShardtrainError, match=f"{path}.*{message}"):
        found_weights(base("flux"), path)


def test_other_things_are_refused(base, tmp_path):
    for name in ("model.gguf", "model.ckpt", "model.safetensors"):
        (tmp_path / name).write_bytes(b"GGUF and so on")
    for path, message in {
        tmp_path / "model.gguf": "is a GGUF file",
        tmp_path / "model.ckpt": "or a .safetensors file",
        tmp_path / "model.safetensors": "damaged or incomplete",
        tmp_path / "absent.safetensors": "no such file",
        tmp_path: "neither a config.json nor a transformer folder",
        base("sd") / "unet": "is a UNet2DConditionModel, and the base model's transformer is a Flux",
        base("sd") / "unet" / WEIGHTS: "does not fit the base model's FluxTransformer2DModel",
    }.items():
        with pytest.raises(ShardtrainError, match=message):
            found_weights(base("flux"), path)


@pytest.mark.parametrize("kind", ["pipeline", "folder", "file"])
@pytest.mark.parametrize(("expert", "own", "other"), [("high", "", "_2"), ("low", "_2", "")])
def test_it_replaces_only_the_expert_that_trains(base, data, tmp_path, kind, expert, own, other):
    own, other, original = f"transformer{own}", f"transformer{other}", base("wan_experts")
    copy, state = shutil.copytree(original, tmp_path / "tuned"), tuned(original / own)
    save_file(state, copy / own / WEIGHTS)
    given = {"pipeline": copy, "folder": copy / own, "file": copy / own / WEIGHTS}[kind]
    method = lora_method("wan_high", base, data, given, expert=expert, method="full", rank=4, lora_alpha=None)
    models, shown = whole_models(method), shown_pipeline(method)
    for name, expected in ((own, state), (other, load_file(original / other / WEIGHTS))):
        assert_identical(models[name].state_dict(), expected)
        assert_identical(getattr(shown, name).state_dict(), expected)
    assert method.pipeline_recipe([]).copies[other].folder == original / other


def test_plan_takes_a_folders_config_and_converts_no_file(base, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "cache"))
    config = diffusers.FluxTransformer2DModel.load_config(base("flux") / "transformer")
    diffusers.FluxTransformer2DModel.from_config({**config, "num_layers": 1}).save_config(tmp_path / "shallow")
    source = {"pretrained_model_name_or_path": str(base("flux")), "denoiser_name_or_path": str(tmp_path / "shallow")}
    assert (
        len(
            find_base_model(ModelSource(**source), with_weights=False).blueprint("transformer").model.transformer_blocks
        )
        == 1
    )
    path = saved(in_bfl_layout(tuned(base("flux") / "transformer")), tmp_path / "tuned.safetensors")
    main(
        [
            "plan",
            "--device_memory",
            "80GB",
            *flags({**pair_settings("flux", "lora", base, data), "denoiser_name_or_path": path}),
        ]
    )
    assert capsys.readouterr().out
    assert not (tmp_path / "cache/converted").exists()


@pytest.mark.full
def test_a_run_from_a_file_equals_one_from_a_pipeline_and_gathers_with_it(base, data, tmp_path, capsys):
    state, whole = tuned(base("flux") / "transformer"), shutil.copytree(base("flux"), tmp_path / "whole")
    save_file(state, whole / "transformer" / WEIGHTS)
    path, run = saved(in_bfl_layout(state), tmp_path / "tuned.safetensors"), tmp_path / "run"
    settings = pair_settings("flux", "lora", base, data) | validation_settings("flux", "lora", data)
    settings |= {"max_train_steps": 1, "validation_steps": 1}
    output = train({**settings, "denoiser_name_or_path": path, "output_dir": run})
    train({**settings, "pretrained_model_name_or_path": whole, "output_dir": tmp_path / "reference"})
    assert_identical(stored(run / "checkpoint-1"), stored(tmp_path / "reference/checkpoint-1"))
    images = [sorted(folder.glob("validation/*/prompt*.png")) for folder in (run, tmp_path / "reference")]
    assert images[0] and [each.read_bytes() for each in images[0]] == [each.read_bytes() for each in images[1]]
    fingerprints = Manifest.read(run / "checkpoint-1").progress["base_fingerprints"]
    converted = re.search(r"Converting \S+ to (\S+)\. ", output)[1]
    assert fingerprints["transformer"] == digest(weights_digest(Path(converted, WEIGHTS)))
    assert "denoiser: tuned.safetensors" in (run / "README.md").read_text()
    with safe_open(run / "pytorch_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["denoiser"] == "tuned.safetensors"

    main(["gather", str(run), "--pipeline", "--output_dir", str(tmp_path / "pipeline")])
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "pipeline")
    assert_identical(pipeline.transformer.state_dict(), state)

    shutil.rmtree(converted)
    merge = ["gather", str(run), "--merge", "--output_dir", str(tmp_path / "merged")]
    with pytest.raises(SystemExit):
        main(merge)
    assert "pass --denoiser_name_or_path" in capsys.readouterr().err
    main([*merge, "--denoiser_name_or_path", str(path)])
    pipeline.load_lora_weights(str(run))
    pipeline.fuse_lora(components=["transformer"])
    pipeline.unload_lora_weights()
    torch.testing.assert_close(
        load_file(tmp_path / "merged/transformer" / WEIGHTS), dict(pipeline.transformer.state_dict())
    )


@pytest.mark.slow
def test_full_fine_tuning_keeps_its_source_and_needs_no_variant_of_it(base, data, tmp_path):
    whole = tmp_path / "base"
    diffusers.DiffusionPipeline.from_pretrained(base("sd")).save_pretrained(whole, variant="fp16")
    shutil.copytree(base("sd") / "unet", tmp_path / "run/unet")
    settings = pair_settings("sd", "full", base, data) | {"pretrained_model_name_or_path": whole, "variant": "fp16"}
    settings |= {"denoiser_name_or_path": tmp_path / "run/unet", "max_train_steps": 1, "overwrite_output_dir": True}
    assert "the result would replace it" in refused({**settings, "output_dir": tmp_path / "run"})
    train({**settings, "output_dir": tmp_path / "other"}, ranks=1)
    diffusers.DiffusionPipeline.from_pretrained(tmp_path / "other")
