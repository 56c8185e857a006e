"""A request to stop, whoever gets it and whenever it comes, ends all ranks cleanly with nothing lost."""

import os
import signal
import time

import psutil
import pytest

from shardtrain.data.encodings.store import EncodingStore
from shardtrain.training.evaluation.sampling import Sampler
from shardtrain.training.setup import startup
from tests.support.faults import before_calls, before_updates, open_gate, pause, waiting
from tests.support.models import write_data
from tests.support.runs import assert_identical, column, start, stored, train
from tests.support.tiers import full


def pause_before_second_update(gate):
    def plant(rank):
        before_updates(lambda step: step == 2 and pause(gate))

    return plant


def signal_self():
    os.kill(os.getpid(), signal.SIGTERM)


def checkpoints(run):
    return sorted(path.name for path in run.glob("checkpoint-*"))


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, full(signal.SIGUSR1), full(signal.SIGINT)], ids=lambda number: number.name
)
def test_a_signal_to_one_rank_and_its_loader_workers_saves_the_update_in_flight(job, gate, unbroken, number):
    settings = {**job, "max_train_steps": 6, "dataloader_num_workers": 1}
    with start(settings, before=pause_before_second_update(gate)) as running:
        running.wait_until(lambda: len(waiting(gate)) == 2)
        workers = [worker for pid in waiting(gate).values() for worker in psutil.Process(pid).children()]
        assert len(workers) == 2
        os.killpg(waiting(gate)[1], number)
        open_gate(gate)
        running.results()
        assert "Stopped on request" in running.output
    assert not any(worker.is_running() for worker in workers)
    assert checkpoints(job["output_dir"]) == ["checkpoint-2"]
    assert_identical(stored(job["output_dir"] / "checkpoint-2"), stored(unbroken / "checkpoint-2"))


@pytest.mark.full
def test_a_stop_file_is_obeyed_and_deleted_and_the_run_continues_as_if_unbroken(job, unbroken):
    run = job["output_dir"]
    settings = {**job, "max_train_steps": 6, "resume_from_checkpoint": "latest"}

    def ask(step):
        if step == 2:
            (run / "STOP").touch()
            time.sleep(0.6)  # The file is polled twice a second.

    train(settings, before=lambda rank: rank == 0 and before_updates(ask))
    assert checkpoints(run) == ["checkpoint-2"]
    assert not (run / "STOP").exists()
    train(settings)
    assert column(run, "loss") == column(unbroken, "loss")
    assert_identical(stored(run / "checkpoint-6"), stored(unbroken / "checkpoint-6"))


@pytest.mark.full
def test_a_stop_in_the_last_update_leaves_the_result_to_the_next_start(job):
    settings = {**job, "max_train_steps": 1, "resume_from_checkpoint": "latest"}
    train(settings, before=lambda rank: before_updates(lambda step: signal_self()))
    assert not (job["output_dir"] / "config.json").exists()
    train(settings)
    assert (job["output_dir"] / "config.json").exists()
    assert column(job["output_dir"], "step") == [1]


def test_a_second_ctrl_c_quits_at_once(job, gate):
    with start(job, 1, before=pause_before_second_update(gate)) as running:
        running.wait_until(lambda: waiting(gate))
        os.kill(waiting(gate)[0], signal.SIGINT)
        running.wait_until(lambda: "Ctrl-C again" in running.output)
        time.sleep(1.1)
        os.kill(waiting(gate)[0], signal.SIGINT)
        assert running.wait() == [130]


def test_a_stop_during_start_up_trains_nothing_and_deletes_nothing(job):
    run = job["output_dir"]
    (run / "checkpoint-9").mkdir(parents=True)

    def plant(rank):
        before_calls(startup, "find_start", lambda *_: rank == 1 and signal_self())

    assert "Stopped on request" in train({**job, "overwrite_output_dir": True}, before=plant)
    assert column(run, "step") == []
    assert checkpoints(run) == ["checkpoint-9"]


@pytest.mark.full
def test_a_stop_during_precompute_keeps_what_is_encoded(job, tmp_path):
    settings = {**job, "precompute": "on", "precompute_dir": tmp_path / "store", "max_train_steps": 1}
    settings["train_data_dir"], encoded = write_data(tmp_path / "data", 19), tmp_path / "encoded"

    def note_images(stop):
        def note(count, store, key, encoding):
            if "mean" in encoding:
                with encoded.open("a") as file:
                    print(key, file=file)
                if stop:
                    signal_self()

        return lambda rank: before_calls(EncodingStore, "add", note)

    train(settings, before=note_images(stop=True))
    assert len(encoded.read_text().splitlines()) == 2, "one image on each rank"
    assert column(job["output_dir"], "step") == []
    train(settings, before=note_images(stop=False))
    keys = encoded.read_text().splitlines()
    assert len(keys) == len(set(keys)) == 19


@pytest.mark.full
@pytest.mark.parametrize("mode", ["summon", "sharded"])
def test_a_stop_during_validation_abandons_the_images_and_saves(job, data, unbroken, mode):
    validation = {"validation_prompt": "a cat", "validation_image": data / "edges/0.png", "validation_mode": mode}
    validation |= {"validation_steps": 2, "num_validation_images": 2, "validation_inference_steps": 2}

    def plant(rank):
        # In lockstep, one rank's request must reach the other in the middle of an image.
        if rank == 1 or mode == "summon":
            before_calls(Sampler, "_generate", lambda *_: signal_self())

    train({**job, **validation, "max_train_steps": 6}, before=plant)
    assert list(job["output_dir"].rglob("*.png")) == []
    assert_identical(stored(job["output_dir"] / "checkpoint-2"), stored(unbroken / "checkpoint-2"))
