"""This module decides when a run saves, and what its checkpoints say of it."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folder import checkpoint_path, rotate
from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.checkpoint.saver import Saver
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.world import World
from shardtrain.export.writer import write_all_components
from shardtrain.methods.method import Method
from shardtrain.training.checkpointing.resume import ResumePoint
from shardtrain.training.state import TrainState
from shardtrain.utils.files import remove
from shardtrain.utils.log import log


def manifest_template(
    config: TrainConfig, method: Method, exports: list[Export], layout: dict[str, Any], settings: Settings
) -> Manifest:
    """Return what all of a run's checkpoints say alike."""
    recipe, limit = method.pipeline_recipe(exports), config.checkpoints_total_limit
    return Manifest(step=0, exports=exports, pipeline=recipe, total_limit=limit, layout=layout, run_config=settings)


class Checkpoints:
    """Every rank must call each method.

    `replaced` are the checkpoints of an overwritten run, which are removed after this one's first save.
    """

    def __init__(
        self,
        config: TrainConfig,
        template: Manifest,
        total_steps: int,
        resumed: ResumePoint | None,
        replaced: list[Path],
        world: World,
    ) -> None:
        self._config, self._template, self._total_steps, self._world = config, template, total_steps, world
        gather = write_all_components if config.checkpoint_format == "diffusers" else None
        self._saver = Saver(world, background=config.async_checkpointing, before_commit=gather)
        self._replaced = list(replaced)
        self._latest, self._saved_step = (resumed.path, resumed.step) if resumed else (Path(config.output_dir), 0)
        self._saved_at = time.monotonic()

    def prepare(self, state: TrainState) -> None:
        """Get ready for background saves, if any will come. Call this once the optimizer has its state."""
        config, step, last = self._config, state.progress.step, self._total_steps
        intervals = filter(None, (config.checkpointing_steps, config.milestone_steps))
        if config.checkpointing_minutes or any((last - 1) // steps > (step - 1) // steps for steps in intervals):
            self._saver.prepare(state.parts())

    def due(self, step: int) -> bool:
        """Say whether this step is to be saved, and raise if a background save has failed."""
        self._saver.check()
        config = self._config
        if step == self._total_steps or step % config.checkpointing_steps == 0 or self._is_milestone(step):
            return True
        minutes = config.checkpointing_minutes
        # The ranks' clocks differ, so one that sees the time pass decides for all.
        return minutes is not None and self._world.channel.any(time.monotonic() - self._saved_at >= 60 * minutes)

    def save(self, state: TrainState, *, blocking: bool = False) -> None:
        """Save a checkpoint, unless this step is saved already."""
        step = state.progress.step
        if step == self._saved_step:
            return
        path = checkpoint_path(Path(self._config.output_dir), step)
        manifest = replace(
            self._template,
            step=step,
            progress=state.progress.to_manifest(),
            ema=state.ema.settings() if state.ema else None,
            milestone=self._is_milestone(step),
        )
        # With no training left to overlap, a staging copy would only take memory.
        blocking = blocking or step == self._total_steps
        self._saver.save(path, state.parts(), manifest, blocking=blocking, afterwards=partial(self._saved, path))
        self._latest, self._saved_step, self._saved_at = path, step, time.monotonic()

    def finish(self) -> Path:
        """Wait for the last save, free its memory, and return the newest checkpoint."""
        self._saver.release()
        return self._latest

    def let_finish(self) -> None:
        """Give a background save time to end, on a rank that is about to die of something else."""
        # For less than the timeout, after which the watchdog would report a stall instead of the cause.
        self._saver.let_finish(0.8 * self._config.timeout_seconds)

    def _is_milestone(self, step: int) -> bool:
        return self._config.milestone_steps is not None and step % self._config.milestone_steps == 0

    def _saved(self, path: Path) -> None:
        log.info(f"Saved {path}")
        while self._replaced:
            remove(self._replaced.pop())
        if limit := self._config.checkpoints_total_limit:
            rotate(path.parent, limit)
