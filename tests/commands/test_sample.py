import json
import os
import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from shardtrain.checkpoint.folder import locked
from shardtrain.cli import main
from shardtrain.distributed import device as devices
from shardtrain.export.writer import parse_size
from shardtrain.training.comparison.models import SampledModels
from shardtrain.utils.seeds import derive_seed
from tests.support import emulated_gpu
from tests.support.judging import write_dinov2
from tests.support.pairs import pair_settings, validation_settings
from tests.support.ranks import Job
from tests.support.runs import COMMON, train
from tests.support.tiers import full


def sample(*arguments, ranks=1, before=lambda: None, fails=False):
    def work():
        before()
        main(["sample", *map(str, arguments)])

    with Job(work, ranks) as job:
        assert all(bool(status) == fails for status in job.wait()), job.output
        return job.output


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def asking(data, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\n\n../a $(dog)\n")
    flags = ["--prompt_file", tmp_path / "prompts.txt", "--validation_image", data / "edges/1.png"]
    return [*flags, "--num_validation_images", 1, "--validation_inference_steps", 2, "--output_dir", tmp_path / "out"]


@pytest.mark.parametrize(("mode", "ranks"), [("auto", 1), full("sharded", 3)])
def test_pictures_equal_the_stock_pipelines_with_the_gathered_files(
    finished_run, run, data, asking, tmp_path, mode, ranks
):
    (run / "STOP").touch()
    (tmp_path / "out/001").mkdir(parents=True)
    (tmp_path / "out/001/contact-sheet.png").write_text("earlier")
    earlier, folder = contents(run) | contents(tmp_path / "out"), tmp_path / "out/002"
    with locked(run):
        output = sample(run, run / "checkpoint-2", *asking, "--validation_mode", mode, ranks=ranks)
    assert contents(run) | contents(tmp_path / "out/001") == earlier
    assert ("sharded over the ranks" in output) == (mode == "sharded")
    assert f"The sheet is {folder}/contact-sheet.png" in output

    sheet = np.asarray(Image.open(folder / "contact-sheet.png"))
    weights = {"base": finished_run["controlnet_model_name_or_path"]}
    for name in ("checkpoint-2", "checkpoint-4"):
        main(["gather", str(run / name)])
        weights[name] = run / name / "controlnet_ema"
    for column, (label, source) in enumerate(weights.items(), start=1):
        pipeline = diffusers.StableDiffusionControlNetPipeline.from_pretrained(
            finished_run["pretrained_model_name_or_path"], controlnet=diffusers.ControlNetModel.from_pretrained(source)
        )
        for row, prompt in enumerate(["a cat", "../a $(dog)"]):
            generator = torch.Generator().manual_seed(derive_seed(COMMON["seed"], "validation", row, 0))
            expected = pipeline(prompt, Image.open(data / "edges/1.png"), num_inference_steps=2, generator=generator)
            assert np.array_equal(Image.open(folder / label / f"prompt-{row}-image-0.png"), expected.images[0])
            cell = sheet[122 * row + 20 :, 320 * column + 6 :][:96:6, :96:6]
            assert np.array_equal(cell, expected.images[0])


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "method", "own", "ranks"),
    [
        ("sdxl", "lora", {}, 2),
        ("sd", "textual_inversion", {}, 1),
        ("flux", "full", {}, 2),
        ("sd", "full", {"mixed_precision": "bf16"}, 2),
        ("flux_concat", "lora", {}, 2),
        ("sdxl_union", "controlnet", {}, 1),
        ("wan_vace", "lora", {"validation_metrics": "jpeg_size"}, 1),
        ("qwen_image", "controlnet", {}, 2),
        (
            "sd",
            "lora",
            {"algorithm": "dmd2", "critic_updates": 1, "train_text_encoder": None, "text_encoder_lr": None},
            1,
        ),
        ("sd", "ip_adapter", {}, 1),
    ],
)
def test_samples_equal_those_of_the_stock_pipeline_on_the_runs_result(family, method, own, ranks, base, data, tmp_path):
    settings = pair_settings(family, method, base, data) | validation_settings(family, method, data) | own
    settings |= {"output_dir": tmp_path / "run", "max_train_steps": 2, "validate_at_start": True}
    train(settings | {"sharding_strategy": "none", "shard_frozen": "off"}, 1)
    mode = "sharded" if ranks > 1 else "auto"
    no_data = ("--train_data_dir", tmp_path / "gone")
    sample(tmp_path / "run", "--output_dir", tmp_path / "out", "--validation_mode", mode, *no_data, ranks=ranks)
    made = []
    for label, step in (("base", 0), ("checkpoint-2", 2)):
        (path,) = (tmp_path / "out/001" / label).glob("prompt-0-image-0.*")
        made.append(path.read_bytes())
        assert made[-1] == (tmp_path / f"run/validation/step-{step}" / path.name).read_bytes()
    assert made[0] != made[1]


@pytest.mark.full
def test_a_checkpoint_that_rotation_takes_is_left_out_and_two_runs_are_told_apart(run, asking, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")

    def rotate_after_loading():
        def load(models, beside, load=SampledModels.load):
            loaded = load(models, beside)
            shutil.rmtree(run / "checkpoint-1", ignore_errors=True)
            return loaded

        SampledModels.load = load

    output = sample(run / "checkpoint-1", run, other, *asking, "--no_base", ranks=2, before=rotate_after_loading)
    assert "checkpoint-1 has gone" in output
    columns = json.loads((tmp_path / "out/001/samples.json").read_text())["columns"]
    assert {label: column["checkpoint"] for label, column in columns.items()} == {
        "run-checkpoint-4": str(run / "checkpoint-4"),
        "other-checkpoint-4": str(other / "checkpoint-4"),
    }


@pytest.mark.full
def test_models_that_a_device_cannot_hold_are_sharded_unasked(run, asking):
    def sized(device_bytes):
        def pretend():
            devices.memory_bytes = lambda *arguments: device_bytes

        return sample(run, *asking, "--no_base", ranks=2, before=pretend)

    roomy = sized(8 << 20)
    needed = parse_size(re.search(r"whole on each rank: about (\d+ \w+) of", roomy)[1].replace(" ", ""))
    assert "sharded over the ranks" in sized(needed)


@pytest.mark.full
def test_a_checkpoint_of_the_first_release_is_sampled_on_the_emulated_gpu(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/5803ed6", tmp_path / "old")
    flags = [
        "--pretrained_model_name_or_path",
        "base",
        "--validation_prompt",
        "a cat",
        "--validation_inference_steps",
        2,
    ]
    flags += ["--validation_metrics", "similarity", "--metric_model", write_dinov2(tmp_path / "dinov2")]
    arguments = [tmp_path / "old/lora", *flags, "--output_dir", tmp_path / "out"]

    def in_the_release():
        os.chdir(tmp_path / "old")

    sample(*arguments, before=in_the_release)
    sample(*arguments, "--cpu_offload", ranks=2, before=lambda: (in_the_release(), emulated_gpu.install()))
    plain, emulated = (json.loads((tmp_path / f"out/00{n}/samples.json").read_text())["columns"] for n in (1, 2))
    for label in ("base", "checkpoint-2"):
        assert emulated[label]["scores"]["similarity"] == pytest.approx(plain[label]["scores"]["similarity"], abs=1e-3)


@pytest.mark.full
def test_mistakes_are_named(run, base, asking, tmp_path):
    assert "has no best checkpoint" in sample(run / "best", *asking, fails=True)
    assert "pass --validation_prompt or --prompt_file" in sample(run, "--output_dir", tmp_path / "out", fails=True)
    assert "unknown argument" in sample(run, "--learning_rate", 1, fails=True)
    assert not (tmp_path / "out").exists()
    with (run / "checkpoint-4/shards/ema-00000.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"torn")
    assert "does not match its checksum" in sample(run, *asking, "--no_base", fails=True)
