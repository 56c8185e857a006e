"""Bounds on the time of an update. docs/figures.md compares them with measured runs."""

from dataclasses import dataclass
from typing import NamedTuple

from shardtrain.planning.estimator import Traffic, Work
from shardtrain.planning.job import Cluster
from shardtrain.planning.layout import Layout

# A large matrix product reaches about this share of a GPU's peak: 776 of 989 TFLOP/s on an H100.
MATMUL_SHARE = 0.78


@dataclass(frozen=True)
class Speeds:
    """Device and network speeds: by default H100s in bf16, NVLink within a node, and 400 Gb/s for each node."""

    # Of a large matrix product, as `doctor` measures it.
    tflops: float = 989 * MATMUL_SHARE
    # Bus bandwidths in GB/s, as nccl-tests defines them.
    within_node: float = 300.0
    across_nodes: float = 50.0


class _Assumptions(NamedTuple):
    # The share of `Speeds.tflops` that a whole model reaches.
    efficiency: float
    # The host's time for each operation, which is the limit for a small model.
    launch_seconds: float
    # Whether FSDP's traffic hides behind the computation.
    overlaps: bool


_BEST, _WORST = _Assumptions(0.65, 5e-6, True), _Assumptions(0.2, 50e-6, False)


def update_seconds(work: Work, traffic: Traffic, layout: Layout, cluster: Cluster, speeds: Speeds) -> list[float]:
    """Return the least and the most that an update should take, if the data keeps up and nothing is offloaded."""

    def sending(size: float, span: int) -> float:
        return size / 1e9 / (speeds.within_node if span <= cluster.ranks_on_node else speeds.across_nodes)

    weights = sending(traffic.shard, cluster.dims(layout).shard) + sending(traffic.replica, cluster.ranks)
    # Attention waits for the tokens that it is sent.
    tokens = sending(traffic.context, layout.context)
    bounds = []
    for efficiency, launch_seconds, overlaps in (_BEST, _WORST):
        arithmetic = (work.model_flops + work.repeated_flops) / (efficiency * speeds.tflops * 1e12)
        computing = max(arithmetic, work.operations * launch_seconds) + tokens
        bounds.append(max(computing, weights) if overlaps else computing + weights)
    return bounds
