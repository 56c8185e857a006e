"""How a run's models are spread over its devices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    strategy: str
    shard_frozen: bool
    shard_group_size: int | None = None
    validation_mode: str = "summon"
    # Whether whole gradients accumulate on each rank, to be reduced once an update.
    defer_gradient_sync: bool = False

    def shard_count(self, ranks: int) -> int:
        """Over how many ranks one copy of a model is spread."""
        return 1 if self.strategy == "none" else self.shard_group_size or ranks

    def flags(self) -> str:
        group = f" --shard_group_size {self.shard_group_size}" if self.shard_group_size else ""
        deferred = " --defer_gradient_sync on" if self.defer_gradient_sync else ""
        return (
            f"--sharding_strategy {self.strategy}{group} --shard_frozen {'on' if self.shard_frozen else 'off'} "
            f"--validation_mode {self.validation_mode}{deferred}"
        )
