"""Ways to hold up a rank, so that a test can act at a known point."""

import os
import threading
import time
from contextlib import nullcontext
from functools import wraps
from pathlib import Path

import torch

from shardtrain.distributed.faults import stop
from shardtrain.methods.context import Loss
from shardtrain.methods.method import Method
from shardtrain.training.hooks import add_update_hook
from shardtrain.utils.heartbeat import note_progress


def is_tracing():
    """Start-up runs the models on fake tensors, or not if it remembers doing so. No fault may count on either."""
    return torch._guards.active_fake_mode() is not None


def before_calls(owner, name, action):
    """Run `action(count, *arguments)` before each call of `owner.name`. The first count is 1."""
    original, count = getattr(owner, name), 0

    @wraps(original)
    def wrapped(*arguments, **keywords):
        nonlocal count
        if not is_tracing():
            count += 1
            action(count, *arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, wrapped)


def before_updates(action):
    """Run `action(step)` before each update, with the number that the update will have."""
    add_update_hook(lambda state: nullcontext(action(state.progress.step + 1)))


def alter_losses(change):
    """Have every method's loss become `change(loss, batch)`."""
    loss = Method.loss

    def altered(method, models, batch, device):
        own = loss(method, models, batch, device)
        return own if is_tracing() else Loss(change(own.value, batch))

    Method.loss = altered


def poll_stop_file_always():
    """Have this rank look for the stop file at every chance, so that its speed does not decide where it stops."""
    stop._FILE_POLL_SECONDS = -1


def excuse_start_up():
    """Report progress until the first update, so that a busy machine's start-up does not use up a short timeout."""
    started = threading.Event()

    def report():
        while not started.wait(0.1):
            note_progress()

    threading.Thread(target=report, daemon=True).start()
    before_updates(lambda step: started.set())


def pause(gate):
    """Say that this rank has reached the folder `gate`, and wait until the test opens it."""
    if not (gate / "open").exists():
        gate.mkdir(exist_ok=True)
        (gate / f"scratch-{os.getpid()}").write_text(str(os.getpid()))
        (gate / f"scratch-{os.getpid()}").replace(gate / f"rank-{os.environ['RANK']}")
    while not (gate / "open").exists():
        time.sleep(0.02)


def waiting(gate):
    """The process id of each rank that has reached the gate."""
    return {int(path.name[5:]): int(path.read_text()) for path in gate.glob("rank-*")}


def open_gate(gate):
    gate.mkdir(exist_ok=True)
    (gate / "open").touch()


def hooked_environment(folder, code):
    """Variables under which every rank of a real launcher runs `code` first, with this module's names in scope."""
    (folder / "hook").mkdir()
    (folder / "hook/sitecustomize.py").write_text(
        "import os\n"
        "if 'RANK' in os.environ:\n"
        "    from shardtrain.commands.libraries import quiet_libraries\n"
        "    quiet_libraries()\n"
        "    from tests.support.faults import *\n"
        f"    folder = Path({str(folder)!r})\n" + "".join(f"    {line}\n" for line in code.splitlines())
    )
    return {"PYTHONPATH": f"{folder / 'hook'}:{Path(__file__).parents[2]}"}


def fail_at(owner, name, call, error=None):
    """Have the given call of `owner.name` raise. The first is 1."""

    def fail(count, *arguments):
        if count == call:
            raise error or RuntimeError(f"a fault in {name}")

    before_calls(owner, name, fail)
