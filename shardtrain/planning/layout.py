"""How a run is spread over its devices. The result does not depend on it, beyond rounding."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Layout:
    strategy: str
    shard_frozen: bool
    shard_group_size: int | None = None
    validation_mode: str = "summon"
    # Whether whole gradients accumulate on each rank, to be reduced once an update.
    defer_gradient_sync: bool = False
    recompute: str = "off"
    # Samples for each rank in one forward pass, and passes in one update.
    micro_batch: int = 1
    accumulation: int = 1
    # The ranks that share each sample. The micro-batch is that of their group.
    context: int = 1
    # How many of each denoiser's blocks are recomputed, if not all.
    recompute_blocks: int | None = None
    # Whether --fp8_training keeps the frozen weights in float8 too, and so need not cast them in every pass.
    keeps_float8: bool = False
    # Whether validation decodes its samples in tiles.
    tiles_vae: bool = False

    def flags(self) -> str:
        group = f" --shard_group_size {self.shard_group_size}" if self.shard_group_size else ""
        deferred = " --defer_gradient_sync on" if self.defer_gradient_sync else ""
        context = f" --context_parallel_size {self.context}" if self.context > 1 else ""
        blocks = f" --recompute_blocks {self.recompute_blocks}" if self.recompute_blocks else ""
        return (
            f"--sharding_strategy {self.strategy}{group} --shard_frozen {'on' if self.shard_frozen else 'off'} "
            f"--validation_mode {self.validation_mode}{deferred} --recompute {self.recompute}{blocks}{context} "
            f"--train_batch_size {self.micro_batch} --gradient_accumulation_steps {self.accumulation}"
        )

    @property
    def recomputation(self) -> str:
        """What is recomputed, in few words."""
        return f"{self.recompute} x {self.recompute_blocks}" if self.recompute_blocks else self.recompute

    def to_manifest(self) -> dict[str, Any]:
        """Return the keys of the checkpoint format, which stay whatever the fields come to be called."""
        return {
            "strategy": self.strategy,
            "shard_frozen": self.shard_frozen,
            "shard_group_size": self.shard_group_size,
            "validation_mode": self.validation_mode,
            "defer_gradient_sync": self.defer_gradient_sync,
            "recompute": self.recompute,
            "micro_batch": self.micro_batch,
            "accumulation": self.accumulation,
            "context": self.context,
            "recompute_blocks": self.recompute_blocks,
            "keeps_float8": self.keeps_float8,
            "tiles_vae": self.tiles_vae,
        }

    @staticmethod
    def from_manifest(stored: dict[str, Any], run_config: dict[str, Any]) -> "Layout":
        """Read a checkpoint's layout. Three of its fields may be among the run's settings instead."""
        return Layout(
            stored["strategy"],
            stored["shard_frozen"],
            stored["shard_group_size"],
            stored["validation_mode"],
            stored["defer_gradient_sync"],
            stored.get("recompute", "full" if run_config.get("gradient_checkpointing") else "off"),
            stored.get("micro_batch", run_config["train_batch_size"]),
            stored.get("accumulation", run_config["gradient_accumulation_steps"]),
            stored.get("context", 1),
            stored.get("recompute_blocks"),
            stored.get("keeps_float8", False),
            stored.get("tiles_vae", False),
        )
