"""The plug-ins of docs/plugins.md run from outside the package."""

import os
import re
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import diffusers
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import shardtrain
from shardtrain import ShardtrainError
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.cli import main
from shardtrain.commands.doctor.model import check_model
from shardtrain.config.plugins import load_plugins
from shardtrain.export.lora.comfyui import comfyui_export
from shardtrain.plugin import ContextPlan, Full, LoraSupport, Optimizer, TextToImage, Transform, register, setting
from tests.support import models
from tests.support.inprocess import CPU, algorithm_for, method_for, random_batch, whole_models
from tests.support.ranks import Job, on_ranks
from tests.support.runs import (
    COMMON,
    assert_identical,
    assert_same_training,
    column,
    metrics,
    refused,
    stored,
    stored_group,
    train,
)
from tests.support.tiers import full
from tests.test_docs import blocks

EDGES, ANCHORED, SHARPNESS, _, PIXART = blocks("plugins.md", "python")
RELEASED = Path(__file__).parent / "released/e68f733/plugin.py"
ADAPTERS = r"""
from shardtrain.plugin import LoraSupport


class Adapters(LoraSupport):
    denoiser_layers = ("to_q",)


PixArt.supports = (Adapters,)
PixArt.comfyui_names = {r"transformer_(blocks\.\d+)\.attn2\.to_q": r"\1.cross_q"}
"""
SHADE = """
import helper
from shardtrain.plugin import Transform, register


@register
class Shade(Transform):
    name = "shade"
    apply = staticmethod(lambda image, strength: image.point(lambda value: helper.LEVEL + 10))
    code = staticmethod(lambda name, strength: name)
"""


@pytest.fixture(scope="module")
def pixart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pixart")
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16, "caption_channels": 12}
    transformer = diffusers.PixArtTransformer2DModel(num_layers=2, sample_size=8, out_channels=8, **sizes)
    parts = {"vae": models.vae(), "scheduler": diffusers.DPMSolverMultistepScheduler()}
    parts |= {"text_encoder": models.part("flux", "text_encoder_2", d_model=12)}
    parts |= {"tokenizer": models.part("flux", "tokenizer_2")}
    diffusers.PixArtSigmaPipeline(transformer=transformer, **parts).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("example", [full("edges"), "pixart"])
def test_an_example_trains_alike_on_one_and_two_ranks_resumes_and_gathers(
    example, base, pixart, data, tmp_path, capsys
):
    (plugin := tmp_path / f"{example}.py").write_text({"edges": EDGES, "pixart": PIXART}[example])
    settings = {"plugin": plugin, "train_data_dir": data, "checkpointing_steps": 1}
    if example == "edges":
        settings |= {"pretrained_model_name_or_path": base("sd"), "method": "lora_with_edges", "edge_weight": 0.5}
    else:
        settings |= {"pretrained_model_name_or_path": pixart, "method": "full", "pixart_tokens": 20}
    two, one = tmp_path / "two", tmp_path / "one"
    validation = {"validation_prompt": "a", "validation_inference_steps": 2, "num_validation_images": 1}
    train({**settings, **validation, "output_dir": two, "precompute": "on", "center_crop": True})
    assert (two / "validation/step-3/contact-sheet.png").exists()
    train({**settings, "output_dir": one, "train_batch_size": 4, "center_crop": True}, ranks=1)
    assert_same_training(
        *(stored_group(run) for run in (two / "checkpoint-3", one / "checkpoint-3", one / "checkpoint-1"))
    )
    if example == "edges":
        assert column(two, "edge_loss") == pytest.approx(column(one, "edge_loss"), rel=1e-4)

    # The record alone names the plug-in again.
    unbroken, resume = stored(two / "checkpoint-3"), ["--resume_from_checkpoint", "latest"]
    shutil.rmtree(two / "checkpoint-3")
    on_ranks(2, lambda: main(["train", "--config", str(two / "run.yaml"), *resume]))
    assert_identical(stored(two / "checkpoint-3"), unbroken)

    plugin.write_text("raise SystemExit('opening a checkpoint ran its plug-in')")
    main(["inspect", str(two)])
    assert f"plug-in     '{plugin}'" in capsys.readouterr().out
    main(["gather", str(two), "--pipeline"] * (example == "pixart") or ["gather", str(two)])
    if example == "edges":
        pipeline = diffusers.DiffusionPipeline.from_pretrained(base("sd"))
        pipeline.load_lora_weights(two / "checkpoint-3")
        assert any(weight.any() for name, weight in pipeline.unet.named_parameters() if "lora_B" in name)
    else:
        (index,) = (two / "checkpoint-3").rglob("model_index.json")
        loaded = diffusers.PixArtSigmaPipeline.from_pretrained(index.parent).transformer.state_dict()
        assert_identical({f"transformer.{k}": v for k, v in loaded.items()}, stored_group(two / "checkpoint-3"))


def test_the_example_algorithm_and_reward_compute_what_they_say(base):
    settings = {"pretrained_model_name_or_path": base("sd"), "method": "full"}

    def work():
        exec(ANCHORED + SHARPNESS, {"__name__": __name__})
        algorithm, batch = algorithm_for({**settings, "algorithm": "anchored"}), random_batch()
        loaded, said = whole_models(algorithm), []
        for name in ("unet", "start:unet"):
            models.perturbed(loaded[name]).register_forward_hook(lambda _, given, output: said.append(output[0]))
        loss = algorithm.loss(algorithm.phases(0)[0], loaded, batch, CPU)
        drift = (said[0] - said[1]).square().mean()
        torch.testing.assert_close(loss.value, algorithm.method.loss(loaded, batch, CPU).value + drift)

        (reward,) = algorithm_for({**settings, "algorithm": "nft", "reward": ("sharpness",)}).rewards
        plain, noisy = reward.score([Image.new("RGB", (16, 16)), models.noise_image(0)], "a cat")
        assert plain == 0 < noisy

    on_ranks(1, work)


def test_the_examples_compute_what_they_say(base, pixart):
    settings = {"pretrained_model_name_or_path": base("sd"), "method": "lora_with_edges", "edge_weight": 0.5}

    def work():
        exec(EDGES + PIXART, {"__name__": __name__})
        method, batch, seen = method_for(settings), random_batch(), {}
        loaded, noised = whole_models(method), method.family.objective.noised
        method.family.objective.noised = lambda *given: seen.setdefault("noised", noised(*given))
        loaded["unet"].register_forward_hook(lambda _, given, output: seen.update(prediction=output[0]))
        loss = method.loss(loaded, batch, CPU)
        error = seen["prediction"] - seen["noised"].target
        down, across = error[:, :, 1:] - error[:, :, :-1], error[..., 1:] - error[..., :-1]
        edges = 0.5 * (down.square().mean() + across.square().mean())
        torch.testing.assert_close([loss.value, loss.metrics["edge_loss"]], [error.square().mean() + edges, edges])

        method = method_for({"pretrained_model_name_or_path": pixart, "method": "full"})
        loaded, calls = whole_models(method), []
        pipeline = diffusers.PixArtSigmaPipeline.from_pretrained(pixart)
        for model in (loaded["transformer"], pipeline.transformer):
            model.register_forward_pre_hook(lambda _, given, named: calls.append(named), with_kwargs=True)
        method.loss(loaded, random_batch([" A Cat"]), CPU)
        pipeline(**method.call_arguments(" A Cat", 16, 16), guidance_scale=1, num_inference_steps=1)
        for name in ("encoder_hidden_states", "encoder_attention_mask"):
            torch.testing.assert_close(calls[0][name], calls[1][name])

    on_ranks(1, work)


def test_a_family_declares_its_context_plan_and_its_names_in_comfyui(pixart, data, tmp_path):
    (plugin := tmp_path / "pixart.py").write_text(PIXART + ADAPTERS)
    settings = {"plugin": plugin, "pretrained_model_name_or_path": pixart, "train_data_dir": data, "method": "lora"}
    settings |= {"pixart_tokens": 20, "checkpointing_steps": 1}
    two, one = tmp_path / "two", tmp_path / "one"
    train({**settings, "output_dir": two, "context_parallel_size": 2})
    train({**settings, "output_dir": one}, ranks=1)
    assert_same_training(
        *(stored_group(run) for run in (two / "checkpoint-3", one / "checkpoint-3", one / "checkpoint-1"))
    )

    plugin.unlink()
    main(["gather", str(two), "--format", "comfyui", "--output_dir", str(tmp_path)])
    expected = {
        re.sub(r"transformer\.transformer_(blocks\.\d)\.attn2\.to_q", r"diffusion_model.\1.cross_q", key): tensor
        for key, tensor in load_file(two / "pytorch_lora_weights.safetensors").items()
    }
    assert {key.partition(".")[0] for key in expected} == {"transformer", "diffusion_model"}
    assert_identical(load_file(tmp_path / "pytorch_lora_weights_comfyui.safetensors"), expected)

    checkpoint = Checkpoint(two / "checkpoint-3")
    fused = replace(checkpoint.manifest.pipeline, comfyui_names=[(r"(.*)\.attn.\.to_q", r"\1.both")])
    with pytest.raises(ShardtrainError, match=r"transformer_blocks.0.both is the name of several layers"):
        comfyui_export(replace(checkpoint.manifest, pipeline=fused), checkpoint.weights(False))
    with pytest.raises(ShardtrainError, match="FluxTransformer2DModel already has another context-parallel plan"):
        type("Mine", (TextToImage,), {"context_plans": {"FluxTransformer2DModel": ContextPlan((), {}, {})}})


def test_a_plugin_for_e68f733_keeps_working(base, pixart, tmp_path):
    data = models.write_data(tmp_path / "data", count=4)
    settings = {**COMMON, "plugin": RELEASED, "train_data_dir": data, "max_train_steps": 1, "train_batch_size": 4}
    runs = {
        name: {"method": name, "pretrained_model_name_or_path": base("sd")}
        for name in ("lora", "lora_with_edges", "doubled", "muted", "copying")
    }
    family = {"method": "full", "pretrained_model_name_or_path": str(pixart), "pixart_tokens": 20}
    runs["pixart"] = family | {"validation_prompt": "a", "validation_inference_steps": 2, "num_validation_images": 1}

    def work():
        for name, own in runs.items():
            shardtrain.train(**settings, **own, output_dir=tmp_path / name)
        return [finding.problems for finding in check_model(family | {"resolution": 16}, CPU).values()]

    assert not any(on_ranks(1, work)[0])
    assert (tmp_path / "pixart/validation/step-1/contact-sheet.png").exists()
    logged = {name: metrics(tmp_path / name)[0] for name in runs}
    plain, edges = logged["lora"]["loss"], logged["lora_with_edges"]
    assert edges["loss"] - edges["edge_loss"] == pytest.approx(plain) != edges["loss"]
    assert (logged["doubled"]["loss"], logged["doubled"]["single"]) == pytest.approx((2 * plain, plain))
    assert logged["doubled"]["grad_norm"] == pytest.approx(2 * logged["lora"]["grad_norm"], rel=1e-4)
    # Predicting zeros misses by the whole target.
    assert logged["muted"]["loss"] == pytest.approx(2 * logged["muted"]["energy"])

    stock = diffusers.DiffusionPipeline.from_pretrained(base("sd"))
    pixels = stock.image_processor.preprocess([Image.open(data / f"images/{index}.png") for index in range(4)])
    latents = stock.vae.encode(pixels).latent_dist.mean
    text = stock.encode_prompt([f"picture {letter}" for letter in "abcd"], CPU, 1, False)[0]
    error = stock.unet(latents, 500, text).sample - latents
    assert logged["copying"]["loss"] == pytest.approx(error.square().mean().item(), rel=1e-4)


def test_an_unknown_model_points_to_the_page(pixart, data, tmp_path):
    output = refused({"pretrained_model_name_or_path": pixart, "train_data_dir": data, "output_dir": tmp_path})
    assert "is a PixArtSigmaPipeline" in output
    assert "docs/plugins.md" in output


@pytest.mark.full
def test_an_installed_plugin_needs_no_flag_and_python_starts_runs(job, tmp_path):
    (site := tmp_path / "site/shades-1.dist-info").mkdir(parents=True)
    (site / "METADATA").write_text("Name: shades\nVersion: 1\n")
    (site / "entry_points.txt").write_text("[shardtrain.plugins]\nedges = shades\n")
    (site.parent / "shades.py").write_text("from __future__ import annotations\n" + EDGES)
    source = {"train_data_dir": job.pop("train_data_dir"), "repeats": 2}
    settings = {**COMMON, **job, "datasets": [source], "max_train_steps": 1}
    lora = {"method": "lora_with_edges", "controlnet_model_name_or_path": None, "output_dir": tmp_path / "lora"}

    def work():
        sys.path.append(str(site.parent))

        @register
        class Inverted(Transform):
            name = "inverted"
            apply = staticmethod(lambda image, strength: image.point(lambda value: 255 - value))
            code = staticmethod(lambda name, strength: f"{name}.point(lambda value: 255 - value)")

        return shardtrain.train(**settings, conditioning_transform="inverted"), shardtrain.train(**settings | lora)

    assert on_ranks(2, work) == [(job["output_dir"], lora["output_dir"])] * 2
    recorded = [
        yaml.safe_load((run / "run.yaml").read_text())["plugin"] for run in (job["output_dir"], lora["output_dir"])
    ]
    assert recorded == [[], ["shades"]]
    assert "point(lambda" in (job["output_dir"] / "README.md").read_text()


def test_python_gets_errors_and_stops_as_values_and_can_go_on(job):
    def work():
        for wrong, message in (
            ({"learning_rat": 1}, 'did you mean "learning_rate"'),
            ({"learning_rate": -1}, "--learning_rate: -1 is not more than 0"),
            ({"resolution": [16, 32]}, "resolution takes one value"),
            ({"resolution": 20}, "must be a multiple of 8"),
        ):
            with pytest.raises(ShardtrainError, match=message):
                shardtrain.train(**COMMON | job | wrong)
            assert not torch.distributed.is_initialized()
        Path(job["output_dir"]).mkdir(exist_ok=True)
        Path(job["output_dir"], "STOP").touch()
        assert shardtrain.train(**COMMON | job) is None

    on_ranks(1, work)


def test_a_piped_config_gets_its_plugin_and_an_empty_list_overrides_it(job, tmp_path):
    (tmp_path / "mark.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()\n")

    def work():
        reading, writing = os.pipe()
        os.write(writing, yaml.safe_dump({"plugin": str(tmp_path / "mark.py"), "validation_prompt": "a"}).encode())
        os.close(writing)
        shardtrain.train(f"/dev/fd/{reading}", **COMMON | job | {"max_train_steps": 1, "validation_prompt": []})

    on_ranks(1, work)
    assert (tmp_path / "imported").exists()
    assert yaml.safe_load((job["output_dir"] / "run.yaml").read_text())["validation_prompt"] == []


def test_mistakes_in_a_plugin_are_named(tmp_path):
    (tmp_path / "json.py").write_text("import json\njson.loads('{')\n")
    with pytest.raises(ShardtrainError, match=r"JSONDecodeError.*json.py, line 2"):
        load_plugins([str(tmp_path / "json.py")])
    hooks = {"name": "a", **dict.fromkeys(("encode_text", "make_objective", "predict"), print)}
    family = {**hooks, "pipeline": "MyPipeline", "text_encoders": (), "supports": ()}

    @dataclass(frozen=True)
    class Undecorated:
        edge_width: int = setting(1, "The width of an edge.")

    for bases, members, message in (
        ((), {"name": "a"}, "is no family"),
        ((Full,), {}, "needs a `name` of its own"),
        ((Full,), {"name": "lora"}, "--method lora is already registered"),
        ((Transform,), {"name": "a"}, "lacks apply, code"),
        ((Optimizer,), {"name": "a", "build": print}, "lacks is_elementwise"),
        ((Full,), {"name": "a", "defaults": {"learning_rat": 1}}, 'did you mean "learning_rate"'),
        ((Full,), {"name": "a", "settings_groups": (Undecorated,)}, "Undecorated needs @settings_group"),
        ((TextToImage,), hooks, "lacks pipeline, supports, text_encoders"),
        ((TextToImage,), family | {"supports": (LoraSupport,)}, "LoraSupport lacks denoiser_layers"),
        ((TextToImage,), family | {"pipeline": "FluxPipeline"}, "belongs to the family flux"),
    ):
        with pytest.raises(ShardtrainError, match=message):
            register(type("Mine", bases, members))


@pytest.mark.parametrize("fault", [full(""), "caption.lower().strip()"])
def test_doctor_compares_a_plugins_family_with_its_stock_pipeline(pixart, tmp_path, fault):
    (tmp_path / "pixart.py").write_text(PIXART.replace(fault, "caption[1:]") if fault else PIXART)
    model = ["--plugin", str(tmp_path / "pixart.py"), "--pretrained_model_name_or_path", str(pixart)]
    with Job(lambda: main(["doctor", *model, "--resolution", "16", "--output_dir", str(tmp_path)]), 1) as job:
        assert (job.wait() == [0]) == (not fault), job.output
        assert re.search(rf"{'FAILED' if fault else 'ok'} +text embeddings", job.output)


@pytest.mark.parametrize("edited", [full("shade.py"), "helper.py"])
def test_encodings_are_made_again_after_a_plugin_was_edited(job, tmp_path, edited):
    (tmp_path / "helper.py").write_text("LEVEL = 10\n")
    (tmp_path / "shade.py").write_text(SHADE)
    settings = {**job, "pretrained_model_name_or_path": models.write("sd3", tmp_path / "sd3"), "max_sequence_length": 8}
    settings |= {"controlnet_model_name_or_path": None, "plugin": tmp_path / "shade.py", "center_crop": True}
    settings |= {"conditioning_transform": "shade", "precompute": "on", "precompute_dir": tmp_path / "store"}

    def losses(name, **others):
        train(
            settings | {"output_dir": tmp_path / name} | others, 1, before=lambda rank: sys.path.append(str(tmp_path))
        )
        return column(tmp_path / name, "loss")

    before = losses("before")
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("10", "110"))
    assert losses("after") == pytest.approx(losses("live", precompute="off"), rel=1e-5)
    assert column(tmp_path / "after", "loss") != before
