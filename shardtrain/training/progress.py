"""How far a run has come, and how far it will go."""

import math
from dataclasses import dataclass, field
from typing import Any

from shardtrain.config.schema import READING_VERSION, TrainConfig
from shardtrain.data.sampling.order import ORDER_VERSION
from shardtrain.utils.errors import ShardtrainError

# Those of torch's GradScaler.
_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000
_FAILURES_TOLERATED = 10
DIVERGENCE_ADVICE = "Try a lower --learning_rate, or bf16 instead of fp16."


class Diverged(ShardtrainError):
    """The error of weights that give no finite loss or gradients."""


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
    """All of a run's state that is not a tensor."""

    global_batch: int
    data_fingerprint: str
    # A hash of each of the base model's components.
    base_fingerprints: dict[str, str]
    order_version: int = ORDER_VERSION
    reading_version: int = READING_VERSION
    step: int = 0
    # The position in the global sample stream.
    position: int = 0
    # None unless training in fp16.
    loss_scale: float | None = None
    steps_at_this_scale: int = 0
    failures_in_a_row: int = 0
    skipped_steps: int = 0
    # Visits whose sample turned out to be bad, under --lazy_scan.
    replaced_samples: int = 0
    # For each resume that changed the training: its "step", and what the "settings" had been until then.
    history: list[dict[str, Any]] = field(default_factory=list)
    # The metrics of each finished phase of the update after `step`. A failure may come between two phases.
    finished_phases: list[dict[str, float]] = field(default_factory=list)

    @property
    def proven_step(self) -> int:
        """The last step whose weights have been seen to give a finite loss."""
        return self.step - self.failures_in_a_row - 1

    def to_manifest(self) -> dict[str, Any]:
        """Return the keys of the checkpoint format, which stay whatever the fields come to be called."""
        return {
            "global_batch": self.global_batch,
            "data_fingerprint": self.data_fingerprint,
            "step": self.step,
            "position": self.position,
            "loss_scale": self.loss_scale,
            "steps_at_this_scale": self.steps_at_this_scale,
            "failures_in_a_row": self.failures_in_a_row,
            "skipped_steps": self.skipped_steps,
            "replaced_samples": self.replaced_samples,
            "order_version": self.order_version,
            "base_fingerprints": self.base_fingerprints,
            "history": self.history,
            "reading_version": self.reading_version,
            **({"finished_phases": [*self.finished_phases]} if self.finished_phases else {}),
        }

    @staticmethod
    def from_manifest(stored: dict[str, Any]) -> "Progress":
        return Progress(
            stored["global_batch"],
            stored["data_fingerprint"],
            stored.get("base_fingerprints", {}),
            stored.get("order_version", 1),
            stored.get("reading_version", 1),
            stored["step"],
            stored["position"],
            stored["loss_scale"],
            stored["steps_at_this_scale"],
            stored["failures_in_a_row"],
            stored.get("skipped_steps", 0),
            stored.get("replaced_samples", 0),
            stored.get("history", []),
            stored.get("finished_phases", []),
        )

    def check_health(self, total_steps: int) -> None:
        """Raise if too many updates in a row have failed, or if the run would end on one that has."""
        is_over, failures = self.step == total_steps, self.failures_in_a_row
        if failures >= _FAILURES_TOLERATED or (is_over and failures):
            raise Diverged(
                f"the loss or its gradients were not finite in {failures} update{'s' * (failures > 1)} in a row, up to "
                f"step {self.step}. None of them was applied. {DIVERGENCE_ADVICE}"
            )
        if is_over and self.skipped_steps == self.step:
            raise ShardtrainError(
                f"all {self.step} updates were skipped while fp16's loss scale came down, so nothing was trained. "
                "Raise --max_train_steps, or use bf16."
            )

    def use_loss_scaling(self, used: bool) -> None:
        self.loss_scale = (self.loss_scale or _INITIAL_SCALE) if used else None

    def advance(self, *, loss_is_finite: bool, gradients_are_finite: bool) -> None:
        self.finished_phases = []
        self.step += 1
        self.position += self.global_batch
        self.skipped_steps += not (loss_is_finite and gradients_are_finite)
        # An overflow that a lower scale can cure is routine, not a failure.
        overflow = loss_is_finite and not gradients_are_finite and (self.loss_scale or 1) > 1
        if not overflow:
            self.failures_in_a_row = 0 if loss_is_finite and gradients_are_finite else self.failures_in_a_row + 1
        if self.loss_scale is not None and loss_is_finite:
            self.steps_at_this_scale += 1
            if overflow or self.steps_at_this_scale == _GROWTH_INTERVAL:
                self.loss_scale *= 0.5 if overflow else 2.0
                self.steps_at_this_scale = 0
