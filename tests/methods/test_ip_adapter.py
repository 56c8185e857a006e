"""What is particular to IP-Adapters. tests/methods/test_pairs.py has what holds for every pair."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from shardtrain import ShardtrainError
from shardtrain.cli import main
from shardtrain.data.batches import Collator
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import Inputs
from shardtrain.training.setup.sources import load_mixture
from tests.support.calls import assert_same_call, record_calls
from tests.support.hub import serving
from tests.support.inprocess import CPU, config_and_method, method_for, whole_models
from tests.support.models import noise_image
from tests.support.pairs import image_encoder, pair_settings
from tests.support.runs import assert_identical, assert_same_training, column, flags, stored_group, train

FILE = "ip_adapter.safetensors"


@pytest.fixture
def settings(base, data):
    return pair_settings("sd", "ip_adapter", base, data)


def one_sample(folder, *, has_reference):
    """A wide image, and a tall reference whose margins are odd at the encoder's size."""
    noise_image(0, (41, 24)).save(folder / "image.png")
    noise_image(1, (30, 43)).save(folder / "other.png")
    row = {"file_name": "image.png", "text": "a cat"} | ({"reference_image": "other.png"} if has_reference else {})
    (folder / "metadata.jsonl").write_text(json.dumps(row))
    return {"train_data_dir": folder, "reference_image_column": None}


def without_unset(settings):
    return {name: value for name, value in settings.items() if value is not None}


def batch_of(config, method, pool, size=1):
    stream = SampleStream(load_mixture(config, method, method.fields_for, 0, pool), [], 0, size)
    return Collator(method.fields, config.image_interpolation_mode)(stream.visits(range(size)), size)


def adapter_of(method, models):
    (export,) = method.exports(method.make_blueprints())
    weights = {f"unet.{name}": weight.detach() for name, weight in models["unet"].named_parameters()}
    return {key: weights[name] for key, name in export.keys.items()}


def stock_pipeline(folder, base, model):
    encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(image_encoder(base))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base(model), image_encoder=encoder)
    pipeline.load_ip_adapter(str(folder), subfolder="", weight_name=FILE)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.mark.parametrize(("model", "has_reference"), [("sd", True), ("sdxl", False)])
def test_the_denoiser_gets_and_gives_what_it_does_in_the_stock_pipeline(
    model, has_reference, base, data, pool, tmp_path
):
    """From the files on, with random crops and flips, which the prompt picture does not share."""
    own = one_sample(tmp_path, has_reference=has_reference) | {"random_flip": True, "center_crop": False}
    own["conditioning_dropout_prob"] = 0.0
    config, method = config_and_method(without_unset(pair_settings(model, "ip_adapter", base, data) | own))
    models, batch = whole_models(method), batch_of(config, method, pool)
    for weight in (adapter := adapter_of(method, models)).values():
        weight.add_(0.1 * torch.randn_like(weight))
    save_file(adapter, tmp_path / FILE)

    pipeline = stock_pipeline(tmp_path, base, model)
    # The processor that resizes with torchvision rounds a few values in a thousand the other way.
    pipeline.feature_extractor = transformers.CLIPImageProcessorPil(size=8, crop_size=8)
    stock, ours = record_calls(pipeline.components, ["unet"]), record_calls(models, ["unet"])
    picture = Image.open(tmp_path / ("other.png" if has_reference else "image.png"))
    pipeline("a cat", ip_adapter_image=picture, height=16, width=16, num_inference_steps=2, guidance_scale=1)
    arguments, (expected,) = stock["unet"]

    with torch.no_grad():
        encodings = encode_batch(method.family.encoders, method.fields, models, batch, CPU)
        geometry = torch.tensor([[16.0, 16, 0, 0, 16, 16]])
        inputs = Inputs(arguments["sample"], arguments["timestep"][None], encodings, geometry)
        prediction = method.predict(models, inputs, Draws([0], CPU))
    assert_same_call(ours["unet"][0], arguments)
    torch.testing.assert_close(prediction, expected, atol=1e-5, rtol=1e-4)


def test_a_dropped_sample_has_the_embedding_that_the_stock_pipeline_guides_against(settings, base, pool, tmp_path):
    config, method = config_and_method(settings)
    models, batch = whole_models(method), batch_of(config, method, pool, size=40)
    save_file(adapter_of(method, models), tmp_path / FILE)
    pipeline, calls = stock_pipeline(tmp_path, base, "sd"), record_calls(models, ["unet"])
    ((negative, _),) = pipeline.prepare_ip_adapter_image_embeds(noise_image(0), None, CPU, 1, True)
    method.loss(models, batch, CPU)
    (embeddings,) = calls["unet"][0]["added_cond_kwargs"]["image_embeds"]
    assert 5 <= sum(torch.equal(embedding, negative) for embedding in embeddings) <= 20, "30% of 40 are 12"


def test_only_the_adapter_trains_and_its_keys_and_values_start_as_the_texts(settings):
    method = method_for(settings)
    models = whole_models(method)
    adapter, unet = adapter_of(method, models), models["unet"]
    trained = [weight for model in models.values() for weight in model.parameters() if weight.requires_grad]
    assert {weight.data_ptr() for weight in trained} == {weight.data_ptr() for weight in adapter.values()}
    first = unet.down_blocks[1].attentions[0].transformer_blocks[0].attn2
    assert torch.equal(adapter["ip_adapter.1.to_k_ip.weight"], first.to_k.weight)
    assert torch.equal(adapter["ip_adapter.1.to_v_ip.weight"], first.to_v.weight)
    assert torch.equal(adapter["image_proj.norm.weight"], torch.ones(16))


@pytest.mark.parametrize("source", [FILE, "", "adapter.bin"], ids=["file", "folder", "pickle"])
def test_it_starts_from_an_adapter(source, settings, tmp_path):
    method = method_for(settings)
    adapter = {key: torch.randn_like(weight) for key, weight in adapter_of(method, whole_models(method)).items()}
    save_file(adapter, tmp_path / FILE)
    parts = {"image_proj": {}, "ip_adapter": {}}
    for key, weight in adapter.items():
        parts[key.partition(".")[0]][key.partition(".")[2]] = weight
    torch.save(parts, tmp_path / "adapter.bin")
    method = method_for(settings | {"ip_adapter_model_name_or_path": tmp_path / source})
    assert_identical(adapter_of(method, whole_models(method)), adapter)


def test_the_vision_half_of_a_whole_clip_serves_as_the_encoder(settings, base, tmp_path):
    vision = json.loads((image_encoder(base) / "config.json").read_text()) | {"projection_dim": 8}
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8))
    clip.save_pretrained(tmp_path)
    ours = whole_models(method_for(settings | {"image_encoder_name_or_path": tmp_path}))["image_encoder"]
    assert_identical(
        ours.state_dict(), transformers.CLIPVisionModelWithProjection.from_pretrained(tmp_path).state_dict()
    )


def test_what_does_not_fit_is_refused(settings, base, tmp_path):
    def refusal(**changes):
        with pytest.raises(ShardtrainError) as raised:
            method_for(without_unset(settings | changes)).make_blueprints()
        return str(raised.value)

    assert "needs --image_encoder_name_or_path" in refusal(image_encoder_name_or_path=None)
    assert "one of its folders to the name: image_encoder" in refusal(image_encoder_name_or_path=base("wan_i2v"))
    assert "is no CLIP vision model" in refusal(image_encoder_name_or_path=base("sd") / "text_encoder")
    assert "takes one --reference_image_column" in refusal(reference_image_column=("a", "b"))
    assert "--reference_image_column is for" in refusal(method="lora", image_encoder_name_or_path=None)
    assert f"has no {FILE}" in refusal(ip_adapter_model_name_or_path=tmp_path)
    save_file({"image_proj.latents": torch.zeros(1)}, tmp_path / FILE)
    assert "Plus, Full and FaceID" in refusal(ip_adapter_model_name_or_path=tmp_path)
    save_file({"image_proj.proj.weight": torch.zeros(3, 5)}, tmp_path / FILE)
    assert "image_proj.proj.weight is [3, 5] there and [64, " in refusal(ip_adapter_model_name_or_path=tmp_path)


def test_check_data_shows_the_prompt_picture_and_names_a_missing_one(data, tmp_path, capsys):
    shutil.copytree(data / "images", tmp_path / "images")
    (tmp_path / "references").mkdir()
    for index in range(6):
        Image.new("RGB", (20, 50), (255, 0, 255)).save(tmp_path / f"references/{index}.png")
    arguments = ["check-data", "--method", "ip_adapter", "--resolution", "16", "--default_caption", "a picture"]
    arguments += ["--train_data_dir", str(tmp_path / "images"), "--reference_data_dir", str(tmp_path / "references")]
    with pytest.raises(SystemExit):
        main([*arguments, "--sheet", str(tmp_path / "sheet.png")])
    assert 'image "6.png" has no reference image' in capsys.readouterr().err
    assert (np.asarray(Image.open(tmp_path / "sheet.png")) == (255, 0, 255)).all(axis=-1).any()


@pytest.mark.full
def test_a_run_of_three_ranks_equals_one_and_resumes_on_two_with_precomputed_embeddings(settings, tmp_path):
    settings = without_unset(settings | {"reference_image_column": None, "checkpointing_steps": 1})
    three, one, two = (tmp_path / name for name in ("three", "one", "two"))
    train({**settings, "output_dir": three}, ranks=3)
    whole = {
        "sharding_strategy": "none",
        "shard_frozen": "off",
        "train_batch_size": 1,
        "gradient_accumulation_steps": 6,
    }
    train({**settings, **whole, "output_dir": one}, ranks=1)
    resumed = {"resume_from_checkpoint": three / "checkpoint-1", "train_batch_size": 3, "precompute": "on"}
    output = train({**settings, **resumed, "precompute_dir": tmp_path / "store", "output_dir": two}, ranks=2)
    assert "prompt pictures yes (7 of 7 to encode" in output
    assert column(one, "loss") == pytest.approx(column(three, "loss"), rel=1e-4)
    for run in (one, two):
        assert_same_training(*map(stored_group, (run / "checkpoint-3", three / "checkpoint-3", three / "checkpoint-1")))


@pytest.mark.full
def test_plan_needs_no_weights_of_the_encoder_or_of_an_adapter_to_start_from(settings, base, tmp_path, capsys):
    shutil.copy(image_encoder(base) / "config.json", tmp_path)
    sources = {"image_encoder_name_or_path": tmp_path, "ip_adapter_model_name_or_path": tmp_path}
    main(["plan", "--device_memory", "1GiB", "--devices", "1", *flags(settings | sources)])
    output = capsys.readouterr().out
    assert output.startswith("It fits on 1 x 1.00 GiB")
    assert "sd ip_adapter" in output


@pytest.mark.full
def test_the_encoder_and_the_adapter_come_from_folders_of_a_hub_repository(settings, base, tmp_path):
    served, method = tmp_path / "served", method_for(settings)
    shutil.copytree(image_encoder(base), served / "models/image_encoder")
    adapter = {key: torch.randn_like(weight) for key, weight in adapter_of(method, whole_models(method)).items()}
    save_file(adapter, served / "models/first.safetensors")
    sources = {"image_encoder_name_or_path": "someone/ip/models/image_encoder", "cache_dir": tmp_path / "cache"}
    sources["ip_adapter_model_name_or_path"] = "someone/ip/models/first.safetensors"
    with serving(served) as (use_stand_in, _):
        run = {"output_dir": tmp_path / "run", "max_train_steps": 1, "learning_rate": 1e-7}
        output = train(settings | sources | run, ranks=1, before=use_stand_in)
    assert "from_pretrained('someone/ip', subfolder='models/image_encoder'," in output
    torch.testing.assert_close(load_file(tmp_path / "run" / FILE), adapter, atol=1e-5, rtol=0)
