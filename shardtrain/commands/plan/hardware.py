"""The devices that a plan is for, and the speeds that it assumes of them."""

from pathlib import Path
from statistics import median
from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.planning.job import Cluster
from shardtrain.planning.timing import MATMUL_SHARE, Speeds
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json

DEVICE_COUNTS = [2**power for power in range(10)]
# An H100's peaks in fp32, without and with TF32.
_FP32_TFLOPS = {False: 67, True: 494}


class Hardware(NamedTuple):
    """The user's description of the devices. Each part that is None takes a default."""

    device_bytes: int
    devices: int | None = None
    devices_per_node: int | None = None
    doctor_report: Path | None = None
    within_node: float | None = None
    across_nodes: float | None = None

    def cluster(self, devices: int) -> Cluster:
        return Cluster(devices, min(devices, self.devices_per_node or 8), self.device_bytes)


def speeds_of(hardware: Hardware, config: TrainConfig) -> Speeds:
    """Return the speeds to assume: those of flags, else `doctor`'s measurements, else the defaults."""
    is_fp32 = config.mixed_precision == "no"
    known = {"tflops": _FP32_TFLOPS[config.allow_tf32] * MATMUL_SHARE} if is_fp32 else {}
    if path := hardware.doctor_report:
        try:
            checks = read_json(path)["checks"]
            links = {place: min(rates.values()) for place, rates in checks["bandwidth"]["details"].items()}
            names = {"within_node": "within a node", "across_nodes": "across nodes"}
            known |= {name: float(links[place]) for name, place in names.items() if place in links}
            # It measures a GPU in half precision, and the CPU in fp32.
            if is_fp32 == (checks["transport"]["details"] == ["gloo"]):
                known["tflops"] = median(float(rank["tflops"]) for rank in checks["speed"]["details"].values())
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ShardtrainError(f"{path} is not the report of a `shardtrain doctor` that finished") from error
    given = {"within_node": hardware.within_node, "across_nodes": hardware.across_nodes}
    given["tflops"] = config.peak_tflops and config.peak_tflops * MATMUL_SHARE
    return Speeds(**known | {name: value for name, value in given.items() if value})
