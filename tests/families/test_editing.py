"""The editing families hand over their references as the stock pipelines do."""

import diffusers
import numpy as np
import pytest
import torch

from shardtrain import ShardtrainError
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import Inputs
from shardtrain.training.evaluation.cases import validation_cases
from shardtrain.training.output.usage import usage
from tests.support.calls import assert_same_call, record_calls, recording
from tests.support.inprocess import CPU, config_and_method, method_for, random_batch, whole_models
from tests.support.models import noise_image
from tests.support.pairs import EDITING, model_of, pair_settings, text_settings
from tests.support.tiers import full

HEIGHT, WIDTH = 64, 96
# Each is of a size that its pipeline leaves as it is, and not of the sample's shape.
REFERENCES = {
    "flux_kontext": [(16, 24)],
    "qwen_image_edit": [(832, 1248)],
    "qwen_image_edit_plus": [(832, 1248), (1024, 1024)],
    "flux2_edit": [(64, 80), (72, 64)],
    "flux2_klein_edit": [(64, 80), (72, 64)],
}
ARGUMENTS = {
    "flux_kontext": {"max_area": HEIGHT * WIDTH, "_auto_resize": False},
    "flux2_edit": {"guidance_scale": 3.5},
    "flux2_klein_edit": {"guidance_scale": 1},
}


def pixels_of(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def batch_with(references, captions):
    """`references` has each sample's first one, then each sample's second, and so on."""
    batch = random_batch(captions, size=(HEIGHT, WIDTH))
    return batch._replace(raw={**batch.raw, "reference": list(map(pixels_of, references))})


@pytest.mark.parametrize("name", [full(name) if name == "qwen_image_edit_plus" else name for name in EDITING])
def test_the_transformer_gets_what_the_stock_pipeline_gives_it(name, base, data):
    method = method_for({**pair_settings(name, "full", base, data), "train_text_encoder": False})
    family, models = method.family, whole_models(method)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base(model_of(name)))
    references = [noise_image(number, size) for number, size in enumerate(REFERENCES[name])]
    stock, ours, steps = record_calls(pipeline.components, ["transformer"]), record_calls(models, ["transformer"]), {}
    recording(pipeline.scheduler, "step", steps)
    # Qwen's pipelines need the hook that validation and the model card give them.
    with family.sampling(pipeline, method.denoisers):
        pipeline(
            image=references if references[1:] else references[0],
            prompt="a cat",
            height=HEIGHT,
            width=WIDTH,
            num_inference_steps=2,
            sigmas=[0.7, 0.2],
            output_type="latent",
            **text_settings(name),
            **ARGUMENTS.get(name, {"true_cfg_scale": 1}),
        )
    velocity, timestep, noisy = steps["step"][0]

    def as_image(tokens):
        if "flux2" in name:
            return tokens.transpose(1, 2).unflatten(2, (HEIGHT // 4, WIDTH // 4))
        latents = pipeline._unpack_latents(tokens, HEIGHT, WIDTH, pipeline.vae_scale_factor)
        return latents[:, :, 0] if "qwen" in name else latents

    batch = batch_with([[reference] for reference in references], ["a cat"])
    with torch.no_grad():
        encodings = encode_batch(family.encoders, method.fields, models, batch, CPU)
        prediction = method.predict(
            models, Inputs(as_image(noisy), timestep[None], encodings, batch.geometry), Draws([0], CPU)
        )
    assert_same_call(ours["transformer"][0], stock["transformer"][0])
    torch.testing.assert_close(prediction, as_image(velocity), atol=1e-4, rtol=1e-4)

    clean = family.codec.latents(encodings["image"], Draws([0], CPU))
    noised = family.objective.noised(clean, Draws([3], CPU))
    one_step = diffusers.FlowMatchEulerDiscreteScheduler()
    one_step.set_timesteps(sigmas=[noised.timesteps.item() / 1000])
    torch.testing.assert_close(one_step.step(noised.target, one_step.timesteps[0], noised.noisy).prev_sample, clean)


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen_image_edit", "qwen_image_edit_plus"])
def test_a_samples_result_does_not_depend_on_the_others_in_its_batch(name, base, data):
    method = method_for(pair_settings(name, "full", base, data))
    models, captions = whole_models(method), ["", "a caption that is too long to be read to its end", "<|image_pad|>?"]
    references = [[noise_image(10 * place + row, (64, 32)) for row in range(3)] for place in range(EDITING[name])]
    images = random_batch(captions, size=(HEIGHT, WIDTH)).raw["image"]

    def loss(rows):
        batch = batch_with([[each[row] for row in rows] for each in references], [captions[row] for row in rows])
        batch.raw["image"] = images[rows]
        return method.loss(models, batch._replace(seeds=rows, loss_weights=torch.ones(len(rows))), CPU).value

    torch.testing.assert_close(loss([0, 1, 2]), loss([0]) + loss([1]) + loss([2]))


def test_validation_cuts_references_as_training_does_and_the_card_repeats_it(base, data, tmp_path):
    for name, size in {"a": (150, 100), "b": (300, 200), "c, d": (50, 200)}.items():
        noise_image(0, size).save(tmp_path / f"{name}.png")
    noise_image(0, (50, 200)).save(tmp_path / "e.png")
    settings = {**pair_settings("flux2_edit", "lora", base, data), "bucket_list": None, "resolution": 128}
    paths = (f"{tmp_path}/a.png, {tmp_path}/b.png,{tmp_path}/e.png", f"{tmp_path}/c, d.png")
    config, method = config_and_method({**settings, "validation_prompt": ("x",), "validation_image": paths})
    cases = validation_cases(config, method.fields)
    assert [[picture.size for picture in case.pictures["image"]] for case in cases] == [
        [(128, 128), (128, 128), (64, 256)],
        [(128, 128)],
    ]
    assert f"fit(load_image('{tmp_path}/e.png'), (64, 256))])" in usage(config, method, cases, "out")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("flux_kontext", {"validation_image": ("a.png,b.png",)}, '"a.png,b.png" has 2 images, and the model takes 1'),
        ("flux_kontext", {}, "1 --validation_prompt and 0 --validation_image"),
        ("flux2", {"validation_image": ("a.png",)}, "--validation_image is for ControlNets, .* references"),
        ("flux", {"reference_data_dir": "."}, "--reference_data_dir is for the family flux_kontext or flux2"),
        ("flux2_edit", {"with_prior_preservation": True, "class_prompt": "a", "class_data_dir": "."}, "have none"),
    ],
)
def test_refusals(name, settings, message, base, data):
    with pytest.raises(ShardtrainError, match=message):
        config, method = config_and_method(
            {**pair_settings(name, "lora", base, data), "validation_prompt": ("x",), **settings}
        )
        validation_cases(config, method.fields)
