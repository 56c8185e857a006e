"""A base model in the single-file layout of the original Stable Diffusion releases."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.runs import assert_identical, refused, stored, train
from tests.support.single_files import write_single_file


@pytest.mark.full
def test_it_is_converted_once_and_trains_like_the_folder(job, base, tmp_path):
    path = tmp_path / "model.safetensors"
    write_single_file(diffusers.DiffusionPipeline.from_pretrained(base("sd")), path)
    single = {**job, "pretrained_model_name_or_path": path, "single_file_config": base("sd"), "max_train_steps": 1}
    assert train(single).count("Converting") == 1
    assert "Converting" not in train({**single, "overwrite_output_dir": True})
    train({**job, "max_train_steps": 1, "output_dir": tmp_path / "folder"})
    assert_identical(stored(job["output_dir"] / "checkpoint-1"), stored(tmp_path / "folder/checkpoint-1"))

    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | {"v_pred": torch.empty(0)}, path)
    assert "predicts v_prediction" in train({**single, "overwrite_output_dir": True}, ranks=1)

    path.write_bytes(b"not a model")
    assert f"error: {path}" in refused(single)
