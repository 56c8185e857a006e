"""This module checks that all ranks run the same job."""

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
# Each node may have its own.
_LOCAL_SETTINGS = ("cache_dir", "dataloader_num_workers")


def software_versions() -> dict[str, str]:
    python = "{}.{}".format(*sys.version_info)
    # torch's own version names its CUDA build, which that of its package may not.
    own = {"Python": python, "shardtrain": __version__, "torch": str(torch.__version__)}
    return own | {library: version(library) for library in _LIBRARIES}


def check_same_job(settings: Settings, world: World) -> None:
    """Refuse ranks that differ, which would hang or quietly train on different things. Every rank must call this."""
    facts = {
        **software_versions(),
        "the device": world.device.type,
        **{
            f"--{name}": value
            for name, value in settings.items()
            if name not in _LOCAL_SETTINGS and not OPTIONS[name].field.metadata["secret"]
        },
    }
    reports = world.channel.gather((socket.gethostname(), facts))
    first_host, first = reports[0]
    for rank, (host, own) in enumerate(reports):
        differences = [
            f"{name} is {first.get(name, 'not set')} and {own.get(name, 'not set')}"
            for name in {**first, **own}
            if first.get(name) != own.get(name)
        ]
        if differences:
            raise ShardtrainError(
                f"rank 0 on {first_host} and rank {rank} on {host} differ: {first_few(differences, 5, '; ')}"
            )
