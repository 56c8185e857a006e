"""The environment that torchrun, accelerate launch or plain srun gives this process."""

import os
import re

# Below Linux's ephemeral ports, so that no outgoing connection holds the one we pick.
_FIRST_PORT, _PORTS = 20000, 12000


def adopt_slurm_environment() -> None:
    """Set the variables that torchrun would have, if plain `srun` started this process."""
    env = os.environ
    # Under `srun torchrun`, SLURM's task is the agent, not the rank. A batch script on its own has no step.
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
    env["LOCAL_RANK"] = env["SLURM_LOCALID"]
    env["LOCAL_WORLD_SIZE"] = str(_tasks_by_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])])
    env.setdefault("MASTER_ADDR", _first_host(env["SLURM_STEP_NODELIST"]))
    # Every rank must reach the same number unaided. The stride keeps a job's steps off its neighbours' ports.
    step = int(env["SLURM_JOB_ID"]) + 1009 * int(env["SLURM_STEP_ID"])
    env.setdefault("MASTER_PORT", str(_FIRST_PORT + step % _PORTS))


def is_first_on_node() -> bool:
    """Say whether this is its node's first process. The ranks need not have met."""
    return not int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


def _tasks_by_node(compressed: str) -> list[int]:
    """Expand SLURM's form of the tasks on each node, such as "8(x3),4"."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", compressed)
    return [int(tasks) for tasks, repeats in entries for _ in range(int(repeats or 1))]


def _first_host(nodes: str) -> str:
    """Take the first of a list such as "gpu[03-08,11],big1". `scontrol` would know, but containers lack it."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
