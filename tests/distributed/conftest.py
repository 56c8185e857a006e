import pytest

from tests.support.runs import train


@pytest.fixture(scope="session")
def unbroken(base, data, start_controlnet, tmp_path_factory):
    """The folder of an undisturbed run of `job` on two ranks, with a checkpoint at each of six steps."""
    run = tmp_path_factory.mktemp("unbroken")
    models = {"pretrained_model_name_or_path": base("sd"), "controlnet_model_name_or_path": start_controlnet}
    train({**models, "train_data_dir": data, "output_dir": run, "max_train_steps": 6, "checkpointing_steps": 1})
    return run


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"
