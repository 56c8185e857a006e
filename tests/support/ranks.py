"""Real processes on gloo or NCCL, forked from a server that has already paid for the imports."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import warnings
from pathlib import Path

import cloudpickle

from shardtrain.distributed.world import leave

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def _reserve_port():
    """Return a socket that keeps its port from being handed out, while a server that asks for it may listen there."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def free_port():
    with _reserve_port() as holder:
        return holder.getsockname()[1]


def _gpu_environment(rank, size):
    """Ranks with no GPU of their own pose as nodes, since NCCL refuses two ranks of one node on one device."""
    gpus = os.environ["SHARDTRAIN_TEST_GPUS"].split(",")
    # Otherwise cuDNN uses TF32 unasked.
    own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "NVIDIA_TF32_OVERRIDE": 0}
    if size <= len(gpus):
        return own
    alone = {"CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)], "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    return own | alone | {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo"}


def _rank_main(work, environment, folder, directory):
    os.setpgrp()
    # As under a real launcher. Otherwise each rank would start a fork server of its own for its loader workers.
    multiprocessing.set_start_method("fork", force=True)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    rank = environment["RANK"]
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module="shardtrain")
    result = pickle.loads(work)()
    (folder / f"{rank}.result").write_bytes(cloudpickle.dumps(result))
    sys.stdout.flush()
    leave()


class Job:
    """`work` running on `size` ranks. Use it in a `with`, which ends whatever is left."""

    def __init__(self, work, size, *, ranks_on_node=None, env=None, on_gpus=False):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        per_node = ranks_on_node or size
        self._port_holder = _reserve_port()
        address, port = self._port_holder.getsockname()
        shared = {**os.environ, "MASTER_ADDR": address, "MASTER_PORT": port, "WORLD_SIZE": size}
        self.processes = []
        for rank in range(size):
            own = {**shared, "RANK": rank, "LOCAL_RANK": rank % per_node, "LOCAL_WORLD_SIZE": per_node}
            own |= (_gpu_environment(rank, size) if on_gpus else {}) | (env or {})
            arguments = (cloudpickle.dumps(work), {k: str(v) for k, v in own.items()}, self._folder, Path.cwd())
            self.processes.append(_CONTEXT.Process(target=_rank_main, args=arguments))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._port_holder.close()
        self._scratch.cleanup()

    def kill(self):
        for process in self.processes:
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
        for process in self.processes:
            process.join()

    def wait(self, timeout=180):
        """The exit codes."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        assert not any(process.is_alive() for process in self.processes), f"timed out:\n{self.output}"
        return [process.exitcode for process in self.processes]

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert any(process.is_alive() for process in self.processes) or condition(), self.output
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(0.01)

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self._folder.glob("*.log")))

    def results(self, timeout=180):
        assert set(self.wait(timeout)) == {0}, self.output
        return [pickle.loads((self._folder / f"{rank}.result").read_bytes()) for rank in range(len(self.processes))]


def on_ranks(size, work, *, timeout=180, **options):
    """What `work()` returns on each rank."""
    with Job(work, size, **options) as job:
        return job.results(timeout)
