"""When a run saves, and what its checkpoints say of it."""

import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from shardtrain.checkpoint.folder import checkpoint_path, rotate
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.saver import Saver
from shardtrain.config.schema import TrainConfig
from shardtrain.runtime.files import remove
from shardtrain.runtime.log import log
from shardtrain.runtime.world import World
from shardtrain.training.progress import Duration
from shardtrain.training.state import TrainState


class Checkpoints:
    def __init__(
        self,
        config: TrainConfig,
        template: Manifest,
        duration: Duration,
        world: World,
        latest: Path | None,
        step: int,
    ) -> None:
        self._config = config
        self._template = template
        self._duration = duration
        self._world = world
        self.saver = Saver(
            world, background=config.async_checkpointing, with_exports=config.checkpoint_format == "diffusers"
        )
        self.latest = latest
        # Those of an overwritten run, to remove after the first save.
        self.replaced: list[Path] = []
        self._saved_step = step
        self._saved_at = time.monotonic()

    def prepare(self, state: TrainState) -> None:
        """Get ready for background saves, if any will come. Call this once the optimizer has its state."""
        config, step, last = self._config, state.progress.step, self._duration.total_steps
        intervals = filter(None, (config.checkpointing_steps, config.milestone_steps))
        if config.checkpointing_minutes or any((last - 1) // steps > (step - 1) // steps for steps in intervals):
            self.saver.prepare(state.parts())

    def due(self, step: int) -> bool:
        """A collective."""
        self.saver.check()
        config = self._config
        if step == self._duration.total_steps or step % config.checkpointing_steps == 0 or self._is_milestone(step):
            return True
        minutes = config.checkpointing_minutes
        # The ranks' clocks differ, so one that sees the time pass decides for all.
        return minutes is not None and self._world.channel.any(time.monotonic() - self._saved_at >= 60 * minutes)

    def save(self, state: TrainState, *, blocking: bool = False) -> None:
        """Does nothing if this step is saved already."""
        step = state.progress.step
        if step == self._saved_step:
            return
        path = checkpoint_path(Path(self._config.output_dir), step)
        manifest = replace(
            self._template,
            step=step,
            progress=asdict(state.progress),
            ema=state.ema.settings() if state.ema else None,
            milestone=self._is_milestone(step),
        )
        # With no training left to overlap, a staging copy would only take memory.
        blocking = blocking or step == self._duration.total_steps
        self.saver.save(path, state.parts(), manifest, blocking=blocking, afterwards=partial(self._saved, path))
        self.latest, self._saved_step, self._saved_at = path, step, time.monotonic()

    def _is_milestone(self, step: int) -> bool:
        return self._config.milestone_steps is not None and step % self._config.milestone_steps == 0

    def _saved(self, path: Path) -> None:
        log.info(f"Saved {path}")
        while self.replaced:
            remove(self.replaced.pop())
        if limit := self._config.checkpoints_total_limit:
            rotate(path.parent, limit)
