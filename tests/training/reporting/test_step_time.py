"""The parts of an update's time, and the naming of a slow rank. Delays are planted, so no test asserts a speed."""

import socket
import time

import numpy as np
import pytest

from shardtrain.cli import main
from shardtrain.data import batches
from shardtrain.training.reporting import slow_ranks
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.reporting.slow_ranks import SlowRanks
from tests.support.faults import alter_losses, before_calls
from tests.support.runs import metrics, train

HOSTS = ["a", "a", "b", "b"]
DELAY = 1.0


def named_after(compute, data=None, **options):
    watch, ever = SlowRanks(HOSTS[: compute.shape[1]], **{"on_cpu": False, **options}), {}
    for own_data, own_compute in zip(np.zeros_like(compute) if data is None else data, compute, strict=True):
        watch.observe(own_data.tolist(), own_compute.tolist())
        ever |= watch.named
    return ever, watch.named


def test_noise_bursts_and_tiny_lags_name_nobody():
    noisy = np.random.default_rng(0).lognormal(0, 0.3, (5000, 4))
    bursts = np.ones((500, 4))
    bursts[np.arange(500) % 100 < 25, 0] = 10
    for compute in (noisy, noisy[:, :2], bursts, np.tile([0.001, 0.004], (100, 1)), np.ones((100, 1))):
        assert named_after(compute) == ({}, {})


def test_slow_ranks_are_named_with_host_and_cause_until_they_recover():
    compute, data = np.random.default_rng(0).normal(1, 0.02, (60, 4)), np.zeros((60, 4))
    compute[:, 2] *= 1.3
    data[:45, 1] = 0.5
    ever, still = named_after(compute, data)
    assert ever[1].startswith("rank 1 on a is persistently slow at loading data")
    assert ever[2].startswith("rank 2 on b is persistently slow at computing")
    assert (sorted(ever), list(still)) == ([1, 2], [2])
    assert named_after(compute, on_cpu=True) == ({}, {})


def test_ranks_that_share_samples_are_named_together_and_not_for_waiting_on_rank_0():
    assert named_after(np.tile([1.0, 2, 1, 1], (60, 1)), context=2) == ({}, {})
    ever, _ = named_after(np.tile([1.0, 1, 2, 2], (60, 1)), context=2)
    assert sorted(ever) == [2, 3]
    assert "any of ranks 2 to 3" in ever[2]


def in_backward(loss, batch):
    if loss.requires_grad:
        loss.register_hook(lambda gradient: time.sleep(DELAY))
    return loss


FAULTS = {
    "backward": lambda: alter_losses(in_backward),
    "forward": lambda: alter_losses(lambda loss, batch: time.sleep(DELAY) or loss),
    "data": lambda: before_calls(batches.Collator, "__call__", lambda *_: time.sleep(DELAY)),
    "records": lambda: before_calls(Reporter, "log", lambda *_: time.sleep(DELAY)),
}


@pytest.mark.parametrize(
    ("fault", "rank", "strategy", "part", "cause"),
    [
        ("backward", 1, "full", "wait", "computing"),
        pytest.param("records", 0, "full", None, None, marks=pytest.mark.slow),
        pytest.param("forward", 1, "none", "wait", "computing", marks=pytest.mark.slow),
        pytest.param("forward", 0, "full", "compute", "computing", marks=pytest.mark.slow),
        pytest.param("data", 0, "full", "data", "loading data", marks=pytest.mark.slow),
        pytest.param("data", 1, "full", "wait", "loading data", marks=pytest.mark.slow),
    ],
)
def test_a_delay_lands_in_its_part_and_on_its_rank(job, capsys, fault, rank, strategy, part, cause):
    def plant(own_rank):
        slow_ranks._POINTS_TO_NAME, slow_ranks._LEAST_LAG_SECONDS, slow_ranks._SLOW_CPU = 2, DELAY / 2, 1
        slow_ranks._POINTS_FORGIVEN = 0
        if own_rank == rank:
            FAULTS[fault]()

    layout = {"sharding_strategy": strategy, "shard_frozen": "on" if strategy == "full" else "off"}
    output, rows = train({**job, **layout, "max_train_steps": 4}, before=plant), metrics(job["output_dir"])
    for row in rows:
        parts = [row[f"step_{name}_seconds"] for name in ("data", "compute", "wait")]
        assert min(parts) >= 0
        assert sum(parts) == pytest.approx(row["step_seconds"])
    assert output.count("persistently slow") == bool(cause)
    if cause:
        assert rows[2][f"step_{part}_seconds"] > DELAY / 2
        main(["status", str(job["output_dir"])])
        named = f"rank {rank} on {socket.gethostname()} is persistently slow at {cause}"
        assert named in output
        assert named in capsys.readouterr().out
