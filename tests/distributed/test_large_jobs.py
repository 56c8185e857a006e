"""What a job of many ranks cannot afford: a call of the channel in each update, or the usual limit on open files."""

import os
import resource
import subprocess
import sys
import time

import pytest

from shardtrain import ShardtrainError
from shardtrain.data import batches
from shardtrain.distributed.channel import Channel
from shardtrain.distributed.launch.open_files import allow_sockets_to
from shardtrain.distributed.world import join
from shardtrain.training.reporting.reporter import Reporter
from tests.support.faults import before_calls, before_updates, fail_at
from tests.support.ranks import on_ranks
from tests.support.runs import assert_identical, refused, stored


@pytest.mark.full
def test_updates_make_no_call_of_the_channel_until_one_ranks_data_fails(job, unbroken, tmp_path):
    def plant(rank):
        steps = [0]

        def note_call(count, channel, *arguments):
            if channel is join().channel:
                with (tmp_path / f"calls-{rank}").open("a") as file:
                    print(steps[-1], file=file)

        before_updates(steps.append)
        before_calls(Channel, "_count", note_call)
        if rank == 1:
            fail_at(batches.Collator, "__call__", 6)

    output = refused({**job, "max_train_steps": 9, "checkpointing_minutes": 60}, 2, before=plant)
    assert "all of its 5 updates are saved" in output
    assert "error: RuntimeError: a fault in __call__ (rank 1 on " in output
    assert_identical(stored(job["output_dir"] / "checkpoint-5"), stored(unbroken / "checkpoint-5"))
    for rank in range(2):
        # After the first update, the ranks agree on the memory for saving.
        assert set((tmp_path / f"calls-{rank}").read_text().split()) == {"0", "1", "5"}


@pytest.mark.full
def test_a_failure_of_one_rank_between_updates_is_saved_after_the_next(job, unbroken):
    settings = {**job, "max_train_steps": 6}
    output = refused(settings, 2, before=lambda rank: rank == 0 and fail_at(Reporter, "log", 2))
    assert "a fault in log" in output
    assert_identical(stored(job["output_dir"] / "checkpoint-3"), stored(unbroken / "checkpoint-3"))


@pytest.mark.slow
def test_a_rank_whose_data_stalls_is_named_and_not_one_that_waits_for_it(job):
    def plant(rank):
        before_calls(batches.Collator, "__call__", lambda count, *_: (rank, count) == (1, 3) and time.sleep(600))

    output = refused({**job, "timeout_seconds": 10}, 2, before=plant)
    assert "error: rank 1 on " in output
    assert "has made no progress" in output


def test_joining_raises_the_soft_limit_on_open_files_and_a_hopeless_hard_limit_is_refused():
    def work():
        # There is no room for a single socket.
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 2000))
        assert not join().channel.any(False)
        allow_sockets_to(512)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (2000, 2000)
        with pytest.raises(ShardtrainError, match="1024 ranks need more open files than the hard limit of 2000"):
            allow_sockets_to(1024)

    on_ranks(2, work)


@pytest.mark.full
def test_a_rank_raises_the_limit_of_the_launcher_that_hosts_the_store():
    rank = "from shardtrain.distributed.launch.open_files import allow_sockets_to; allow_sockets_to(512)"
    launcher = 'ulimit -Sn 1024; ulimit -Hn 8192; "$@"; ulimit -Sn'
    command = ["bash", "-c", launcher, "launcher", sys.executable, "-c", rank]
    for hosts_store, limit in ((True, 5120), (False, 1024)):
        env = {**os.environ, "TORCHELASTIC_USE_AGENT_STORE": str(hosts_store)}
        assert int(subprocess.check_output(command, env=env, timeout=60)) == limit
