"""Training calls the models as the stock pipelines do."""

from copy import deepcopy

import diffusers
import pytest
import torch
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_loss_weighting_for_sd3

from shardtrain import ShardtrainError
from shardtrain.data.media.images import to_image
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import Inputs
from tests.support import models as tiny
from tests.support.calls import assert_same_argument, assert_same_call, record_calls, recording, without_spread
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.pairs import pair_settings
from tests.support.reference import draw

TEXT_FAMILIES = ["sd", "sdxl", "sd3", "flux"]
HEIGHT, WIDTH = 16, 24


@pytest.mark.parametrize("family_name", TEXT_FAMILIES)
def test_denoiser_and_controlnet_get_what_the_stock_pipeline_gives_them(family_name, base, data):
    method = method_for(pair_settings(family_name, "controlnet", base, data))
    family, models = method.family, whole_models(method)
    tiny.perturbed(models["controlnet"]).eval()
    # With no spread, the pipeline's latent sample and ours are both the mean.
    encode = models["vae"].encode
    models["vae"].encode = lambda pixels: without_spread(encode(pixels))
    batch = random_batch(["a cat"], size=(HEIGHT, WIDTH))
    calls = record_calls(models, ("controlnet", family.denoiser))

    pipeline = getattr(diffusers, method.support.pipeline).from_pretrained(
        base(family_name), **{name: models[name] for name in ("controlnet", "vae", family.denoiser)}
    )
    arguments = {
        method.support.pipeline_argument: to_image(batch.raw["conditioning"][0].numpy()),
        "guidance_scale": 1.0,
    }
    if family_name in ("sd3", "flux"):
        arguments |= {"max_sequence_length": 8, "guidance_scale": 3.5 if family_name == "flux" else 1.0}
    noisy = torch.randn(1, 4, HEIGHT // 2, WIDTH // 2)
    start = pipeline._pack_latents(noisy, 1, 4, *noisy.shape[2:]) if family_name == "flux" else noisy
    pipeline("a cat", height=HEIGHT, width=WIDTH, latents=start, num_inference_steps=2, **arguments)
    stock = dict(calls)

    calls.clear()
    with torch.no_grad():
        encodings = encode_batch(family.encoders, method.fields, models, batch, CPU)
        inputs = Inputs(noisy, pipeline.scheduler.timesteps[:1], encodings, batch.geometry)
        prediction = method.predict(models, inputs, Draws([0], CPU))
    for name, (expected, _) in stock.items():
        for argument, value in expected.items():
            if not (argument == "joint_attention_kwargs" and not value):
                assert_same_argument(f"{name}: {argument}", calls[name][0][argument], value)
    expected = stock[family.denoiser][1][0]
    if family_name == "flux":
        expected = pipeline._unpack_latents(expected, HEIGHT, WIDTH, 2)
    torch.testing.assert_close(prediction, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "method_name", "caption"),
    [
        ("sana", "controlnet", " A Cat"),
        ("sana_1_5", "full", "a caption that is long enough to be cut short"),
        ("sana", "lora", ""),
    ],
)
def test_sana_gets_what_the_stock_pipeline_gives_it(model, method_name, caption, base, data):
    method = method_for(pair_settings("sana", method_name, base, data) | {"pretrained_model_name_or_path": base(model)})
    family, models, batch = method.family, whole_models(method), random_batch([caption], size=(32, 64))
    pipeline, arguments = diffusers.DiffusionPipeline.from_pretrained(base(model)), {}
    if method_name == "controlnet":
        controlnet = deepcopy(tiny.perturbed(models["controlnet"]))
        pipeline = diffusers.SanaControlNetPipeline(**pipeline.components, controlnet=controlnet)
        arguments = {"control_image": to_image(batch.raw["conditioning"][0].numpy())}
    else:
        for transformer in (models["transformer"], pipeline.transformer):
            transformer.register_to_config(timestep_scale=0.5)
    stock, ours, calls = record_calls(pipeline.components, method.denoisers), record_calls(models, method.denoisers), {}
    recording(pipeline.scheduler, "step", calls)
    pipeline(**method.call_arguments(caption, 64, 32), **arguments, guidance_scale=1, num_inference_steps=2)
    velocity, timestep, noisy = calls["step"][0]

    with torch.no_grad():
        encodings = encode_batch(family.encoders, method.fields, models, batch, CPU)
        prediction = method.predict(models, Inputs(noisy, timestep[None], encodings, batch.geometry), Draws([0], CPU))
    # The transformer does not read the padding, whose states depend on the instruction's length.
    for name in stock if caption else ():
        assert_same_call(ours[name][0], stock[name][0])
    torch.testing.assert_close(prediction, velocity, atol=1e-5, rtol=1e-4)
    latents = pipeline.vae.encode(2 * batch.raw["image"] - 1).latent * pipeline.vae.config.scaling_factor
    torch.testing.assert_close(family.codec.latents(encodings["image"], Draws([0], CPU)), latents)


def test_sana_caption_dropout_trains_what_the_stock_pipeline_guides_against(base, data):
    settings = pair_settings("sana", "lora", base, data)
    family, pipeline = method_for(settings).family, diffusers.DiffusionPipeline.from_pretrained(base("sana"))
    text = family.encode_text(pipeline.components, ["", "a cat"], CPU)
    *_, tokens, mask = pipeline.encode_prompt("a cat", max_sequence_length=8)
    assert torch.equal(text["mask"][:1], mask)
    torch.testing.assert_close(text["tokens"][:1][mask.bool()], tokens[mask.bool()])
    # Any other negative prompt is left to the pipeline, which gives it no instruction.
    assert family.takes_embeddings
    assert not method_for(settings | {"validation_negative_prompt": "blurry"}).family.takes_embeddings


def test_sana_keeps_gemma_out_of_fp16_and_refuses_a_controlnet_that_would_not_sample_as_trained(base, data):
    method = method_for(pair_settings("sana", "controlnet", base, data) | {"mixed_precision": "fp16"})
    models = whole_models(method)
    assert (models["text_encoder"].dtype, models["vae"].dtype) == (torch.bfloat16, torch.float32)
    assert method.family.encoders["captions"].run(models, CPU, [["a"]])["tokens"].dtype == torch.float16
    assert "'text_encoder': torch.bfloat16" in method.family.dtype_code()
    models["transformer"].register_to_config(timestep_scale=0.5)
    with pytest.raises(ShardtrainError, match="would pass over the transformer's timestep_scale"):
        method.support.new(models["transformer"])


@pytest.mark.parametrize("family_name", TEXT_FAMILIES)
def test_training_latents_are_those_inside_the_stock_pipeline(family_name, base, data):
    family = method_for(pair_settings(family_name, "full", base, data)).family
    pipeline, seen = diffusers.DiffusionPipeline.from_pretrained(base(family_name)), {}
    decode = pipeline.vae.decode
    pipeline.vae.decode = lambda latents, **options: decode(seen.setdefault("decoded", latents), **options)
    options = {"max_sequence_length": 8} if family_name in ("sd3", "flux") else {}
    pipeline(
        "a",
        height=16,
        width=16,
        num_inference_steps=1,
        callback_on_step_end=lambda p, i, t, k: seen.update(k) or k,
        **options,
    )
    inside = pipeline._unpack_latents(seen["latents"], 16, 16, 2) if family_name == "flux" else seen["latents"]
    distribution = {"mean": seen["decoded"], "std": torch.zeros_like(inside)}
    torch.testing.assert_close(family.codec.latents(distribution, Draws([0], CPU)), inside, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family_name", [*TEXT_FAMILIES, "sd_v", "unconditional"])
def test_a_perfect_prediction_makes_the_stock_scheduler_recover_the_latent(family_name, base):
    family = method_for({"pretrained_model_name_or_path": base(family_name), "method": "full"}).family
    scheduler = diffusers.DiffusionPipeline.from_pretrained(base(family_name)).scheduler
    for seed in range(6):
        clean = torch.rand(1, 4, 4, 4, generator=torch.Generator().manual_seed(seed)) - 0.5
        noised = family.objective.noised(clean, Draws([seed], CPU))
        if family_name in ("sd3", "flux"):
            assert (scheduler.timesteps - noised.timesteps).abs().min() < 1e-3, "one of its training timesteps"
            one_step = type(scheduler)(shift=1.0)
            one_step.set_timesteps(sigmas=[noised.timesteps.item() / 1000])
            recovered = one_step.step(noised.target, one_step.timesteps[0], noised.noisy).prev_sample
        else:
            # It has the pipeline's noise levels, and unlike the others says what it takes the clean latent for.
            ddim = diffusers.DDIMScheduler.from_config(scheduler.config, clip_sample=False)
            ddim.set_timesteps(1000 - 1)
            recovered = ddim.step(noised.target, int(noised.timesteps), noised.noisy).pred_original_sample
        torch.testing.assert_close(recovered, clean, atol=2e-3, rtol=0)


@pytest.mark.parametrize("scheme", ["logit_normal", "mode", "sigma_sqrt", "cosmap", "none"])
def test_flow_matching_samples_and_weights_as_the_stock_recipe_does(scheme, base):
    settings = {
        "pretrained_model_name_or_path": base("sd3"),
        "weighting_scheme": scheme,
        "flow_shift": 2.0,
        "logit_mean": 0.5,
    }
    seeds, clean = list(range(40)), torch.randn(40, 4, 2, 2)
    noised = method_for(settings).family.objective.noised(clean, Draws(seeds, CPU))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0)
    indices = (
        draw(seeds, "timestep", compute_density_for_timestep_sampling, scheme, 1, 0.5, 1.0, 1.29)[:, 0] * 1000
    ).long()
    torch.testing.assert_close(noised.timesteps, scheduler.timesteps[indices], atol=1e-3, rtol=1e-4)
    # The stock script preconditions: it turns the velocity into a latent, and compares that with the clean one.
    sigmas, velocity = scheduler.sigmas[indices].view(-1, 1, 1, 1), torch.randn_like(clean)
    stock = compute_loss_weighting_for_sd3(scheme, sigmas) * (noised.noisy - sigmas * velocity - clean).square()
    ours = noised.loss_weights * (velocity - noised.target).square().mean(dim=(1, 2, 3))
    torch.testing.assert_close(ours, stock.mean(dim=(1, 2, 3)), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family_name", [*TEXT_FAMILIES, "sana"])
def test_a_micro_step_never_reads_a_value_back_from_the_device(family_name, base, data):
    """Meta tensors have no values, so any `.item()` or copy to the host raises."""
    method = method_for(pair_settings(family_name, "controlnet", base, data))
    models = {name: model.to("meta") for name, model in whole_models(method).items()}
    method.loss(models, random_batch(), torch.device("meta")).value.backward()
    assert any(parameter.grad is not None for parameter in models["controlnet"].parameters())


def test_every_sample_has_its_own_noise_and_timestep(base):
    objective = method_for({"pretrained_model_name_or_path": base("sd")}).family.objective
    together = objective.noised(torch.zeros(4, 4, 2, 2), Draws([1, 2, 3, 4], CPU))
    assert len(set(together.timesteps.tolist())) == len(set(together.target.sum(dim=(1, 2, 3)).tolist())) == 4
    assert torch.equal(objective.noised(torch.zeros(1, 4, 2, 2), Draws([3], CPU)).target[0], together.target[2])


def test_sdxl_caption_dropout_trains_what_the_stock_pipeline_guides_against(base, data):
    method = method_for(pair_settings("sdxl", "controlnet", base, data))
    text = method.family.encode_text(whole_models(method), ["a cat", ""], CPU)
    tokens, negative, pooled, negative_pooled = diffusers.DiffusionPipeline.from_pretrained(base("sdxl")).encode_prompt(
        "a cat"
    )
    torch.testing.assert_close(
        text, {"tokens": torch.cat([tokens, negative]), "pooled": torch.cat([pooled, negative_pooled])}
    )


@pytest.mark.parametrize("family_name", ["sd", "sd3"])
def test_an_objective_takes_latents_with_a_time_axis(family_name, base):
    objective = method_for({"pretrained_model_name_or_path": base(family_name), "method": "full"}).family.objective
    clip = torch.randn(2, 4, 3, 2, 2)
    as_video, as_image = (objective.noised(latents, Draws([1, 2], CPU)) for latents in (clip, clip.flatten(2, 3)))
    assert torch.equal(as_video.noisy.flatten(2, 3), as_image.noisy)
