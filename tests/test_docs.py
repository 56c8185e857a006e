"""The manual's code runs, and its generated page and links are current."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shardtrain.cli import main
from tests.support.ranks import free_port, on_ranks
from tests.support.videos import numbered_frames, write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_flag_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs/make_flags.py"))["page"]() == (ROOT / "docs/flags.md").read_text(), (
        "run make docs"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.full
def test_the_commands_that_open_the_readme_and_the_reference_pages_run(base, data, tmp_path):
    for name, target in {
        "BASE": base("sd"),
        "DATA": data,
        "edge.png": data / "edges/0.png",
        "launch": ROOT / "launch",
        "configs": ROOT / "configs",
    }.items():
        (tmp_path / name).symlink_to(target)
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PET_MASTER_PORT": str(free_port()),
    }
    first_run = blocks("../README.md", "sh")[1]
    checking, *afterwards = (blocks(f"{page}.md", "sh")[0] for page in ("data", "checkpoints", "exporting", "sharding"))
    for block in (checking, first_run, *afterwards):
        for line in block.replace("\\\n", "").splitlines():
            small = ["--resolution", "16"] if "BASE" in line else []
            small += ["--pretrained_model_name_or_path", str(base("qwen_image"))] if "qwen_image" in line else []
            result = subprocess.run(
                shlex.split(line) + small, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240
            )
            assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/checkpoint-1/controlnet/config.json").exists()
    assert len(list((tmp_path / "out/validation/step-1").glob("prompt-*-image-*.png"))) == 4
    assert "Recommended" in result.stdout


@pytest.mark.parametrize(
    ("number", "family", "result"),
    [
        (0, "flux", "flux-lora/pytorch_lora_weights.safetensors"),
        (1, "sdxl", "sdxl-controlnet/diffusion_pytorch_model.safetensors"),
        (2, "wan", "wan-lora/validation/step-1/prompt-0-image-0.mp4"),
        (3, "flux", "SHARED/model_index.json"),
    ],
)
def test_each_tasks_command_trains_a_tiny_model(number, family, result, base, data, tmp_path, monkeypatch):
    write_video(tmp_path / "CLIPS/a.mp4", numbered_frames(5))
    (tmp_path / "CLIPS/a.txt").write_text("a clip")
    places = {"configs": ROOT / "configs", "DATA": data, "PICTURES": data / "images", "PICTURE": data / "edges/0.png"}
    for name, target in places.items():
        (tmp_path / name).symlink_to(target)
    words = shlex.split(blocks("tasks.md", "sh")[number].replace("\\\n", ""))
    tiny = f"--pretrained_model_name_or_path {base(family)} --resolution 16 --bucket_list 16,16 --max_train_steps 1"
    tiny += " --dataloader_num_workers 0 --validation_inference_steps 1 --num_validation_images 1"
    tiny += {"flux": " --max_sequence_length 8", "wan": " --num_frames 5"}.get(family, "")
    arguments = ["train", *words[words.index("--config") :], *tiny.split()]
    monkeypatch.chdir(tmp_path)
    on_ranks(2 if words[0] == "sbatch" else 1, lambda: main(arguments))
    assert (tmp_path / result).is_file()


@pytest.mark.full
def test_the_custom_loop_runs_and_resumes(base, tmp_path):
    program, arguments = blocks("library.md", "python")[0], ["loop.py", str(base("sd")), str(tmp_path)]

    def work():
        sys.argv = arguments
        namespace = {}
        exec(program, namespace)
        return namespace["ema"].optimization_step

    assert on_ranks(2, work) == [3, 3]
    assert on_ranks(2, work) == [6, 6]
    assert all((tmp_path / name).exists() for name in ("sample.png", "unet/config.json", "state/unet_ema/config.json"))
