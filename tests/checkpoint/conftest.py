import shutil

import pytest

from tests.support.runs import train


@pytest.fixture(scope="session")
def finished_run(base, data, start_controlnet, tmp_path_factory):
    """Four updates of six samples on two ranks, each one saved. Do not change it."""
    settings = {
        "pretrained_model_name_or_path": base("sd"),
        "controlnet_model_name_or_path": start_controlnet,
        "train_data_dir": data,
        "output_dir": tmp_path_factory.mktemp("finished"),
        "train_batch_size": 1,
        "gradient_accumulation_steps": 3,
        "max_train_steps": 4,
        "checkpointing_steps": 1,
        "lr_scheduler": "cosine",
        "lr_warmup_steps": 1,
        "use_ema": True,
        "ema_max_decay": 0.99,
    }
    train(settings)
    return settings


@pytest.fixture
def run(finished_run, tmp_path):
    """A copy of that run's folder."""
    return shutil.copytree(finished_run["output_dir"], tmp_path / "run")
