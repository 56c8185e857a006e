"""--keep_best, which saves at each validation that improves a metric."""

from pathlib import Path

from shardtrain.checkpoint.best import Best, Score
from shardtrain.checkpoint.folder import bests_in, checkpoint_path
from shardtrain.config.groups.output import HELD_OUT_LOSSES
from shardtrain.config.options import OPTIONS, Option
from shardtrain.data.digests import digest
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.training.state import TrainState
from shardtrain.utils.log import log

_ALL_DEPEND_ON = ("seed", "validation_samples", "resolution", "masked_loss", "conditioning_transform")
_SAMPLES_DEPEND_ON = ("num_validation_images", "metric_model", "reward_model")
_WHEN_AND_HOW = ("validation_steps", "validation_epochs", "validation_mode", "validation_metrics")
# The settings under any other heading, such as a plug-in's, may weight the loss or add to it.
_BESIDE_THE_LOSS = {
    OPTIONS[name].section
    for name in ("method", "resolution", "instance_prompt", "learning_rate", "use_ema", "rank", "sharding_strategy")
}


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
    settings = plan.start.settings
    if metric in HELD_OUT_LOSSES:
        own = [name for name, value in settings.items() if _shapes_loss(OPTIONS[name], value)]
    else:
        of_samples = [name for name in OPTIONS if name.startswith("validation_") and name not in _WHEN_AND_HOW]
        own = list(filter(settings.get, (*_SAMPLES_DEPEND_ON, *of_samples)))
    given = {name: settings[name] for name in sorted({*own, *filter(settings.get, _ALL_DEPEND_ON)})}
    return digest(repr((given, plan.data.fingerprint)))


def _shapes_loss(option: Option, value: object) -> bool:
    """Say whether a setting may change the loss. Defaults are left out, so that a release may add settings."""
    is_of_loss = option.facts.changes_result and not option.facts.path and option.section not in _BESIDE_THE_LOSS
    return bool(is_of_loss) and not option.is_default(value)
