"""Every kind of Wan is called as its stock pipeline calls it, and each expert learns its own timesteps."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardtrain import ShardtrainError
from shardtrain.data.media.images import to_image
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import Inputs
from tests.support.calls import assert_same_call, record_calls, recording
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.pairs import VIDEO, from_first_frame, model_of, pair_settings, text_settings

FRAMES, HEIGHT, WIDTH = 9, 16, 32
BOUNDARIES = {"wan": 0, "wan_high": 875, "wan_i2v_low": 900}
CAPTION = " a  cat &amp; a dog"


def clips(captions):
    batch = random_batch(captions)
    pixels = torch.randint(256, (len(captions), 3, FRAMES, HEIGHT, WIDTH), generator=torch.Generator().manual_seed(0))
    return batch._replace(raw={**batch.raw, "image": pixels / 255})


def stock_pipeline(name, base):
    kind = diffusers.WanImageToVideoPipeline if from_first_frame(name) else diffusers.WanPipeline
    return kind.from_pretrained(base(model_of(name)))


@pytest.mark.parametrize("name", [name for name in VIDEO if "vace" not in name])  # test_controls.py has VACE.
def test_the_transformer_gets_what_the_stock_pipeline_gives_it(name, base, data):
    method, pipeline, batch = (
        method_for(pair_settings(name, "full", base, data)),
        stock_pipeline(name, base),
        clips([CAPTION]),
    )
    family, models, steps = method.family, whole_models(method), []
    expert = "transformer_2" if name.endswith("low") else "transformer"
    stock, ours = record_calls(pipeline.components, [expert]), record_calls(models, [expert])
    step = pipeline.scheduler.step
    pipeline.scheduler.step = lambda *given, **options: (steps.extend([given] * len(stock)), step(*given, **options))[1]
    first = {"image": to_image(batch.raw["image"][0, :, 0].numpy())} if from_first_frame(name) else {}
    sizes = {"height": HEIGHT, "width": WIDTH, "num_frames": FRAMES}
    pipeline(prompt=CAPTION, num_inference_steps=3, guidance_scale=1, **sizes, **first, **text_settings(name))
    velocity, timestep, noisy = steps[0]

    with torch.no_grad():
        encodings = encode_batch(family.encoders, method.fields, models, batch, CPU)
        prediction = method.predict(models, Inputs(noisy, timestep[None], encodings, batch.geometry), Draws([0], CPU))
    assert_same_call(ours[expert][0], stock[expert][0])
    torch.testing.assert_close(prediction, velocity, atol=1e-4, rtol=1e-4)


def test_latents_are_those_inside_the_stock_pipeline(base, data):
    family, pipeline = method_for(pair_settings("wan", "full", base, data)).family, stock_pipeline("wan", base)
    calls, last = {}, {}
    recording(pipeline.vae, "decode", calls)
    keep = lambda pipe, index, time, tensors: last.update(tensors) or tensors  # noqa: E731
    pipeline("a", height=HEIGHT, width=WIDTH, num_frames=FRAMES, num_inference_steps=1, callback_on_step_end=keep)
    decoded = calls["decode"][0][0]
    clean = family.codec.latents({"mean": decoded, "std": torch.zeros_like(decoded)}, Draws([0], CPU))
    torch.testing.assert_close(clean, last["latents"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["wan", "wan_high", "wan_i2v_low"])
def test_timesteps_are_the_pipelines_and_a_perfect_prediction_recovers_the_latent(name, base, data):
    objective = method_for(pair_settings(name, "full", base, data)).family.objective
    clean = torch.randn(1, 4, 3, 2, 2).expand(3000, -1, -1, -1, -1)
    noised, scheduler = objective.noised(clean, Draws(list(range(3000)), CPU)), stock_pipeline(name, base).scheduler
    scheduler.set_timesteps(1000)
    # The pipeline hands a step to the high-noise expert if it is at or above the boundary.
    is_high = scheduler.timesteps >= BOUNDARIES[name]
    own = scheduler.timesteps[{"wan": is_high | True, "wan_high": is_high, "wan_i2v_low": ~is_high}[name]].float()
    shares = torch.tensor([0, 0.25, 0.5, 0.75, 1])
    assert noised.timesteps.quantile(shares).tolist() == pytest.approx(own.quantile(shares).tolist(), abs=20)
    assert set((noised.timesteps >= BOUNDARIES[name]).tolist()) == set((own >= BOUNDARIES[name]).tolist())

    for row in range(3):
        scheduler.set_timesteps(1)
        scheduler.sigmas[0] = noised.timesteps[row] / 1000
        recovered = scheduler.step(noised.target[row], scheduler.timesteps[0], noised.noisy[row]).prev_sample
        torch.testing.assert_close(recovered, clean[row], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "scored"), [("wan_ti2v", [True] * 3), ("wan_ti2v_i2v", [False, True, True])])
def test_a_frame_that_the_model_is_given_is_not_scored(name, scored, base, data):
    method = method_for(pair_settings(name, "full", base, data))
    models, seen = whole_models(method), []
    models["transformer"].register_forward_hook(
        lambda module, given, output: (output[0].register_hook(seen.append), None)[1]
    )
    method.loss(models, clips(["a"]), CPU).value.backward()
    assert [bool(frame.any()) for frame in seen[0].unbind(2)] == scored


def test_a_samples_result_does_not_depend_on_the_others_in_its_batch(base, data):
    method, batch = method_for(pair_settings("wan_i2v", "full", base, data)), clips(["", "a longer caption"])
    models = whole_models(method)

    def loss(rows):
        raw = {"image": batch.raw["image"][rows], "caption": [batch.raw["caption"][row] for row in rows]}
        return method.loss(models, batch._replace(raw=raw, seeds=rows, loss_weights=torch.ones(len(rows))), CPU).value

    torch.testing.assert_close(loss([0, 1]), loss([0]) + loss([1]))


def test_sampling_in_half_precision_keeps_each_tokens_timestep_exact(base, data):
    method = method_for({**pair_settings("wan_ti2v", "lora", base, data), "mixed_precision": "bf16"})
    models = {name: model.to(method.family.storage_dtype(name)) for name, model in whole_models(method).items()}
    pipeline, seen = method.make_pipeline(models, method.family.tokenizers), []
    models["transformer"].condition_embedder.register_forward_pre_hook(
        lambda module, given: seen.append(given[0][0].item())
    )
    with method.family.sampling(pipeline, method.denoisers):
        pipeline("a", height=16, width=16, num_frames=1, num_inference_steps=3, guidance_scale=1)
    assert seen == pipeline.scheduler.timesteps.tolist()


def test_a_lora_of_the_low_noise_expert_starts_from_a_stock_file(base, data, tmp_path):
    weights = {
        f"transformer.blocks.1.attn1.to_q.lora_{part}.weight": torch.randn(shape)
        for part, shape in (("A", (2, 24)), ("B", (24, 2)))
    }
    save_file(weights, tmp_path / "low.safetensors")
    settings = {**pair_settings("wan_i2v_low", "lora", base, data), "lora_alpha": None}
    models = whole_models(method_for({**settings, "lora_model_name_or_path": tmp_path / "low.safetensors"}))
    trained = {name: [p for p in model.parameters() if p.requires_grad] for name, model in models.items()}
    torch.testing.assert_close(trained.pop("transformer_2"), list(weights.values()))
    assert not any(trained.values())


def test_the_published_files_quirks_load_without_a_warning(base, data, tmp_path, caplog, monkeypatch):
    folder = shutil.copytree(base("wan_i2v"), tmp_path / "base")

    def change(path, changed):
        save_file(changed(load_file(base("wan_i2v") / path)), folder / path)

    surplus = {"blocks.0.attn2.norm_added_q.weight": torch.ones(24)}
    change("transformer/diffusion_pytorch_model.safetensors", lambda weights: weights | surplus)
    assert "scale_factor_temporal" not in json.loads((folder / "vae/config.json").read_text())
    assert "vision_model.pre_layrnorm.weight" in load_file(folder / "image_encoder/model.safetensors")
    monkeypatch.setattr("shardtrain.utils.log.log.propagate", True)
    method = method_for({**pair_settings("wan_i2v", "full", base, data), "pretrained_model_name_or_path": folder})
    assert method.loss(whole_models(method), clips(["a"]), CPU).value > 0
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("wan_high", {"expert": None}, "has two experts, and a run trains one"),
        ("wan", {"expert": "low"}, "--expert is for Wan 2.2's models with two transformers"),
        ("wan", {"image_to_video": True}, "makes video from text alone"),
        ("wan", {"num_frames": (5, 48)}, "--num_frames 48 does not suit this model: choose 45 or 49"),
        ("wan_i2v", {"num_frames": (1,)}, "--num_frames 1 does not suit this model: choose 5 or 9"),
        ("wan_i2v", {"max_sequence_length": 226}, "--max_sequence_length must be 512"),
        ("wan", {"dynamic_shift": True}, "Wan's pipelines shift every size alike"),
        ("wan", {"resolution": 24}, "--resolution 24 must be a multiple of 16"),
        ("sd", {"fps": 8.0}, "--fps is for the family wan or wan_i2v"),
    ],
)
def test_refusals(name, settings, message, base, data):
    with pytest.raises(ShardtrainError, match=message):
        method_for({**pair_settings(name, "lora", base, data), **settings})
