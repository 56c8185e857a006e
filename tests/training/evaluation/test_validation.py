import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from shardtrain.cli import main
from shardtrain.training.models import ModelSet
from shardtrain.utils.seeds import derive_seed
from tests.support.faults import before_updates, poll_stop_file_always
from tests.support.pairs import pair_settings, validation_settings
from tests.support.runs import COMMON, assert_identical, column, start, stored, train
from tests.support.tiers import full


@pytest.mark.parametrize(
    ("mode", "strategy", "ranks", "prompts"),
    [full("summon", "full", 2, 3), full("sharded", "grad_op", 3, 1), ("sharded", "full", 2, 3)],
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
        others = ["contact-sheet.png", "validation.json", *(name.replace("image", "condition") for name in names)]
        assert {path.name for path in folder.iterdir()} == {*names, *others}
        pipeline = diffusers.StableDiffusionControlNetPipeline.from_pretrained(
            job["pretrained_model_name_or_path"], controlnet=diffusers.ControlNetModel.from_pretrained(weights)
        )
        for index, (text, name) in enumerate(zip(texts, names, strict=True)):
            generator = torch.Generator().manual_seed(derive_seed(COMMON["seed"], "validation", index, 0))
            expected = pipeline(text, Image.open(edges), num_inference_steps=2, generator=generator).images[0]
            assert np.array_equal(np.asarray(Image.open(folder / name)), np.asarray(expected))


@pytest.mark.full
def test_a_validation_that_a_stop_came_before_runs_on_the_resume_and_only_once(job, data):
    run, settings = job["output_dir"], {**job, **validation_settings("sd", "controlnet", data), "max_train_steps": 5}

    def stop_in_the_second_update(rank):
        poll_stop_file_always()
        before_updates(lambda step: step == 2 and (run / "STOP").touch())

    with start(settings, before=stop_in_the_second_update) as stopped:
        stopped.wait()
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-2"]
    sheet = run / "validation/step-2/contact-sheet.png"
    assert not sheet.exists()
    (run / "STOP").unlink(missing_ok=True)
    train({**settings, "resume_from_checkpoint": "latest"})
    written = sheet.stat().st_mtime_ns
    shutil.rmtree(run / "checkpoint-5")
    train({**settings, "resume_from_checkpoint": "latest"})
    assert sheet.stat().st_mtime_ns == written


@pytest.mark.parametrize("family", ["sdxl", full("flux2_edit"), full("qwen_image_edit_plus"), full("wan_i2v")])
def test_a_frozen_text_encoder_is_loaded_once_and_never_beside_the_denoiser(family, base, data, tmp_path):
    def watch(rank):
        def reporting(models, names, load=ModelSet.load):
            if new := set(names := list(names)) - models.loaded.keys():
                print(f"\nloading {sorted(new)} beside {sorted(models.loaded)}")
            load(models, names)

        ModelSet.load = reporting

    settings = pair_settings(family, "lora", base, data) | validation_settings(family, "lora", data)
    settings |= {"train_text_encoder": None, "text_encoder_lr": None, "precompute": "on", "output_dir": tmp_path}
    lines = re.findall("loading .*", train(settings | {"validation_steps": 1}, 1, before=watch))
    assert [line for line in lines if "text_encoder" in line and re.search("unet|transformer", line)] == []
    assert sum("'text_encoder'" in line.partition("beside")[0] for line in lines) == 1
    assert len(list(tmp_path.glob("validation/*/contact-sheet.png"))) == 3
