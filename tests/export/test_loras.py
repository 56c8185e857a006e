"""What `gather` makes of a LoRA: its header, its merged weights, and ComfyUI's keys."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
from peft import LoraConfig
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from shardtrain import ShardtrainError
from shardtrain.checkpoint.best import Best, Score
from shardtrain.checkpoint.manifest import Export, Manifest, PipelineRecipe
from shardtrain.cli import main
from shardtrain.export import stored_model
from shardtrain.export.lora import merge
from shardtrain.export.lora.adapters import lora_export
from shardtrain.export.lora.comfyui import comfyui_export
from shardtrain.export.pipeline import write_pipeline
from shardtrain.export.request import Request
from shardtrain.export.writer import ExportOptions, write_export
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.tensors import bytes_of, spec_of
from tests.support.inprocess import method_for, whole_models
from tests.support.pairs import pair_settings
from tests.support.runs import assert_identical, train
from tests.support.tiers import full

FILE, COMFYUI = "pytorch_lora_weights.safetensors", "pytorch_lora_weights_comfyui.safetensors"
RELEASE = Path(__file__).parents[1] / "released/5803ed6"


def gather(*arguments):
    main(["gather", *map(str, arguments)])


def failure(capsys, *arguments):
    with pytest.raises(SystemExit):
        gather(*arguments)
    return capsys.readouterr().err


def header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def fused(base, lora, components, scale=1.0, **arguments):
    """The weights that stock diffusers makes of a base model and a LoRA."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    pipeline.load_lora_weights(lora if isinstance(lora, dict) else str(lora), **arguments)
    pipeline.fuse_lora(components=list(components), lora_scale=scale)
    pipeline.unload_lora_weights()
    return {name: getattr(pipeline, name).state_dict() for name in components}


def loaded(base, folder, components):
    """The weights in each of `folder`'s components, as their stock classes load them."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    return {name: type(getattr(pipeline, name)).from_pretrained(folder / name).state_dict() for name in components}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-5)


class Adapters:
    """The tensors of models whose adapters have been given random values, as a checkpoint would hold them."""

    def __init__(self, models):
        torch.manual_seed(0)
        self.tensors = {f"{c}.{n}": p for c, model in models.items() for n, p in model.named_parameters()}
        for name, parameter in self.tensors.items():
            if ".lora_" in name:
                parameter.data += 0.1 * torch.randn_like(parameter)

    def spec(self, name):
        return spec_of(self.tensors[name])

    def chunks(self, name):
        yield bytes_of(self.tensors[name])


def all_linear_lora(family, base, data, folder):
    """Write a family's LoRA of every linear layer, and return its method, manifest and tensors."""
    settings = {**pair_settings(family, "lora", base, data), "lora_layers": ("all-linear",)}
    method = method_for(settings)
    models = whole_models(method)
    adapters, exports = Adapters(models), [lora_export({name: models[name] for name in method.trained_components()})]
    write_export(exports[0], adapters, folder)
    return method, Manifest(1, exports, method.pipeline_recipe(exports)), adapters


@pytest.fixture(scope="module")
def dora_run(base, data, tmp_path_factory):
    settings = {**pair_settings("sd", "lora", base, data), "output_dir": tmp_path_factory.mktemp("dora")}
    settings |= {"lora_layers": ["to_q", "conv1", "conv_shortcut"], "use_dora": True, "use_ema": True}
    train({**settings, "default_caption": "in sks style", "learning_rate": 0.05, "max_train_steps": 2})
    return settings["output_dir"]


def test_the_header_has_the_config_and_the_origin_and_no_local_path(dora_run, base, tmp_path):
    found = header(dora_run / FILE)
    config = json.loads(found.pop("lora_adapter_metadata"))
    assert found == {"format": "pt", "base_model": base("sd").name, "step": "2", "trigger_words": "in sks style"}
    for prefix in ("unet", "text_encoder"):
        own = LoraConfig(**{k.partition(".")[2]: v for k, v in config.items() if k.startswith(f"{prefix}.")})
        assert (own.r, own.lora_alpha, own.use_dora) == (4, 4, True)
    gather(dora_run, "--output_dir", tmp_path)
    assert (tmp_path / "ema" / FILE).read_bytes() == (dora_run / FILE).read_bytes()


def test_merging_equals_fuse_lora_for_dora_convolutions_and_text_encoders(dora_run, base, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_model, "CHUNK_BYTES", 1000)
    components = ("unet", "text_encoder")
    expected = fused(base("sd"), dora_run / FILE, components)
    gather(dora_run, "--merge", "--output_dir", tmp_path / "parts", "--max_shard_size", "100KB")
    assert {path.name for path in (tmp_path / "parts").iterdir()} == set(components)
    assert_close(loaded(base("sd"), tmp_path / "parts", components), expected)
    before = loaded(base("sd"), base("sd"), components)
    assert all(any((before[c][k] - t).abs().max() > 1e-3 for k, t in expected[c].items()) for c in components)

    gather(dora_run, "--merge", "--pipeline", "--dtype", "bf16", "--output_dir", tmp_path / "whole")
    assert not list((tmp_path / "whole").glob("*.safetensors"))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "whole", dtype=torch.float32)
    torch.testing.assert_close(pipeline.unet.state_dict(), expected["unet"], atol=1e-5, rtol=2**-8)
    assert {t.dtype for t in load_file(tmp_path / "whole/text_encoder/model.safetensors").values()} == {torch.bfloat16}


def test_what_cannot_be_done_is_refused(dora_run, base, tmp_path, capsys):
    out = ("--output_dir", tmp_path / "out")
    assert "cannot hold DoRA" in failure(capsys, dora_run, "--format", "comfyui", *out)
    assert "leave out --pipeline" in failure(capsys, dora_run, "--format", "comfyui", "--merge", *out)
    assert "is the base model" in failure(capsys, dora_run, "--merge", "--output_dir", base("sd"), "--overwrite")
    narrow = shutil.copytree(base("sd"), tmp_path / "narrow")
    path = narrow / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: tensor[:1].clone() for name, tensor in load_file(path).items()}, path)
    assert "not the base of this LoRA" in failure(capsys, dora_run, "--merge", "--base_model", narrow, *out)
    assert "needs no denoiser" in failure(capsys, dora_run, "--merge", "--denoiser_name_or_path", base("sd"), *out)
    for flags in (["--merge"], ["--format", "comfyui"]):
        assert "is for a LoRA" in failure(capsys, RELEASE / "controlnet", *flags, *out)
    assert not (tmp_path / "out").exists()


def test_merging_into_other_weights_is_noticed(dora_run, base, tmp_path, capsys):
    moved = shutil.copytree(base("sd"), tmp_path / "moved")
    gather(dora_run, "--merge", "--base_model", moved, "--output_dir", tmp_path / "same")
    assert "warning" not in capsys.readouterr().err
    path = moved / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    gather(dora_run, "--merge", "--base_model", moved, "--output_dir", tmp_path / "other")
    assert f"{moved}/unet does not have the files that the LoRA was trained on" in capsys.readouterr().err


def test_a_checkpoint_of_the_first_release_gets_all_three(tmp_path):
    run, base = shutil.copytree(RELEASE / "lora", tmp_path / "run") / "checkpoint-2", RELEASE / "base"
    gather(run)
    gather(run, "--merge", "--base_model", base)
    gather(run, "--format", "comfyui")
    assert header(run / FILE)["step"] == header(run / COMFYUI)["step"] == "2"
    expected = fused(base, run / FILE, ["unet"])
    assert_close(loaded(base, run / "merged", ["unet"]), expected)
    assert_close(fused(base, run / COMFYUI, ["unet"]), expected)


def test_mixed_ranks_scales_and_biases_keep_their_strength(base, tmp_path):
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(base("flux") / "transformer")
    # The name of the last layer is also the end of the names of layers in the blocks.
    patterns = {"rank_pattern": {"^proj_out": 2}, "alpha_pattern": {"to_q": 1}}
    transformer.add_adapter(
        LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "proj_out"], lora_bias=True, **patterns)
    )
    adapters, lora = Adapters({"transformer": transformer}), lora_export({"transformer": transformer})
    write_export(lora, adapters, tmp_path)
    model = merge.MergedModel("transformer", ModelLocation(str(base("flux")), "transformer"), lora, adapters, None)
    write_export(model.export, model, tmp_path / "transformer")
    transformer.fuse_lora()
    transformer.unload_lora()
    expected = {"transformer": transformer.state_dict()}
    assert_close(loaded(base("flux"), tmp_path, expected), expected)
    for source in (tmp_path / FILE, load_file(tmp_path / FILE)):
        assert_close(fused(base("flux"), source, expected), expected)


@pytest.mark.parametrize(
    "family", ["sdxl", full("sd3"), "flux", full("qwen_image"), full("z_image"), full("flux2"), full("wan_i2v")]
)
def test_every_kind_of_model_merges_as_fuse_lora_does_and_has_keys_for_comfyui(family, base, data, tmp_path):
    method, manifest, adapters = all_linear_lora(family, base, data, tmp_path)
    components = method.trained_components()
    for name in components:
        model = merge.MergedModel(name, manifest.pipeline.copies[name], manifest.exports[0], adapters, None)
        write_export(model.export, model, tmp_path / name)
    expected = fused(base(family), tmp_path / FILE, components)
    assert_close(loaded(base(family), tmp_path, components), expected)

    write_export(comfyui_export(manifest, adapters), adapters, tmp_path)
    plain, converted = load_file(tmp_path / FILE), load_file(tmp_path / COMFYUI)
    if family == "sdxl":
        prefixes, renamed = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}, {}
        for key, tensor in plain.items():
            prefix, *path, factor, _ = key.split(".")
            stem = re.sub(
                r"add_embedding_linear_(.)",
                lambda m: f"label_emb_0_{2 * int(m[1]) - 2}",
                "_".join([prefixes[prefix], *path]),
            )
            renamed[f"{stem}.lora_{'down' if factor == 'lora_A' else 'up'}.weight"] = tensor
            renamed[f"{stem}.alpha"] = torch.tensor(4.0)
        assert "lora_te2_text_model_encoder_layers_0_self_attn_q_proj.alpha" in converted
        assert_identical(converted, renamed)
    elif family in ("flux2", "wan_i2v"):
        # ComfyUI has the layers of the first releases, whose names diffusers' converter of whole models knows.
        entry = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES[
            method.family.base.index["transformer"][1]
        ]
        restored = {key: tensor for key, tensor in converted.items() if not key.startswith("diffusion_model.")}
        assert not [key for key in restored if family == "wan_i2v" or re.search("modulation|time_guidance", key)]
        for key in converted.keys() - restored.keys():
            layer, part = re.fullmatch(r"diffusion_model\.(.*)\.(lora_.)\.weight", key).groups()
            (name,) = entry["checkpoint_mapping_fn"]({f"{layer}.weight": converted[key]})
            restored[f"transformer.{name.removesuffix('.weight')}.{part}.weight"] = converted[key]
        assert_identical(restored, plain)
    else:
        assert_identical(converted, plain)


def test_a_plug_ins_model_gets_no_guessed_keys(base, data, tmp_path):
    _, manifest, adapters = all_linear_lora("z_image", base, data, tmp_path)
    manifest.pipeline.documents["model_index.json"]["transformer"] = ["diffusers", "SanaTransformer2DModel"]
    with pytest.raises(ShardtrainError, match="this LoRA is of a Sana"):
        comfyui_export(manifest, adapters)


@pytest.mark.parametrize(
    ("family", "component", "layer", "inputs", "outputs"),
    [("sd", "unet", "conv_in", 9, 4), ("flux", "transformer", "x_embedder", 32, 16)],
)
def test_a_merge_widens_the_input_layer_to_its_adapter(family, component, layer, inputs, outputs, base, tmp_path):
    narrow = getattr(diffusers.DiffusionPipeline.from_pretrained(base(family)), component)
    wide = type(narrow).from_config(narrow.config, in_channels=inputs, out_channels=outputs)
    state, weight = narrow.state_dict(), torch.zeros_like(wide.get_submodule(layer).weight)
    weight[:, : narrow.config.in_channels] = state[f"{layer}.weight"]
    wide.load_state_dict(state | {f"{layer}.weight": weight})
    wide.add_adapter(LoraConfig(r=2, target_modules=[layer, "to_q"]))
    adapters, lora = Adapters({component: wide}), lora_export({component: wide})
    recipe = PipelineRecipe({}, {component: ModelLocation(str(base(family)), component)}, None, merged=True)
    Manifest(1, [lora], recipe).write(tmp_path)
    checkpoint = SimpleNamespace(manifest=Manifest.read(tmp_path), weights=lambda ema: adapters)
    write_pipeline(checkpoint, checkpoint.manifest.pipeline, tmp_path, ema=False, options=ExportOptions())
    wide.fuse_lora()
    wide.unload_lora()
    assert_close(type(wide).from_pretrained(tmp_path / component).state_dict(), wide.state_dict())
    assert (tmp_path / FILE).exists()


def test_a_plain_gather_merges_if_that_is_the_runs_result(dora_run, base, tmp_path):
    checkpoint = shutil.copytree(dora_run / "checkpoint-2", tmp_path / "checkpoint-2")
    manifest = Manifest.read(checkpoint)
    replace(manifest, pipeline=replace(manifest.pipeline, merged=True)).write(checkpoint)
    gather(checkpoint)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint / "merged")
    assert_close(pipeline.unet.state_dict(), fused(base("sd"), dora_run / FILE, ["unet"])["unet"])
    assert (checkpoint / "merged" / FILE).read_bytes() == (dora_run / FILE).read_bytes()


def test_the_strength_of_a_merge_is_that_of_fuse_lora(dora_run, base, tmp_path):
    gather(dora_run, "--merge", "--lora_scale", 0.4, "--output_dir", tmp_path)
    expected = fused(base("sd"), dora_run / FILE, ["unet", "text_encoder"], scale=0.4)
    assert_close(loaded(base("sd"), tmp_path, expected), expected)


def test_the_best_checkpoint_under_a_name_of_ones_own(dora_run, tmp_path, capsys):
    run = shutil.copytree(dora_run, tmp_path / "run")
    assert "has no best checkpoint" in failure(capsys, run / "best")
    Best(run / "checkpoint-2", "kid", Score(0.1, None, False)).write()
    gather(run / "best", "--weight_name", "my style v1.5", "--output_dir", tmp_path / "out")
    assert (tmp_path / "out/ema/my style v1.5.safetensors").read_bytes() == (dora_run / FILE).read_bytes()
    assert (tmp_path / "out/my style v1.5.safetensors").exists()
    assert "checkpoint-2, the best checkpoint" in "".join(capsys.readouterr())
    gather(run)
    assert "checkpoint-2, the newest checkpoint" in "".join(capsys.readouterr())


def test_a_files_companions_keep_their_endings():
    exports = [Export("", f"learned_embeds{end}.safetensors", {}) for end in ("", "_2")]
    renamed = Request(weight_name="toy.safetensors").named(exports)
    assert [export.filename for export in renamed] == ["toy.safetensors", "toy_2.safetensors"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora_scale", 2], "--lora_scale is the strength"),
        (["--merge", "--lora_scale", "nan"], "finite"),
        (["--weight_name", "../up"], "plain name"),
        (["--merge", "--weight_name", "mine"], "their usual name"),
        (["--single_file", "--pipeline"], "choose one"),
        (["--single_file", "--format", "comfyui"], "pass only --single_file"),
        (["--expert", "low"], "--expert is for a LoRA's file"),
    ],
)
def test_flags_that_do_not_go_together(flags, cause, dora_run, tmp_path, capsys):
    assert cause in failure(capsys, dora_run, *flags, "--output_dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_and_its_file_make_the_same_single_file(dora_run, base, tmp_path):
    gather(dora_run, "--single_file", "--output_dir", tmp_path)
    gather(dora_run / FILE, "--single_file", "--base_model", base("sd"), "--output_dir", tmp_path, "--weight_name", "b")
    assert_identical(load_file(tmp_path / "model.safetensors"), load_file(tmp_path / "b.safetensors"))
    pipeline = diffusers.StableDiffusionPipeline.from_single_file(tmp_path / "b.safetensors", config=str(base("sd")))
    expected = fused(base("sd"), dora_run / FILE, ["unet", "text_encoder"])
    assert_close({name: getattr(pipeline, name).state_dict() for name in expected}, expected)


def test_a_doras_file_is_converted_to_itself(dora_run, base, tmp_path):
    gather(dora_run / FILE, "--base_model", base("sd"), "--output_dir", tmp_path)
    assert_identical(load_file(tmp_path / FILE), load_file(dora_run / FILE))
    assert header(tmp_path / FILE) == header(dora_run / FILE)
