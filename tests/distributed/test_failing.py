"""Whatever befalls one rank ends them all, with the rank, host and cause printed once. No launcher helps here."""

import os
import signal
import socket
import time
from datetime import timedelta

import psutil
import pytest

from shardtrain.data import batches
from shardtrain.distributed.launch.rendezvous import meet
from shardtrain.distributed.world import join
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import note_progress
from tests.support.faults import before_calls, before_updates, excuse_start_up, open_gate, pause, waiting
from tests.support.ranks import Job, on_ranks
from tests.support.runs import refused, start, stored
from tests.support.tiers import full

HOST = socket.gethostname()
TIMEOUT = 5


def at_second_update(culprit, fault):
    def plant(rank):
        excuse_start_up()
        before_updates(lambda step: (rank, step) == (culprit, 2) and fault())

    return plant


def errors(output):
    return [line[line.index("error: ") :] for line in output.splitlines() if "error: " in line]


@pytest.mark.parametrize("culprit", [full(0), 1])
def test_an_exception_on_one_rank_is_printed_once_and_the_save_in_flight_completes(job, culprit):
    output = refused({**job, "checkpointing_steps": 1}, 2, before=at_second_update(culprit, lambda: 1 / 0))
    assert errors(output) == [f"error: ZeroDivisionError: division by zero (rank {culprit} on {HOST})"]
    assert output.count("Traceback") == 1
    assert stored(job["output_dir"] / "checkpoint-1")


@pytest.mark.parametrize("culprit", [full(0), 1])
def test_a_killed_rank_is_named_and_its_loader_workers_go_too(job, gate, culprit):
    with start({**job, "dataloader_num_workers": 1}, before=at_second_update(culprit, lambda: pause(gate))) as running:
        running.wait_until(lambda: waiting(gate))
        victim = psutil.Process(waiting(gate)[culprit])
        (worker,) = victim.children()
        victim.kill()
        assert running.wait()[1 - culprit] == 1
        (error,) = errors(running.output)
    assert error.startswith(f"error: lost rank {culprit} on {HOST}: ")
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


@pytest.mark.full
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_frozen_rank_is_named(job, culprit):
    """As with a lost node, its sockets stay open and nothing comes. Rank 0 takes the store with it."""
    freeze = at_second_update(culprit, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    with start({**job, "timeout_seconds": TIMEOUT}, before=freeze) as running:
        survivor = running.processes[1 - culprit]
        survivor.join(120)
        assert survivor.exitcode == 1
        (error,) = errors(running.output)
    assert error.startswith(f"error: lost rank {culprit} on {HOST}: ")


def test_a_stalled_rank_dumps_its_stack(job):
    def read_from_a_dead_disk():
        time.sleep(600)

    output = refused({**job, "timeout_seconds": TIMEOUT}, 2, before=at_second_update(1, read_from_a_dead_disk))
    assert f"error: rank 1 on {HOST} has made no progress for {TIMEOUT} s" in output
    assert "in read_from_a_dead_disk" in output.partition(f"Stack of rank 1 on {HOST}")[2]


@pytest.mark.full
def test_a_stalled_loader_worker_is_a_stall(job):
    def plant(rank):
        excuse_start_up()
        before_calls(batches.Collator, "__call__", lambda count, *_: count == 2 and time.sleep(600))

    output = refused({**job, "timeout_seconds": TIMEOUT, "dataloader_num_workers": 1}, before=plant)
    assert "has made no progress" in output
    assert "dataloader.py" in output


@pytest.mark.full
def test_waiting_for_a_rank_that_works_is_no_stall():
    def one_piece():
        time.sleep(0.3)
        note_progress()

    def work():
        for _ in range(20):
            one_piece()
        return "done"

    assert on_ranks(2, lambda: join(timeout_seconds=3).channel.on_main(work)) == ["done", "done"]


@pytest.mark.full
def test_a_job_survives_being_suspended_for_longer_than_the_timeout(gate):
    def work():
        channel = join(timeout_seconds=3).channel
        channel.on_main(gate.with_name("joined").touch)
        while not channel.any((gate / "open").exists()):
            pass
        return "done"

    with Job(work, 2) as running:
        running.wait_until(gate.with_name("joined").exists)
        for number, seconds in ((signal.SIGSTOP, 4), (signal.SIGCONT, 1.5)):
            for process in running.processes:
                os.kill(process.pid, number)
            time.sleep(seconds)
        open_gate(gate)
        assert running.results() == ["done", "done"]


def test_a_rank_that_never_starts_is_reported():
    def work():
        with pytest.raises(ShardtrainError, match=r"the 2 ranks did not all meet at 127\.0\.0\.1:") as caught:
            meet(timedelta(seconds=1))
        return str(caught.value)

    assert "every node has started" in on_ranks(1, work, env={"WORLD_SIZE": 2})[0]
