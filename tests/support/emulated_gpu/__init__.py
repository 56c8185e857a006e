"""An emulated GPU, on which shardtrain takes its CUDA branches and still computes real numbers.

Tensors stay in host memory, but their storages are labelled with where they are supposed to be. Those labelled as the
device's claim to be CUDA tensors, and `rules` holds every operation to what CUDA would allow. It shows nothing of
kernels, NCCL or speed, and of streams only the order in which a graph and its marks run.
"""

import threading

from tests.support.emulated_gpu import cuda_api, tensors
from tests.support.emulated_gpu.cuda_api import events
from tests.support.emulated_gpu.graphs import replays
from tests.support.emulated_gpu.rules import CudaRules, waits

__all__ = ["events", "install", "replays", "waits"]


def install():
    """Emulate a GPU for the rest of this process, which must be a rank of its own."""
    tensors.patch()
    cuda_api.patch()
    CudaRules().__enter__()
    run = threading.Thread.run

    def run_under_the_rules(thread):
        with CudaRules():
            run(thread)

    threading.Thread.run = run_under_the_rules
