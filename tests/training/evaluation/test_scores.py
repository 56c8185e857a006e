import io
import json
import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from shardtrain.checkpoint.folder import best_of, checkpoints_in, locate
from shardtrain.cli import main
from shardtrain.data.sampling.order import permutation
from shardtrain.training.evaluation.record import Record, validation_folders
from shardtrain.utils.seeds import derive_seed
from tests.support.judging import features_of, plain_kid, scripted, write_dinov2
from tests.support.ranks import Job, on_ranks
from tests.support.reference import draw, images
from tests.support.runs import COMMON, assert_identical, metrics, refused, stored, train
from tests.test_docs import blocks

METRICS = ["kid", "similarity", "control", "jpeg_size", "colourfulness"]
HELD_OUT = sorted(map(permutation(7, derive_seed(COMMON["seed"], "held out")), range(3)))


@pytest.fixture(scope="module")
def scored(base, data, start_controlnet, tmp_path_factory):
    """A run of two updates on two ranks, with the manual's metric and all of the built-in kinds."""
    folder = tmp_path_factory.mktemp("scored")
    (example,) = (block for block in blocks("plugins.md", "python") if "(Metric)" in block)
    (folder / "colours.py").write_text(example)
    settings = {
        "pretrained_model_name_or_path": base("sd"),
        "controlnet_model_name_or_path": start_controlnet,
        "conditioning_transform": "gray",
        "train_data_dir": data,
        "output_dir": folder / "run",
        "plugin": folder / "colours.py",
        "max_train_steps": 2,
        "validation_prompt": "a <b>cat</b>",
        "validation_image": data / "images/0.png",
        "num_validation_images": 3,
        "validation_inference_steps": 2,
        "validation_samples": 3,
        "validate_at_start": True,
        "validation_metrics": METRICS,
        "metric_model": write_dinov2(folder / "dinov2"),
        "keep_best": "denoising_loss",
    }
    train(settings)
    return settings


def records(run):
    return {step: Record.read(folder) for step, folder in validation_folders(run).items()}


def values(record):
    return {name: score.value for name, score in record.scores.items()} | record.loss_by_noise


@pytest.mark.parametrize("step", [0, 2])
def test_each_score_is_that_of_the_written_samples(scored, data, step):
    folder = scored["output_dir"] / f"validation/step-{step}"
    record = Record.read(folder)
    (case,) = record.cases
    samples, condition = [Image.open(folder / name) for name in case.samples], Image.open(folder / case.conditions[0])
    pictures = [Image.open(data / f"images/{row}.png") for row in range(7)]
    made, real = (features_of(each, scored["metric_model"]) for each in (samples, pictures))
    trained = [row for row in range(7) if row not in HELD_OUT]
    cosines = torch.cosine_similarity(torch.tensor(made)[:, None], torch.tensor(real[trained]), dim=-1).numpy()

    def softened(picture):
        return np.ravel(picture.convert("L").filter(ImageFilter.GaussianBlur(1)))

    def kilobytes(picture):
        picture.save(file := io.BytesIO(), "JPEG", quality=95)
        return file.tell() / 1000

    each = {
        "similarity": cosines.mean(axis=1),
        "similarity_closest": cosines.max(axis=1),
        "control": [np.corrcoef(softened(sample), softened(pictures[0]))[0, 1] for sample in samples],
        "jpeg_size": [-kilobytes(sample) for sample in samples],
        "colourfulness": [np.asarray(sample.convert("HSV"))[..., 1].mean() / 255 for sample in samples],
    }
    for name, numbers in each.items():
        score = record.scores[name]
        assert (score.value, score.error) == pytest.approx(
            (np.mean(numbers), np.std(numbers, ddof=1) / 3**0.5), rel=1e-3
        )
    assert record.scores["kid"].value == pytest.approx(plain_kid(made, real[HELD_OUT]), rel=1e-3)
    assert [record.scores[name].higher_is_better for name in METRICS] == [False, True, True, True, True]
    assert case.prompt == "a <b>cat</b>"
    assert np.array_equal(condition.convert("L"), pictures[0].convert("L"))
    for name, row in zip(case.matches["similarity"], cosines.argmax(axis=1), strict=True):
        assert np.array_equal(Image.open(folder / name), pictures[trained[row]])

    logged = {
        name: value for row in metrics(scored["output_dir"]) if row["step"] == step for name, value in row.items()
    }
    assert (logged["validation_kid"], logged["validation_kid_error"]) == (
        record.scores["kid"].value,
        record.scores["kid"].error,
    )
    assert logged["validation_loss"] == logged["validation_denoising_loss"] == record.scores["denoising_loss"].value
    assert logged["validation_denoising_loss_at_80"] == record.loss_by_noise["80"]


@pytest.mark.full
def test_scores_are_the_same_on_one_rank_and_scoring_leaves_training_alone(scored, tmp_path):
    whole = {"sharding_strategy": "none", "shard_frozen": "off", "train_batch_size": 4}
    train(scored | whole | {"output_dir": tmp_path / "one"}, ranks=1)
    for step, record in records(scored["output_dir"]).items():
        assert values(records(tmp_path / "one")[step]) == pytest.approx(values(record), rel=2e-2 if step else 1e-5)
    unscored = {"validation_metrics": None, "metric_model": None, "validate_at_start": None, "keep_best": None}
    train(scored | unscored | {"output_dir": tmp_path / "plain"})
    assert_identical(stored(tmp_path / "plain/checkpoint-2"), stored(scored["output_dir"] / "checkpoint-2"))


@pytest.mark.full
def test_sample_gives_the_scores_that_training_did_on_another_layout(scored, tmp_path):
    arguments = ["sample", str(scored["output_dir"] / "best"), "--output_dir", str(tmp_path), "--validation_metrics"]
    arguments += [*METRICS, "--plugin", str(scored["plugin"]), "--validation_mode", "sharded"]
    on_ranks(3, lambda: main(arguments))
    columns = json.loads((tmp_path / "001/samples.json").read_text())["columns"]
    for label, step in (("base", 0), ("checkpoint-2", 2)):
        expected = records(scored["output_dir"])[step].scores
        found = {name: score["value"] for name, score in columns[label]["scores"].items()}
        assert found == pytest.approx({name: expected[name].value for name in [*METRICS, "similarity_closest"]})


@pytest.mark.full
def test_the_denoising_loss_leaves_out_a_plugins_term_and_equals_a_plain_pass_at_each_level(base, data, tmp_path):
    (tmp_path / "edges.py").write_text(blocks("plugins.md", "python")[0])
    settings = {"pretrained_model_name_or_path": base("sd"), "train_data_dir": data, "output_dir": tmp_path / "out"}
    settings |= {"plugin": tmp_path / "edges.py", "method": "lora_with_edges", "max_train_steps": 1}
    train(settings | {"validation_samples": 3, "validate_at_start": True})
    found = values(records(tmp_path / "out")[0])
    assert found["validation_edge_loss"] > 0.01
    assert found["validation_loss"] == pytest.approx(found["denoising_loss"] + found["validation_edge_loss"])

    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(base("sd"))
    scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config)
    seeds = [derive_seed(COMMON["seed"], "held out", row) for row in HELD_OUT]
    with torch.no_grad():
        encoded = pipeline.vae.encode(2 * images(data / f"images/{row}.png" for row in HELD_OUT) - 1).latent_dist
        shape = encoded.mean.shape[1:]
        clean = (
            encoded.mean + encoded.std * draw(seeds, "latent", torch.randn, shape)
        ) * pipeline.vae.config.scaling_factor
        text = pipeline.encode_prompt([f"picture {'abcdefg'[row]}" for row in HELD_OUT], "cpu", 1, False)[0]
        noise = draw(seeds, "noise", torch.randn, shape)
        for level in (20, 40, 60, 80):
            timestep = torch.tensor(10 * level - 1)
            prediction = pipeline.unet(scheduler.add_noise(clean, noise, timestep), timestep, text).sample
            assert found[str(level)] == pytest.approx((prediction - noise).square().mean().item(), rel=1e-4)


@pytest.fixture
def keeping(base, data, tmp_path):
    settings = {"pretrained_model_name_or_path": base("unconditional"), "method": "full", "train_data_dir": data}
    settings |= {"output_dir": tmp_path / "out", "validation_steps": 1, "validation_inference_steps": 1}
    return settings | {
        "num_validation_images": 1,
        "validation_metrics": "scripted",
        "keep_best": "scripted",
        "checkpoints_total_limit": 1,
    }


def test_the_best_is_saved_out_of_turn_and_outlives_rotation_and_resumes(keeping):
    run, before = keeping["output_dir"], scripted([0, 5, 3, 4, 3, 6, 2, 9], higher=False)
    output = train(keeping | {"max_train_steps": 3, "validate_at_start": True}, 1, before=before)
    assert "By scripted, checkpoint-2 is better than this result" in output
    assert list(checkpoints_in(run)) == [2, 3]
    again = keeping | {"resume_from_checkpoint": "latest", "checkpointing_steps": 1}
    train(again | {"max_train_steps": 5, "train_batch_size": 1}, 2, before=before)
    assert list(checkpoints_in(run)) == [2, 5]
    assert (locate(run / "best"), best_of(run).score.value) == (run / "checkpoint-2", 3)
    train(again | {"max_train_steps": 7}, 1, before=before)
    assert list(checkpoints_in(run)) == [6, 7]
    main(["gather", str(run / "best")])
    assert (run / "checkpoint-6/unet/config.json").exists()


@pytest.mark.full
def test_going_back_to_the_best_loses_no_later_sample(keeping, tmp_path):
    run, before = keeping["output_dir"], scripted([0, 1, 3, 4], higher=False)
    train(keeping | {"max_train_steps": 3}, 1, before=before)
    made = {path.name: path.read_bytes() for path in (run / "validation/step-3").iterdir()}
    train(keeping | {"max_train_steps": 2, "resume_from_checkpoint": run / "best"}, 1, before=before)
    assert {path.name: path.read_bytes() for path in (run / "set-aside/validation/step-3").iterdir()} == made
    assert sorted(path.name for path in (run / "validation").iterdir()) == ["step-1", "step-2"]
    assert "has no EMA" in refused_sample(run, tmp_path)


def refused_sample(run, folder):
    with Job(lambda: main(["sample", str(run), "--use_ema", "--output_dir", str(folder / "samples")]), 1) as job:
        assert 0 not in job.wait(), job.output
        return job.output


@pytest.mark.full
def test_a_higher_score_wins_and_one_on_another_basis_is_not_compared(keeping):
    run, before = keeping["output_dir"], scripted([0, 5, 8, 4, 1, 2, 0], higher=True)
    train(keeping | {"max_train_steps": 3}, before=before)
    assert best_of(run).path.name == "checkpoint-2"
    changed = {"resume_from_checkpoint": "latest", "max_train_steps": 6, "validation_inference_steps": 2}
    assert "checkpoint-2 was scored in another way" in train(keeping | changed, before=before)
    assert (list(checkpoints_in(run)), best_of(run).path.name) == ([2, 5, 6], "checkpoint-5")

    train(keeping | {"resume_from_checkpoint": "checkpoint-2", "max_train_steps": 3}, before=before)
    assert (list(records(run)), best_of(run).path.name) == ([1, 2, 3], "checkpoint-2")
    shutil.rmtree(run / "checkpoint-3")
    train(keeping | {"overwrite_output_dir": True, "max_train_steps": 1}, before=before)
    assert (list(records(run)), list(checkpoints_in(run)), best_of(run).score.value) == ([1], [1], 5)


@pytest.mark.full
def test_a_held_out_loss_is_compared_across_learning_rates_but_not_across_weightings(keeping):
    run = keeping["output_dir"]
    keeping |= {"validation_metrics": None, "keep_best": "validation_loss", "validation_samples": 2}
    train(keeping | {"max_train_steps": 1}, 1)
    keeping |= {"resume_from_checkpoint": "latest", "learning_rate": 1e-5}
    assert "scored in another way" not in train(keeping | {"max_train_steps": 2}, 1)
    earlier = best_of(run)
    # This weighting shrinks the loss of the same weights.
    assert "scored in another way" in train(keeping | {"max_train_steps": 3, "snr_gamma": 0.01}, 1)
    assert best_of(run).score.beats(earlier.score)
    assert earlier.path.is_dir()


@pytest.mark.full
@pytest.mark.parametrize(("value", "cause"), [(float("nan"), "nan is not finite"), (None, "TypeError")])
def test_a_metric_that_fails_is_named_and_loses_no_update(keeping, value, cause):
    output = refused(keeping, 2, before=scripted([0, 1, value, 1], higher=True))
    assert "--validation_metrics scripted failed" in output
    assert cause in output
    assert list(checkpoints_in(keeping["output_dir"])) == [1, 2]


@pytest.mark.full
def test_a_metrics_model_counts_in_the_runs_memory(keeping):
    heavy = scripted([0, 1], higher=True, memory=3 << 30)
    automatic = {"sharding_strategy": "auto", "shard_frozen": "auto", "max_train_steps": 1}
    assert re.search(r"about 3\.0\d GiB of", train(keeping | automatic, 1, before=heavy))
