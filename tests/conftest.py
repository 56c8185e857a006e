import gc
import os
import shutil
import subprocess
from functools import cache

import pytest
from hypothesis import settings

from shardtrain.commands.libraries import quiet_libraries


def _every_gpu():
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    return ",".join(subprocess.check_output(query, text=True).split()) if shutil.which(query[0]) else ""


# Only the tests marked `gpu` use one, and they ask for it.
os.environ.setdefault("SHARDTRAIN_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", _every_gpu()))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A process that has asked the driver for its devices cannot hand CUDA to the ranks that it forks.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
quiet_libraries()

import torch  # noqa: E402

from shardtrain.distributed.faults.stop import StopRequest  # noqa: E402
from shardtrain.distributed.parallel_map import RankPool  # noqa: E402
from shardtrain.distributed.world import join, leave  # noqa: E402
from tests.support import models  # noqa: E402
from tests.support.hub import stand_in_hub  # noqa: E402
from tests.support.runs import train  # noqa: E402

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Unloading a model collects garbage, and walking the libraries' objects would take a third of a second each time.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["SHARDTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """`base("sdxl")` is the folder of a tiny pipeline. Do not change it."""

    @cache
    def saved(family):
        return models.write(family, tmp_path_factory.mktemp(family))

    return saved


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return models.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def start_controlnet(base, tmp_path_factory):
    """A ControlNet for `base("sd")` whose every layer gets a gradient."""
    folder = tmp_path_factory.mktemp("controlnet")
    torch.manual_seed(1)
    models.controlnet().save_pretrained(folder)
    return folder


@pytest.fixture
def job(base, data, start_controlnet, tmp_path):
    """The settings of the main job."""
    return {
        "pretrained_model_name_or_path": base("sd"),
        "controlnet_model_name_or_path": start_controlnet,
        "train_data_dir": data,
        "output_dir": tmp_path / "out",
    }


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


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    world = join()
    yield RankPool(world, StopRequest(world.channel, tmp_path_factory.mktemp("stop") / "STOP"))
    leave()


@pytest.fixture
def hub():
    with stand_in_hub() as served:
        yield served
