import logging

import pytest

from shardtrain.data.dataset import load_dataset
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log
from tests.support.fields import config_and_fields


@pytest.fixture
def load(pool):
    """`load(folder, **settings)` is the data set as a ControlNet run sees it, unless `pairs` is off."""

    def loaded(source=None, *, seed=0, **settings):
        config, fields = config_and_fields(train_data_dir=source, **settings)
        return load_dataset(config, fields, seed, pool, skip_bad=config.skip_bad_samples)

    return loaded


@pytest.fixture
def refusal(load):
    """Like `load`, but it must fail, and gives the message."""

    def message(*source, **settings):
        with pytest.raises(ShardtrainError) as caught:
            load(*source, **settings)
        return str(caught.value)

    return message


@pytest.fixture
def said(caplog, monkeypatch):
    """`said()` is what the user has been told since the last call."""
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)

    def text():
        messages = "\n".join(caplog.messages)
        caplog.clear()
        return messages

    return text
