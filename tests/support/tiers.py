"""Parameters of a test that `make test` leaves out.

`full` ones run in `make test-all`, and `slow` ones in a target of their own.
"""

import pytest

from tests.support.pairs import ALL_PAIRS


def full(*values, **options):
    return pytest.param(*values, marks=pytest.mark.full, **options)


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def tiered(names, *, quick):
    """Return each name as a parameter, marked `full` unless it is in `quick`."""
    assert set(quick) <= set(names)
    return [name if name in quick else full(name) for name in names]


def tiered_cases(cases, *, quick):
    """Return each tuple in a dict as parameters under its name, marked `full` unless that is in `quick`."""
    assert set(quick) <= cases.keys()
    return [(pytest.param if name in quick else full)(*values, id=name) for name, values in cases.items()]


def tiered_pairs(*, quick=(), also=(), among=ALL_PAIRS):
    """Return each pair as a parameter named like "sd-lora": `full` if it is in `also`, and `slow` if in neither."""
    pairs = {"-".join(pair): pair for pair in among}
    assert {*quick, *also} <= pairs.keys()
    tiers = dict.fromkeys(also, full) | dict.fromkeys(quick, pytest.param)
    return [tiers.get(name, slow)(pair, id=name) for name, pair in pairs.items()]
