"""The samples that `check-data` looks at under --max_train_samples."""

import pytest

from shardtrain.commands.check_data import _report
from tests.data.colours import pictures, write
from tests.support.fields import config_and_fields, mixture_of


@pytest.mark.parametrize("seed", [None, 0])
def test_check_data_says_when_a_run_would_choose_other_samples(load, said, tmp_path, seed):
    settings = {"pairs": False, "default_caption": "a", "max_train_samples": 2}
    config, fields = config_and_fields(seed=seed, **settings)
    dataset = load(write(tmp_path / "data", pictures(conditioning=None)), **settings)
    _report(mixture_of(dataset, fields, config), config, tmp_path / "sheet.png")
    assert ("takes other samples" in said()) == (seed is None)
