"""A real two-node SLURM cluster on this machine."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.system import apt_install

ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL")


class Cluster:
    def __init__(self, root, init):
        self._root, self._init = root, init

    def run(self, *command, env=None, cwd="/"):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            ["nsenter", "--target", str(self._init.pid), "--net", "--mount", f"--wd={cwd}", *map(str, command)],
            env={**os.environ, "PATH": path, "SLURM_CONF": str(self._root / "slurm.conf"), **(env or {})},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def submit(self, *arguments, env, cwd):
        job = self.run("sbatch", "--parsable", "--output", "job.log", *arguments, env=env, cwd=cwd)
        return BatchJob(self, job.strip(), cwd / "job.log")

    def trainers(self):
        """Every launcher, rank and data-loader worker that is alive."""
        found = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "shardtrain" in process.cmdline():
                    found.append(process)
        return found


class BatchJob:
    def __init__(self, cluster, number, log):
        self._cluster, self.number, self._log = cluster, number, log

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self._cluster.run("scontrol", "show", "job", self.number))[1]

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def set_time_limit(self, minutes):
        self._cluster.run("scontrol", "update", f"JobId={self.number}", f"TimeLimit={minutes}")

    def wait_until(self, condition, timeout=600):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self["JobState"] not in ENDED or condition(), self.output
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(0.5)

    def wait(self):
        """The state that the job ends in."""
        self.wait_until(lambda: self["JobState"] in ENDED)
        return self["JobState"]


@contextmanager
def running_cluster(proctrack):
    apt_install("slurm-wlm", "munge", "iproute2")
    # Not pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        root = Path(folder)
        # When the first process of a PID namespace dies, the kernel ends all the others.
        namespaces = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
        script = Path(__file__).with_name("start-cluster.sh")
        with (root / "start.log").open("w") as log:
            keeper = psutil.Popen([*namespaces, "bash", script, root, proctrack], stdout=log, stderr=log)
        init = keeper
        try:
            _await(lambda: (root / "started").exists(), keeper, root)
            (init,) = keeper.children()
            cluster = Cluster(root, init)
            _await(
                lambda: cluster.run("sinfo", "--noheader", "--Node", "-o", "%t").split() == ["idle"] * 2, keeper, root
            )
            yield cluster
        finally:
            with suppress(psutil.NoSuchProcess):
                init.kill()
            keeper.wait(60)


def _await(condition, keeper, root):
    deadline = time.monotonic() + 120
    while not condition():
        assert keeper.poll() is None and time.monotonic() < deadline, (root / "start.log").read_text()
        time.sleep(0.2)
