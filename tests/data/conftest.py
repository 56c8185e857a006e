import pytest

from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import load_dataset
from shardtrain.data.samples import Needs
from shardtrain.data.workers import Workers
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.stop import StopRequest
from shardtrain.runtime.world import join, leave


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    world = join()
    yield Workers(world, StopRequest(world.channel, tmp_path_factory.mktemp("stop") / "STOP"))
    leave()


@pytest.fixture
def load(workers):
    """`load(folder, **settings)` is the data set as a ControlNet run sees it, unless `pairs` is off."""

    def loaded(source=None, *, pairs=True, captions=None, **settings):
        settings = {"seed": 0, "resolution": 16, "train_data_dir": source, **settings}
        config = TrainConfig(**{k: str(v) if hasattr(v, "is_dir") else v for k, v in settings.items()})
        return load_dataset(config, Needs(conditioning=pairs, captions=captions), workers)

    return loaded


@pytest.fixture
def refusal(load):
    """Like `load`, but it must fail, and gives the message."""

    def message(*source, **settings):
        with pytest.raises(ShardtrainError) as caught:
            load(*source, **settings)
        return str(caught.value)

    return message
