"""--keep_best, which saves at each validation that improves a metric."""

from pathlib import Path

from shardtrain.checkpoint.best import Best, Score
from shardtrain.checkpoint.folder import bests_in, checkpoint_path
from shardtrain.config.groups.output import HELD_OUT_LOSSES
from shardtrain.config.options import OPTIONS
from shardtrain.data.digests import digest
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.training.state import TrainState
from shardtrain.utils.log import log

_LOSS_DEPENDS_ON = ("seed", "validation_samples", "resolution")
_SAMPLES_DEPEND_ON = ("num_validation_images", "metric_model", "reward_model")
_WHEN_AND_HOW = ("validation_steps", "validation_epochs", "validation_mode", "validation_metrics")


class BestKeeper:
    """The score to beat, which a resume finds in the run's checkpoints. Every rank must call each method."""

    def __init__(self, runtime: Runtime, plan: RunPlan, checkpoints: Checkpoints) -> None:
        self._metric, self._checkpoints = runtime.config.best_metric, checkpoints
        self._run, self._basis = Path(runtime.config.output_dir), _basis(self._metric, plan)
        self._best = runtime.world.channel.on_main(self._earlier) if self._metric else None

    def consider(self, state: TrainState, scores: dict[str, Score]) -> None:
        """Keep this step if it is the best so far. Step 0 has no checkpoint, and does not compete."""
        step, score = state.progress.step, scores.get(self._metric)
        if step and score and (self._best is None or score.beats(self._best.score)):
            best = Best(checkpoint_path(self._run, step), self._metric, score, self._basis)
            if self._checkpoints.keep(state, best):
                self._best = best
                log.info(f"{best.path} is the best so far by {self._metric}.")

    def _earlier(self) -> Best | None:
        bests = bests_in(self._run)
        found = next((best for best in bests if (best.metric, best.basis) == (self._metric, self._basis)), None)
        if bests and not found:
            log.info(f"{bests[0].path} was scored in another way. It stays, and the search for the best begins again.")
        return found


def _basis(metric: str, plan: RunPlan) -> str:
    """Name what a score depends on beside the weights, since only scores of one basis can be compared."""
    of_samples = [name for name in OPTIONS if name.startswith("validation_") and name not in _WHEN_AND_HOW]
    names = {*_LOSS_DEPENDS_ON, *(() if metric in HELD_OUT_LOSSES else (*_SAMPLES_DEPEND_ON, *of_samples))}
    given = {name: value for name in sorted(names) if (value := plan.start.settings.get(name))}
    return digest(repr((given, plan.data.fingerprint)))
