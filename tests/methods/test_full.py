import diffusers
import pytest
import torch

from shardtrain.cli import main
from tests.support import models
from tests.support.pairs import pair_settings
from tests.support.runs import assert_identical, assert_same_training, column, stored, stored_group, train


def test_the_result_is_a_whole_pipeline_whose_frozen_parts_are_the_originals(base, data, tmp_path):
    source = tmp_path / "base"
    diffusers.DiffusionPipeline.from_pretrained(base("sd3")).save_pretrained(
        source, variant="ema", max_shard_size="30KB"
    )
    settings = {
        "pretrained_model_name_or_path": source,
        "variant": "ema",
        "mixed_precision": "bf16",
        "output_dir": tmp_path / "out",
    }
    train({**pair_settings("sd3", "full", base, data), **settings})

    original, result = (diffusers.DiffusionPipeline.from_pretrained(path) for path in (base("sd3"), tmp_path / "out"))
    for name in ("vae", "text_encoder_3"):
        assert_identical(getattr(result, name).state_dict(), getattr(original, name).state_dict())
    assert not torch.equal(result.text_encoder_2.text_projection.weight, original.text_encoder_2.text_projection.weight)
    assert torch.equal(result.transformer.pos_embed.pos_embed, original.transformer.pos_embed.pos_embed)
    main(["gather", str(tmp_path / "out")])
    gathered = {path.name for path in (tmp_path / "out/checkpoint-3").iterdir()}
    assert {"transformer", "text_encoder", "text_encoder_2"} == gathered - {"shards", "manifest.json"}


@pytest.mark.full
def test_sd3_trains_without_its_t5(base, data, tmp_path):
    source = tmp_path / "base"
    diffusers.DiffusionPipeline.from_pretrained(base("sd3"), text_encoder_3=None, tokenizer_3=None).save_pretrained(
        source
    )
    validation = {"validation_prompt": "cat", "validation_inference_steps": 1, "num_validation_images": 1}
    train(
        {
            **pair_settings("sd3", "full", base, data),
            "pretrained_model_name_or_path": source,
            "output_dir": tmp_path / "out",
            **validation,
        },
        ranks=1,
    )
    assert (tmp_path / "out/validation/step-3/contact-sheet.png").exists()


@pytest.mark.full
def test_an_unconditional_model_is_made_from_a_config_alike_at_any_rank_count(base, data, tmp_path):
    settings = {
        "method": "full",
        "model_config_name_or_path": base("unconditional") / "unet/config.json",
        "train_data_dir": data / "images",
        "ddpm_num_steps": 20,
        "ddpm_beta_schedule": "squaredcos_cap_v2",
        "prediction_type": "v_prediction",
        "num_validation_images": 1,
        "checkpointing_steps": 1,
    }
    for ranks in (1, 3):
        train({**settings, "train_batch_size": 3 // ranks, "output_dir": tmp_path / str(ranks)}, ranks)
    assert_same_training(
        *(stored_group(tmp_path / name) for name in ("3/checkpoint-3", "1/checkpoint-3", "1/checkpoint-1"))
    )
    scheduler = diffusers.DDPMPipeline.from_pretrained(tmp_path / "3").scheduler.config
    assert (scheduler.num_train_timesteps, scheduler.prediction_type) == (20, "v_prediction")


@pytest.mark.full
def test_parameters_that_never_get_a_gradient_train_save_and_resume(base, data, tmp_path):
    settings = {
        **pair_settings("flux", "controlnet", base, data),
        "num_single_layers": 0,
        "checkpointing_steps": 1,
        "output_dir": tmp_path,
    }
    train(settings)
    unbroken = stored(tmp_path / "checkpoint-3")
    assert any(not tensor.any() for name, tensor in unbroken.items() if name.endswith(".exp_avg_sq"))
    train({**settings, "resume_from_checkpoint": "checkpoint-1"})
    assert_identical(stored(tmp_path / "checkpoint-3"), unbroken)


@pytest.mark.full
def test_dreambooth_makes_the_class_images_it_lacks_and_weights_their_loss(base, data, tmp_path):
    classes = tmp_path / "class"
    classes.mkdir()
    models.noise_image(99).save(classes / "mine.png")
    settings = {
        "pretrained_model_name_or_path": base("sd"),
        "method": "full",
        "instance_data_dir": data / "images",
        "instance_prompt": "a sks dog",
        "max_train_steps": 1,
    }
    prior = {
        "with_prior_preservation": True,
        "class_data_dir": classes,
        "class_prompt": "a dog",
        "num_class_images": 4,
    }

    def first_loss(name, ranks, **more):
        train({**settings, **more, "train_batch_size": 4 // ranks, "output_dir": tmp_path / name}, ranks)
        return column(tmp_path / name, "loss")[0]

    once = first_loss("once", 2, **prior)
    made = {path.name: path.read_bytes() for path in classes.iterdir()}
    assert len(set(made.values())) == 4
    thrice = first_loss("thrice", 1, **prior, prior_loss_weight=3, precompute="on")
    without = first_loss("without", 1)
    assert once > without
    assert thrice - without == pytest.approx(3 * (once - without), rel=1e-4)
    assert {path.name: path.read_bytes() for path in classes.iterdir()} == made
