"""The families with a language model call their models as the stock pipelines do, whatever shares a batch."""

import inspect
import math

import diffusers
import pytest
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from safetensors.torch import load_file

from shardtrain import ShardtrainError
from shardtrain.data.media.images import to_image
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import Inputs
from shardtrain.families.loading import base_model
from shardtrain.families.registry import FAMILIES
from tests.support import models as tiny
from tests.support.calls import assert_same_argument, record_calls, recording, without_spread
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.pairs import PAIRS, WITH_LANGUAGE_MODELS, pair_settings, text_settings
from tests.support.tiers import full

HEIGHT, WIDTH = 16, 24
NEW_PAIRS = [(family, method) for family, method in PAIRS if family in WITH_LANGUAGE_MODELS]
UNGUIDED = {"qwen_image": {"true_cfg_scale": 1}, "z_image": {"guidance_scale": 0}, "flux2_klein": {"guidance_scale": 1}}


def as_image(family, latents):
    """Turn the latents of a stock pipeline's loop into channels, rows and columns."""
    if family == "qwen_image":
        return diffusers.QwenImagePipeline._unpack_latents(latents, HEIGHT, WIDTH, 2)[:, :, 0]
    return latents if family == "z_image" else latents.transpose(1, 2).unflatten(2, (HEIGHT // 4, WIDTH // 4))


@pytest.mark.parametrize(
    "caption", [full("a cat", id="whole"), pytest.param("a caption that is long enough to be cut short", id="cut")]
)
@pytest.mark.parametrize(("name", "method_name"), NEW_PAIRS)
def test_the_models_get_what_the_stock_pipeline_gives_them(name, method_name, caption, base, data):
    method = method_for(pair_settings(name, method_name, base, data))
    family, models, batch = method.family, whole_models(method), random_batch([caption], size=(HEIGHT, WIDTH))
    arguments = {**text_settings(name), **UNGUIDED.get(name, {"guidance_scale": 3.5})}
    # Stock classes load all else, so this also checks that our loader finds each weight.
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base(name))
    if method_name == "controlnet":
        trained = [p for p in models["controlnet"].parameters() if p.requires_grad]
        tiny.perturbed(torch.nn.ParameterList(trained))
        controlnet = method.support.new(models["transformer"])
        controlnet.load_state_dict({key: models["controlnet"].state_dict()[key] for key in controlnet.state_dict()})
        pipeline = getattr(diffusers, method.support.pipeline).from_pretrained(base(name), controlnet=controlnet)
        control = to_image(batch.raw["conditioning"][0].numpy())
        arguments |= {"control_image": control, "controlnet_conditioning_scale": 1.0}
    for vae in (models["vae"], pipeline.vae):
        vae.encode = lambda pixels, encode=vae.encode: without_spread(encode(pixels))
    stock, ours, steps = record_calls(pipeline.components, method.denoisers), record_calls(models, method.denoisers), {}
    recording(pipeline.scheduler, "step", steps)
    pipeline(prompt=caption, height=HEIGHT, width=WIDTH, num_inference_steps=2, sigmas=[0.7, 0.2], **arguments)
    velocity, timestep, noisy = steps["step"][0]

    with torch.no_grad():
        encodings = encode_batch(family.encoders, method.fields, models, batch, CPU)
        inputs = Inputs(as_image(name, noisy), timestep[None], encodings, batch.geometry)
        prediction = method.predict(models, inputs, Draws([0], CPU))
    for model, (expected, _) in stock.items():
        for argument, value in expected.items():
            if argument == "img_shapes" and method_name == "controlnet":
                value = [[shape] for shape in value]  # This pipeline leaves out the list of each sample's images.
            if argument != "return_dict" and not argument.endswith("attention_kwargs"):
                assert_same_argument(f"{model}: {argument}", ours[model][0][argument], value)
    torch.testing.assert_close(prediction, as_image(name, velocity), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", WITH_LANGUAGE_MODELS)
def test_latents_and_their_shift_are_those_inside_the_stock_pipeline(name, base, data):
    method = method_for(pair_settings(name, "full", base, data))
    family, models, calls, last = method.family, whole_models(method), {}, {}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base(name))
    recording(pipeline.vae, "decode", calls)
    recording(pipeline.scheduler, "set_timesteps", calls)
    # All steps but one are skipped.
    pipeline(
        prompt="a",
        height=HEIGHT,
        width=WIDTH,
        callback_on_step_end=lambda pipe, index, time, tensors: (
            setattr(pipe, "_interrupt", True) or last.update(tensors) or tensors
        ),
        **text_settings(name),
    )
    decoded = calls["decode"][0][0]
    posterior = diffusers.models.autoencoders.vae.DiagonalGaussianDistribution(torch.cat([decoded, decoded], dim=1))
    models["vae"].encode = lambda pixels: without_spread(
        diffusers.models.modeling_outputs.AutoencoderKLOutput(posterior)
    )
    clean = family.codec.latents(family.codec.encode(models, CPU, torch.zeros(1, 3, HEIGHT, WIDTH)), Draws([0], CPU))
    torch.testing.assert_close(clean, as_image(name, last["latents"]), atol=1e-4, rtol=1e-4)

    noised = family.objective.noised(clean, Draws([3], CPU))
    unshifted = method_for({**pair_settings(name, "full", base, data), "dynamic_shift": False, "flow_shift": 1.0})
    level = unshifted.family.objective.noised(clean, Draws([3], CPU)).timesteps.item() / 1000
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    # Flux.2's pipeline has a shift for each number of steps, so its scheduler's own line is followed.
    mu = calculate_shift(HEIGHT * WIDTH // 16) if "flux2" in name else calls["set_timesteps"][1]["mu"]
    scheduler.set_timesteps(sigmas=[level], mu=mu)
    assert math.isclose(noised.timesteps.item(), scheduler.timesteps.item(), rel_tol=1e-5)
    recovered = scheduler.step(noised.target, scheduler.timesteps[0], noised.noisy).prev_sample
    torch.testing.assert_close(recovered, clean, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "method_name"), [pair for pair in NEW_PAIRS if pair[1] != "lora"])
def test_a_samples_result_does_not_depend_on_the_others_in_its_batch(name, method_name, base, data):
    method = method_for({**pair_settings(name, method_name, base, data), "max_sequence_length": 80})
    models, batch = (
        whole_models(method),
        random_batch(["a", "a caption of more than thirty-two tokens, to be sure", ""]),
    )
    tiny.perturbed(models[method.denoisers[0]])

    def loss(rows):
        raw = {field: [values[row] for row in rows] for field, values in batch.raw.items()}
        raw = {field: values if field == "caption" else torch.stack(values) for field, values in raw.items()}
        part = batch._replace(raw=raw, geometry=batch.geometry[rows], seeds=rows, loss_weights=torch.ones(len(rows)))
        return method.loss(models, part, CPU).value

    torch.testing.assert_close(loss([0, 1, 2]), loss([0]) + loss([1]) + loss([2]))
    if "flux2" not in name:
        lengths = [len(text) for text in method.family.encode_text(models, ["", "abc"], CPU)["tokens"]]
        assert lengths == [80 - method.family.text_limit("text_encoder").tokens + added for added in (0, 3)]


@pytest.mark.parametrize("name", ["flux2", "flux2_klein"])
def test_flux2_takes_the_pipelines_own_layers_by_default(name):
    call = inspect.signature(getattr(diffusers, FAMILIES[name].pipeline).__call__)
    assert FAMILIES[name].usual_layers == call.parameters["text_encoder_out_layers"].default


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("qwen_image", {"model.layers.0.mlp.up_proj.weight", "visual.merger.ln_q.weight", "lm_head.weight"}),
        ("flux2", {"language_model.model.layers.0.mlp.up_proj.weight", "language_model.lm_head.weight"}),
    ],
)
def test_the_tiny_encoders_are_saved_under_the_published_files_names(name, published, base):
    assert published <= load_file(base(name) / "text_encoder/model.safetensors").keys()


def test_a_processor_without_torchvision_says_what_to_install(base, monkeypatch):
    class Absent:
        @staticmethod
        def from_pretrained(folder):
            raise ImportError("PixtralProcessor requires the Torchvision library but it was not found")

    found = base_model.BaseModel.component_class
    monkeypatch.setattr(
        base_model.BaseModel, "component_class", lambda self, name: Absent if name == "tokenizer" else found(self, name)
    )
    with pytest.raises(ShardtrainError, match="its PixtralProcessor needs torchvision: pip install torchvision"):
        method_for({"pretrained_model_name_or_path": base("flux2"), "method": "full"})
