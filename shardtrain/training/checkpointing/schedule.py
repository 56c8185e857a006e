"""When a run saves, and what its checkpoints say of it."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardtrain.checkpoint.best import Best
from shardtrain.checkpoint.folder import checkpoint_path, checkpoints_in, remove_overwritten, rotate, set_aside
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.saver import Saver
from shardtrain.export.writer import write_all_components
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.training.state import TrainState
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log


class Checkpoints:
    """A run's saving and rotation of checkpoints. Every rank must call each method."""

    def __init__(self, runtime: Runtime, plan: RunPlan) -> None:
        config, world, resumed = runtime.config, runtime.world, plan.start.resumed
        self._config, self.total_steps, self._world = config, plan.total_steps, world
        # What all of the run's checkpoints say alike.
        self._template = Manifest(
            step=0,
            exports=plan.exports,
            pipeline=plan.job.method.pipeline_recipe(plan.exports),
            total_limit=config.checkpoints_total_limit,
            layout=plan.decision.record,
            run_config=plan.start.settings,
        )
        self._run = Path(config.output_dir)
        gather = write_all_components if config.checkpoint_format == "diffusers" else None
        self._saver = Saver(world, background=config.async_checkpointing, before_commit=gather)
        self._resumed = resumed
        # The last step whose save has begun, the last that is whole on disk, and the last known to give a finite loss.
        self._begun_step = self._saved_step = resumed.step if resumed else 0
        self._proven_step = -1
        self._saved_at = time.monotonic()
        # Rotation spares the newest proven checkpoint, and so is due again once a later one has been proven.
        self._owes_rotation = False

    def prepare(self, state: TrainState) -> None:
        """Get ready for background saves, if any will come. Call this once the optimizer has its state."""
        config, step, last = self._config, state.progress.step, self.total_steps
        intervals = filter(None, (config.checkpointing_steps, config.milestone_steps))
        if config.checkpointing_minutes or any((last - 1) // steps > (step - 1) // steps for steps in intervals):
            self._saver.prepare(state.parts())

    @property
    def needs_sync(self) -> bool:
        """Whether this rank knows of something that `due` would have to ask the others about."""
        return self._saver.needs_check or self._is_time_to_save()

    def due(self, step: int, *, any_needs_sync: bool = True) -> bool:
        """Say whether this step is to be saved, and raise if a background save has failed.

        The ranks need not talk if they know that none of them has a signal.
        """
        if any_needs_sync:
            self._saver.check()
        config = self._config
        if step == self.total_steps or step % config.checkpointing_steps == 0 or self._is_milestone(step):
            return True
        # The ranks' clocks differ, so one that sees the time pass decides for all.
        is_timed = config.checkpointing_minutes is not None
        return any_needs_sync and is_timed and self._world.channel.any(self._is_time_to_save())

    def note_proven(self, step: int) -> None:
        """Learn that the weights of `step` give a finite loss."""
        self._proven_step = step
        if self._owes_rotation and step >= self._saved_step and not self._saver.is_saving:
            self._rotate(self._saved_step)

    def save(self, state: TrainState, *, blocking: bool = False) -> None:
        """Save a checkpoint, unless this step is saved already."""
        step = state.progress.step
        if step == self._begun_step:
            return
        manifest = replace(
            self._template,
            step=step,
            progress=state.progress.to_manifest(),
            ema=state.ema.settings() if state.ema else None,
            milestone=self._is_milestone(step),
        )
        # With no training left to overlap, a staging copy would only take memory.
        blocking = blocking or step == self.total_steps
        with self._world.channel.together():
            parts = state.parts()
        self._begun_step, self._proven_step = step, state.progress.proven_step
        path = checkpoint_path(self._run, step)
        self._saver.save(path, parts, manifest, blocking=blocking, afterwards=partial(self._saved, step))
        self._saved_at = time.monotonic()

    def save_now(self, state: TrainState) -> None:
        """Return with this step on disk, whatever has become of earlier saves."""
        with suppress(ShardtrainError):
            self._saver.release()
        self._begun_step = self._world.channel.broadcast(self._saved_step)
        self.save(state, blocking=True)

    def keep(self, state: TrainState, best: Best) -> bool:
        """Save this step and mark it as the best. Return False if it was resumed from another folder."""
        self.save(state, blocking=True)
        self._saver.wait()

        def mark() -> bool:
            if is_here := best.path.is_dir():
                best.write()
                self._rotate(self._saved_step)
            return is_here

        return self._world.channel.on_main(mark)

    def finish(self) -> Path:
        """Free the memory for saving, once the run has ended well, and return its last checkpoint."""
        self._saver.release()
        self.note_proven(self.total_steps)
        if self._resumed and self._resumed.step == self.total_steps:
            return self._resumed.path
        return checkpoint_path(self._run, self.total_steps)

    def fall_back(self, proven_step: int) -> str:
        """Set aside what was saved after training diverged, so that `latest` is sound. Return what to tell the user."""

        def move() -> str:
            found = checkpoints_in(self._run)
            kept = max((step for step in found if step <= proven_step), default=0)
            way = f"continues from {found[kept]}, which gave a finite loss" if kept else "starts afresh"
            if not kept and self._resumed and self._resumed.step in found:
                # It may have been sound under the settings that it was trained with, and nothing older is left.
                kept = self._resumed.step
                way = f"tries {found[kept]} again, and --overwrite_output_dir without it starts afresh"
            moved = [str(set_aside(path)) for step, path in reversed(found.items()) if step > kept]
            later = f" Later weights are in {first_few(moved, 2)}." if moved else ""
            return f"--resume_from_checkpoint latest {way}.{later}"

        return self._world.channel.on_main(move)

    def let_finish(self) -> None:
        """Give a background save time to end, on a rank that is about to die of something else."""
        # For less than the timeout, after which the watchdog would report a stall instead of the cause.
        self._saver.let_finish(0.8 * self._config.timeout_seconds)

    def _is_time_to_save(self) -> bool:
        minutes = self._config.checkpointing_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def _is_milestone(self, step: int) -> bool:
        return self._config.milestone_steps is not None and step % self._config.milestone_steps == 0

    def _saved(self, step: int) -> None:
        """Note a finished save, on rank 0."""
        self._saved_step = step
        log.info(f"Saved {checkpoint_path(self._run, step)}")
        self._rotate(step)

    def _rotate(self, saved_step: int) -> None:
        proven_step = self._proven_step
        try:
            # A checkpoint from within a failing streak does not replace the run that is being overwritten.
            if not self._resumed and proven_step >= saved_step - 1:
                remove_overwritten(self._run)
            if limit := self._config.checkpoints_total_limit:
                rotate(self._run, limit, proven_step)
        except OSError as error:
            log.warning(f"an old checkpoint could not be removed: {error}")
        self._owes_rotation = proven_step < saved_step
