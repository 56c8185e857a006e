"""The command lines in diffusers' READMEs for flux-control and instruct_pix2pix run, on tiny models and local data."""

import os
import shlex

import datasets
import pytest
import yaml

from shardtrain.cli import main
from tests.support.hub import TOKEN
from tests.support.models import noise_image
from tests.support.ranks import Job
from tests.support.runs import column
from tests.training.reporting.test_tracker_runs import offline  # noqa: F401
from tests.training.test_memory_options import UNCOMPILED

pytestmark = pytest.mark.full

# The pictures' columns and the text's, in raulc0399/open_pose_controlnet and in fusing/instructpix2pix-1000-samples.
POSES, EDITS = ("image", "conditioning_image", "text"), ("input_image", "edited_image", "edit_prompt")
_FLUX = """--mixed_precision=bf16 --gradient_accumulation_steps=4 --gradient_checkpointing --use_8bit_adam
    --report_to=wandb --offload --seed=0 --push_to_hub"""
_PIX2PIX = """--enable_xformers_memory_efficient_attention --random_flip --train_batch_size=4
    --gradient_accumulation_steps=4 --gradient_checkpointing --checkpointing_steps=5000 --checkpoints_total_limit=1
    --learning_rate=5e-05 --lr_warmup_steps=0 --conditioning_dropout_prob=0.05 --seed=42 --push_to_hub"""
_SD = f"{_PIX2PIX} --max_grad_norm=1 --mixed_precision=fp16"
_VALIDATED = "--validation_prompt='make it snowy' --report_to=wandb"
# The tiny model, the method, the data's columns, and the flags but for the model, the data, the size and the length.
LINES = {
    "flux-lora": (
        *("flux", "lora", POSES),
        f"""{_FLUX} --train_batch_size=1 --rank=64 --learning_rate=1e-4 --lr_scheduler=constant --lr_warmup_steps=0
        --validation_image=PICTURE --validation_prompt='a couple'""",
    ),
    "flux-full": (
        *("flux", "full", POSES),
        f"""{_FLUX} --train_batch_size=2 --dataloader_num_workers=4 --proportion_empty_prompts=0.2 --learning_rate=5e-5
        --adam_weight_decay=1e-4 --lr_scheduler=cosine --lr_warmup_steps=1000 --checkpointing_steps=1000
        --validation_steps=200 --validation_image PICTURE PICTURE --validation_prompt 'two friends' 'a person'""",
    ),
    "sd": ("sd", "full", EDITS, _SD),
    "sd-validated": ("sd", "full", EDITS, f"{_SD} {_VALIDATED} --val_image_url=PICTURE"),
    "sdxl": ("sdxl", "full", EDITS, _PIX2PIX),
    "sdxl-validated": ("sdxl", "full", EDITS, f"{_PIX2PIX} {_VALIDATED} --use_ema --val_image_url_or_path=PICTURE"),
    "sd-named-columns": (
        *("sd", "full", ("before", "after", "order")),
        f"{_SD} --original_image_column=before --edited_image_column=after --edit_prompt_column=order",
    ),
}


def write_table(folder, headers):
    first, second, text = headers
    table = {first: [*map(noise_image, range(5))], second: [*map(noise_image, range(5, 10))], text: ["an edit"] * 5}
    kinds = {first: datasets.Image(), second: datasets.Image(), text: datasets.Value("string")}
    datasets.Dataset.from_dict(table, datasets.Features(kinds)).to_parquet(folder / "train.parquet")
    return folder


@pytest.mark.parametrize(("model", "method", "headers", "line"), LINES.values(), ids=LINES)
def test_it_trains_validates_and_uploads(model, method, headers, line, base, data, hub, offline, tmp_path):  # noqa: F811
    (use_stand_in, uploaded), run = hub, tmp_path / "out"
    arguments = ["train", *shlex.split(line.replace("PICTURE", str(data / "edges/0.png")))]
    arguments += [f"--method={method}", "--concat_conditioning", f"--output_dir={run}"]
    arguments += [
        f"--pretrained_model_name_or_path={base(model)}",
        f"--dataset_name={write_table(tmp_path / 'table', headers)}",
    ]
    arguments += ["--resolution=16", "--max_train_steps=2", "--validation_inference_steps=2"]
    arguments += ["--max_sequence_length=8"] if model == "flux" else []

    def work():
        use_stand_in(int(os.environ["RANK"]))
        main(arguments)

    with Job(work, 1, env=offline | UNCOMPILED | {"HF_TOKEN": TOKEN}) as job:
        job.results(180)
    assert column(run, "step") == [1, 2]
    assert yaml.safe_load((run / "run.yaml").read_text())["concat_conditioning"]
    assert (run / "samples.png").exists() == ("PICTURE" in line)
    assert any(name.endswith(".safetensors") for name in uploaded)
