import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from shardtrain.cli import main
from shardtrain.utils.seeds import derive_seed
from tests.support.runs import COMMON, assert_identical, column, stored, train


@pytest.mark.parametrize(
    ("mode", "strategy", "ranks", "prompts"),
    [("summon", "full", 2, 3), ("sharded", "grad_op", 3, 1), ("sharded", "full", 2, 3)],
)
def test_images_equal_the_unsharded_pipelines_and_training_is_undisturbed(
    job, data, tmp_path, mode, strategy, ranks, prompts
):
    settings = {
        **job,
        "sharding_strategy": strategy,
        "use_ema": True,
        "checkpointing_steps": 2,
        "gradient_checkpointing": True,
    }
    texts, edges = ["cat", "../a $(dog)", "bird"][:prompts], data / "edges/1.png"
    validation = {
        "validation_prompt": texts,
        "validation_image": edges,
        "num_validation_images": 1,
        "validation_steps": 2,
        "validate_at_start": True,
        "validation_inference_steps": 2,
        "validation_mode": mode,
    }
    run, plain = job["output_dir"], tmp_path / "plain"
    train({**settings, **validation}, ranks)
    train({**settings, "output_dir": plain}, ranks)

    assert not (plain / "validation").exists()
    assert column(run, "loss") == column(plain, "loss")
    for step in (2, 3):
        assert_identical(stored(run / f"checkpoint-{step}"), stored(plain / f"checkpoint-{step}"))

    main(["gather", str(run / "checkpoint-2")])
    for step, weights in (
        (0, job["controlnet_model_name_or_path"]),
        (2, run / "checkpoint-2/controlnet_ema"),
        (3, run),
    ):
        folder = run / f"validation/step-{step}"
        names = [f"prompt-{index}-image-0.png" for index in range(prompts)]
        assert sorted(path.name for path in folder.iterdir()) == ["contact-sheet.png", *names]
        pipeline = diffusers.StableDiffusionControlNetPipeline.from_pretrained(
            job["pretrained_model_name_or_path"], controlnet=diffusers.ControlNetModel.from_pretrained(weights)
        )
        for index, (text, name) in enumerate(zip(texts, names, strict=True)):
            generator = torch.Generator().manual_seed(derive_seed(COMMON["seed"], "validation", index, 0))
            expected = pipeline(text, Image.open(edges), num_inference_steps=2, generator=generator).images[0]
            assert np.array_equal(np.asarray(Image.open(folder / name)), np.asarray(expected))
