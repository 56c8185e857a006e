"""The real torchrun and accelerate launch. Each start costs many seconds, so each test shows several things."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.faults import hooked_environment, open_gate, waiting
from tests.support.ranks import free_port
from tests.support.runs import assert_identical, assert_same_training, column, flags, stored, stored_group, train

TRAIN = Path(__file__).parents[2] / "launch/train.py"
TORCHRUN = "torch.distributed.run"


class Launchers:
    def __init__(self, folder):
        self._log = folder / "launchers.log"
        self._started = []

    def start(self, module, options, settings, env=None):
        command = [sys.executable, "-m", module, *options.split(), TRAIN, *flags(settings)]
        with self._log.open("a") as log:
            self._started.append(psutil.Popen(command, env={**os.environ, **(env or {})}, stdout=log, stderr=log))
        return self._started[-1]

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition, timeout=400):
        deadline = time.monotonic() + timeout
        while not condition():
            assert any(launcher.poll() is None for launcher in self._started) or condition(), self.output
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(0.1)

    def wait(self, launcher):
        self.wait_until(lambda: launcher.poll() is not None)
        return launcher.returncode

    def kill_all(self):
        for launcher in self._started:
            kill_tree(launcher)


def kill_tree(launcher):
    if launcher.poll() is None:
        for process in [launcher, *launcher.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()


@pytest.fixture
def launchers(tmp_path):
    started = Launchers(tmp_path)
    yield started
    started.kill_all()


@pytest.mark.full
def test_two_static_agents_of_two_ranks_with_hybrid_sharding_equal_one_rank(job, launchers, tmp_path):
    settings = {**job, "checkpointing_steps": 1}
    hook = (
        "report = lambda state: (folder / f\"mesh-{os.environ['RANK']}\").write_text(\n"
        "    str(next(iter(state.weights().values())).device_mesh.mesh.tolist()))\n"
        "add_update_hook(lambda state: nullcontext(report(state)))"
    )
    env, port = hooked_environment(tmp_path, hook), free_port()
    agents = [
        launchers.start(
            TORCHRUN,
            f"--nnodes 2 --nproc-per-node 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}",
            {**settings, "sharding_strategy": "hybrid", "train_batch_size": 1},
            env,
        )
        for node in range(2)
    ]
    assert [launchers.wait(agent) for agent in agents] == [0, 0], launchers.output
    # A row is one copy of the model.
    assert (tmp_path / "mesh-3").read_text() == "[[0, 1], [2, 3]]"

    run, alone = job["output_dir"], tmp_path / "alone"
    train({**settings, "train_batch_size": 4, "output_dir": alone}, ranks=1)
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=1e-4)
    assert_same_training(
        stored_group(run / "checkpoint-3"), stored_group(alone / "checkpoint-3"), stored_group(alone / "checkpoint-1")
    )


@pytest.mark.full
def test_restarts_recover_from_a_rank_killed_mid_step_and_then_from_a_lost_node(job, launchers, unbroken, tmp_path):
    run, killed, lost = job["output_dir"], tmp_path / "killed", tmp_path / "lost"
    settings = {**job, "max_train_steps": 6, "checkpointing_steps": 2, "async_checkpointing": False}
    hook = (
        "import torch\n"
        "gates = {3: 'killed', 5: 'lost'}\n"
        "steps = []\n"
        "before_updates(steps.append)\n"
        "before_calls(torch.Tensor, 'backward', lambda *_: steps[-1] in gates and pause(folder / gates[steps[-1]]))"
    )
    env = hooked_environment(tmp_path, hook)
    options = f"--nnodes 1:2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-conf "
    # A round waits for the second node until the last call, and forgets one that has missed its keep-alives.
    timing = "last_call_timeout=10,keep_alive_interval=2"
    host, other = (
        launchers.start(
            TORCHRUN, f"{options}is_host={is_host},{timing}", {**settings, "resume_from_checkpoint": "latest"}, env
        )
        for is_host in (1, 0)
    )

    launchers.wait_until(lambda: len(waiting(killed)) == 2)
    os.kill(waiting(killed)[1], signal.SIGKILL)
    open_gate(killed)
    launchers.wait_until(lambda: len(waiting(lost)) == 2)
    assert "at step 2." in launchers.output
    assert_identical(stored(run / "checkpoint-4"), stored(unbroken / "checkpoint-4"))

    kill_tree(other)
    open_gate(lost)
    assert launchers.wait(host) == 0, launchers.output
    assert "on 1 x cpu" in launchers.output
    assert column(run, "step") == [1, 2, 3, 4, 5, 6]
    reference, start = stored_group(unbroken / "checkpoint-6"), stored_group(unbroken / "checkpoint-4")
    assert_same_training(stored_group(run / "checkpoint-6"), reference, start)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_sixteen_ranks_on_four_agents_save_are_killed_and_resume_on_eight(job, launchers, gate, tmp_path):
    """It needs about 10 GiB of memory."""
    run = job["output_dir"]
    settings = {**job, "max_train_steps": 5, "checkpointing_steps": 2, "use_ema": True, "train_batch_size": 1}
    env = hooked_environment(tmp_path, "before_updates(lambda step: step == 4 and pause(folder / 'gate'))")

    def start_agents(nodes):
        options = f"--nnodes {nodes} --nproc-per-node 4 --master-addr 127.0.0.1 --master-port {free_port()}"
        resuming = {**settings, "resume_from_checkpoint": "latest"}
        return [launchers.start(TORCHRUN, f"{options} --node-rank {node}", resuming, env) for node in range(nodes)]

    agents = start_agents(4)
    launchers.wait_until(lambda: len(waiting(gate)) == 16 and (run / "checkpoint-2").exists(), timeout=2000)
    assert len(list(run.glob("checkpoint-2/shards/model-*"))) == 16
    assert column(run, "step") == [1, 2, 3]
    kill_tree(agents[2])
    open_gate(gate)
    assert 0 not in [launchers.wait(agent) for agent in agents]
    assert "error: lost rank " in launchers.output

    agents = start_agents(2)
    launchers.wait_until(lambda: all(agent.poll() is not None for agent in agents), timeout=1200)
    assert [agent.returncode for agent in agents] == [0, 0], launchers.output
    assert "at step 2." in launchers.output
    assert "on 8 x cpu" in launchers.output

    alone = tmp_path / "alone"
    train({**settings, "train_batch_size": 16, "output_dir": alone}, ranks=1, timeout=400)
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=1e-4)
    for group in ("model", "ema"):
        found, reference = (stored_group(folder / "checkpoint-5", group) for folder in (run, alone))
        assert_same_training(found, reference, stored_group(alone / "checkpoint-2", group))


@pytest.mark.full
def test_sigterm_to_torchrun_loses_no_finished_step(job, launchers, unbroken, gate, tmp_path):
    env = hooked_environment(tmp_path, "before_updates(lambda step: step == 3 and pause(folder / 'gate'))")
    settings = {**job, "max_train_steps": 6, "dataloader_num_workers": 1}
    agent = launchers.start(TORCHRUN, "--standalone --nproc-per-node 2", settings, env)
    launchers.wait_until(lambda: len(waiting(gate)) == 2)
    family = agent.children(recursive=True)
    agent.terminate()
    launchers.wait_until(lambda: "Got SIGTERM" in launchers.output)
    open_gate(gate)
    launchers.wait(agent)
    assert "Stopped on request" in launchers.output
    assert not any(process.is_running() for process in family)
    assert column(job["output_dir"], "step") == [1, 2, 3]
    assert_identical(stored(job["output_dir"] / "checkpoint-3"), stored(unbroken / "checkpoint-3"))


@pytest.mark.full
def test_accelerate_launch_equals_any_other_launcher(job, launchers, unbroken):
    # --multi_gpu only picks the launcher that starts several processes.
    options = f"--multi_gpu --num_processes 2 --main_process_port {free_port()}"
    launcher = launchers.start("accelerate.commands.launch", options, job)
    assert launchers.wait(launcher) == 0, launchers.output
    assert_identical(stored(job["output_dir"] / "checkpoint-3"), stored(unbroken / "checkpoint-3"))
