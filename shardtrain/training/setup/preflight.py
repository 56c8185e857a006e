"""The check that all ranks run the same job."""

import socket
import sys
from importlib.metadata import version

import torch

from shardtrain import __version__
from shardtrain.config.options import OPTIONS
from shardtrain.config.parsing import Settings
from shardtrain.distributed.world import World
from shardtrain.utils.errors import ShardtrainError, first_few

_LIBRARIES = ("diffusers", "transformers", "accelerate", "peft", "numpy", "pillow")


def software_versions() -> dict[str, str]:
    python = "{}.{}".format(*sys.version_info)
    # torch's own version names its CUDA build, which that of its package may not.
    own = {"Python": python, "shardtrain": __version__, "torch": str(torch.__version__)}
    return own | {library: version(library) for library in _LIBRARIES}


def check_same_job(settings: Settings, world: World) -> None:
    """Refuse ranks that differ, which would hang or quietly train on different things. Every rank must call this."""
    facts = software_versions() | {"the device": world.device.type}
    for name, value in settings.items():
        if not (OPTIONS[name].facts.per_node or OPTIONS[name].facts.secret):
            facts[f"--{name}"] = value
    host = socket.gethostname()
    # Each rank compares itself with rank 0, so that none has to hold the settings of all.
    first_host, first = world.channel.broadcast((host, facts))
    differences = [
        f"{name} is {first.get(name, 'not set')} and {facts.get(name, 'not set')}"
        for name in {**first, **facts}
        if first.get(name) != facts.get(name)
    ]
    own = f"rank 0 on {first_host} and rank {world.rank} on {host} differ: {first_few(differences, 5, '; ')}"
    if problem := world.channel.reduce(own if differences else None, lambda earlier, later: earlier or later):
        raise ShardtrainError(problem)
