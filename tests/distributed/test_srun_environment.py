import os

import pytest

from shardtrain.distributed.launch.launchers import adopt_slurm_environment

TASK = {
    "SLURM_JOB_ID": "4242",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "28",
    "SLURM_STEP_TASKS_PER_NODE": "8(x3),4",
    "SLURM_STEP_NODELIST": "gpu[03-05],big1",
    "SLURM_NODEID": "3",
    "SLURM_PROCID": "25",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def adopted(monkeypatch):
    def adopt(**changes):
        environment = {**TASK, **changes}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            adopt_slurm_environment()
        return {name: value for name, value in environment.items() if name not in TASK}

    return adopt


def test_a_task_becomes_a_rank(adopted):
    found = adopted()
    assert [found[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == ["25", "28", "1", "4"]


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-08,11],big1", "gpu03"), ("a,b[1-2]", "a"), ("r[1,3]n[07-09]", "r1n07")]
)
def test_the_first_node_hosts_the_store(adopted, nodes, first):
    assert adopted(SLURM_STEP_NODELIST=nodes)["MASTER_ADDR"] == first


def test_neighbouring_jobs_and_steps_get_different_ports(adopted):
    steps = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(900) for step in range(3)]
    ports = {int(adopted(**step)["MASTER_PORT"]) for step in steps}
    assert len(ports) == len(steps)
    assert max(ports) < 32768


def test_torchrun_and_the_user_win(adopted):
    assert adopted(RANK="0") == {"RANK": "0"}
    assert adopted(MASTER_PORT="1234")["MASTER_PORT"] == "1234"


def test_a_single_task_needs_no_rendezvous(adopted):
    assert adopted(SLURM_STEP_NUM_TASKS="1") == {}
