"""This module records how far a run has come, and how far it will go."""

import math
from dataclasses import dataclass
from typing import Any

from shardtrain.config.schema import TrainConfig

# Those of torch's GradScaler.
_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class Duration:
    steps_per_epoch: int
    total_steps: int

    @staticmethod
    def of(config: TrainConfig, samples_per_epoch: int, global_batch: int) -> "Duration":
        # Rounded up as in diffusers' scripts, so the same flags give the same number of updates.
        per_epoch = math.ceil(samples_per_epoch / global_batch)
        return Duration(per_epoch, config.max_train_steps or config.num_train_epochs * per_epoch)


@dataclass
class Progress:
    """This is all of a run's state that is not a tensor."""

    global_batch: int
    data_fingerprint: str
    step: int = 0
    # The position in the global sample stream.
    position: int = 0
    # None unless training in fp16.
    loss_scale: float | None = None
    steps_at_this_scale: int = 0
    failures_in_a_row: int = 0

    def to_manifest(self) -> dict[str, Any]:
        """These keys are part of the checkpoint format, whatever the fields come to be called."""
        return {
            "global_batch": self.global_batch,
            "data_fingerprint": self.data_fingerprint,
            "step": self.step,
            "position": self.position,
            "loss_scale": self.loss_scale,
            "steps_at_this_scale": self.steps_at_this_scale,
            "failures_in_a_row": self.failures_in_a_row,
        }

    @staticmethod
    def from_manifest(stored: dict[str, Any], data_fingerprint: str) -> "Progress":
        return Progress(
            stored["global_batch"],
            data_fingerprint,
            stored["step"],
            stored["position"],
            stored["loss_scale"],
            stored["steps_at_this_scale"],
            stored["failures_in_a_row"],
        )

    def use_loss_scaling(self, used: bool) -> None:
        self.loss_scale = (self.loss_scale or _INITIAL_SCALE) if used else None

    def advance(self, *, loss_is_finite: bool, gradients_are_finite: bool) -> None:
        self.step += 1
        self.position += self.global_batch
        # An overflow that a lower scale can cure is routine, not a failure.
        overflow = loss_is_finite and not gradients_are_finite and (self.loss_scale or 1) > 1
        if not overflow:
            self.failures_in_a_row = 0 if loss_is_finite and gradients_are_finite else self.failures_in_a_row + 1
        if self.loss_scale is not None and loss_is_finite:
            self.steps_at_this_scale += 1
            if overflow or self.steps_at_this_scale == _GROWTH_INTERVAL:
                self.loss_scale *= 0.5 if overflow else 2.0
                self.steps_at_this_scale = 0
