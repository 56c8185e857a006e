"""What must hold for every family with every method."""

import re
import shutil
import textwrap
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from shardtrain.cli import main
from shardtrain.utils.seeds import derive_seed
from tests.support.pairs import WITH_LANGUAGE_MODELS, WORD, pair_settings, text_settings, validation_settings, with_slow
from tests.support.runs import COMMON, assert_identical, assert_same_training, column, stored, stored_group, train

STOCK_ARGUMENTS = {"flux": {"guidance_scale": 3.5}, "qwen_image": {"negative_prompt": " "}}


@pytest.fixture(scope="module", params=with_slow("qwen_image-full", "z_image-lora", "flux2-full", "flux2_klein-lora"))
def pair(request, base, data, tmp_path_factory):
    """An unbroken run on two ranks, or three, with an EMA, checkpointed activations and validation."""
    family, method = request.param
    run = tmp_path_factory.mktemp("pair")
    settings = {**pair_settings(family, method, base, data), "use_ema": True, "checkpointing_steps": 1}
    validation, ranks = validation_settings(family, method, data), 3 if family in WITH_LANGUAGE_MODELS else 2
    output = train({**settings, **validation, "output_dir": run, "gradient_checkpointing": True}, ranks)
    return SimpleNamespace(
        family=family, method=method, run=run, settings=settings, validation=validation, output=output, ranks=ranks
    )


def pixels(path):
    return np.asarray(Image.open(path), dtype=int)


def test_one_rank_equals_several(pair, tmp_path):
    """Also with nothing sharded, nothing recomputed, and precomputed encodings wherever they can be used."""
    alone = {
        "train_batch_size": 2 * pair.ranks,
        "sharding_strategy": "none",
        "shard_frozen": "off",
        "num_validation_images": 0,
    }
    precompute = "off" if pair.family == "unconditional" else "on"
    train(
        {
            **pair.settings,
            **alone,
            "precompute": precompute,
            "precompute_dir": tmp_path / "store",
            "output_dir": tmp_path,
        },
        ranks=1,
    )
    assert column(tmp_path, "loss") == pytest.approx(column(pair.run, "loss"), rel=1e-4)
    assert_same_training(
        stored_group(tmp_path / "checkpoint-3"),
        stored_group(pair.run / "checkpoint-3"),
        stored_group(pair.run / "checkpoint-1"),
    )


def test_resuming_is_bit_identical_and_sharded_validation_makes_the_same_images(pair, tmp_path):
    shutil.copytree(pair.run / "checkpoint-1", tmp_path / "checkpoint-1")
    resumed = {"resume_from_checkpoint": "latest", "recompute": "selective", "validation_mode": "sharded"}
    train({**pair.settings, **pair.validation, **resumed, "output_dir": tmp_path}, pair.ranks)
    assert_identical(stored(tmp_path / "checkpoint-3"), stored(pair.run / "checkpoint-3"))
    for step in (2, 3):
        image = f"validation/step-{step}/prompt-0-image-0.png"
        assert np.abs(pixels(tmp_path / image) - pixels(pair.run / image)).max() <= 1


def test_the_printed_snippet_loads_the_trained_model_in_stock_diffusers(pair, base, tmp_path):
    # A run of one more step validates, at step 3, the live model that the finished run exported.
    shutil.copytree(pair.run / "checkpoint-2", tmp_path / "checkpoint-2")
    longer = {"resume_from_checkpoint": "latest", "max_train_steps": 4, "validation_steps": 3}
    train({**pair.settings, **pair.validation, **longer, "output_dir": tmp_path}, ranks=1)
    live = pixels(tmp_path / "validation/step-3/prompt-0-image-0.png")

    namespace = {}
    exec(textwrap.dedent(re.search(r"loads with:\n\n((    .*\n)+)", pair.output)[1]), namespace)
    assert namespace["image"].size == (16, 16)
    assert np.abs(_generate(namespace["pipeline"], pair) - live).max() <= 1

    untrained = diffusers.DiffusionPipeline.from_pretrained(base(pair.family))
    if pair.method == "controlnet":
        assert np.abs(_generate(namespace["pipeline"], pair, controlnet_conditioning_scale=0.0) - live).max() > 1
    else:
        assert np.abs(_generate(untrained, pair) - live).max() > 1


def _generate(pipeline, pair, **arguments):
    if pair.family != "unconditional":
        prompt = pair.validation["validation_prompt"]
        # The base model lacks the new word, so it gets what the word started as.
        known = pair.method != "textual_inversion" or WORD in pipeline.tokenizer.get_vocab()
        arguments |= {"prompt": prompt if known else prompt.replace(WORD, "a a"), "width": 16, "height": 16}
    arguments = text_settings(pair.family) | STOCK_ARGUMENTS.get(pair.family, {}) | arguments
    if pair.method == "controlnet":
        name = "image" if pair.family in ("sd", "sdxl") else "control_image"
        arguments.setdefault("controlnet_conditioning_scale", 1.0)
        arguments[name] = Image.open(pair.validation["validation_image"])
    seed = derive_seed(COMMON["seed"], "validation", 0, 0)
    torch.manual_seed(seed)
    pipeline.set_progress_bar_config(disable=True)
    image = pipeline(**arguments, num_inference_steps=2, generator=torch.Generator().manual_seed(seed)).images[0]
    return np.asarray(image, dtype=int)


def test_gather_writes_what_the_run_left(pair, tmp_path):
    main(["gather", str(pair.run), "--output_dir", str(tmp_path), "--weights", "ema"])
    gathered = sorted(tmp_path.rglob("*.safetensors"))
    assert gathered
    for path in gathered:
        folder = path.parent.name.removesuffix("ema").rstrip("_") if pair.method == "full" else ""
        assert_identical(load_file(path), load_file(pair.run / folder / path.name))


def test_gather_assembles_a_pipeline_that_loads(pair, base, tmp_path, capsys):
    main(["gather", str(pair.run), "--output_dir", str(tmp_path), "--pipeline"])
    assert ("is the base model" in capsys.readouterr().err) == (pair.method in ("lora", "textual_inversion"))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert ("ControlNet" in type(pipeline).__name__) == (pair.method == "controlnet")
    if pair.family != "unconditional":
        weights = "vae/diffusion_pytorch_model.safetensors"
        assert (tmp_path / weights).read_bytes() == (base(pair.family) / weights).read_bytes()
