"""When validation is due, what it finds, and where that goes."""

import math
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.best import Score
from shardtrain.config.groups.output import HELD_OUT_LOSSES
from shardtrain.data.media.sheet import contact_sheet
from shardtrain.methods.low_precision import frozen_blueprint
from shardtrain.sharding.quantization.convert import list_stock_weights
from shardtrain.sharding.shards import local
from shardtrain.sharding.weights.lazy import file_weights
from shardtrain.sharding.weights.loading import materialize, overwrite, set_storage_dtypes
from shardtrain.training.checkpointing.best import BestKeeper
from shardtrain.training.checkpointing.schedule import Checkpoints
from shardtrain.training.evaluation.held_out import DENOISING_LOSS, HeldOutLosses, held_out_losses
from shardtrain.training.evaluation.record import RECORD, SHEET, CaseFiles, Record, validation_folder
from shardtrain.training.evaluation.samples import requests_by_case, write_companions, write_picture
from shardtrain.training.evaluation.sampling import Request, Sampler
from shardtrain.training.evaluation.scores import Scorer
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.build import Loaded
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.training.state import TrainState
from shardtrain.utils.log import log

_MOST_ON_SHEET = 16


class Validator:
    """A run's samples, scores and held-out loss. Every rank must call each method."""

    def __init__(
        self, runtime: Runtime, plan: RunPlan, loaded: Loaded, reporter: Reporter, checkpoints: Checkpoints
    ) -> None:
        config, duration = runtime.config, plan.data.duration
        self._config, self._world, self._reporter = config, runtime.world, reporter
        self._method, self._seed, self._held_out = plan.job.method, plan.start.seed, plan.data.held_out
        self._algorithm, self._cases, self._collate = plan.job.algorithm, loaded.cases, loaded.collate
        self._sampler = Sampler(runtime, self._method)
        self._scorer = Scorer(runtime, self._method, plan.start.metrics)
        self._scorer.compare_with(plan.data.mixture, self._held_out)
        self._keeper = BestKeeper(runtime, plan, checkpoints)
        # The held-out losses of the latest step that has them.
        self._losses: dict[int, HeldOutLosses] = {}
        self._last_step = duration.total_steps
        epochs = config.validation_epochs
        self._interval = epochs * duration.steps_per_epoch if epochs else config.validation_steps

    def due(self, step: int) -> bool:
        """Say whether to validate after this step. The last one is left to `run_on_result`."""
        if step == 0:
            return self._config.validate_at_start
        return step % self._interval == 0 and step < self._last_step

    def is_owed(self, step: int) -> bool:
        """Say whether a run that starts at this step validates first. A stop may have come before its samples."""
        if not ((self._cases or self._held_out) and self.due(step)):
            return False
        return step == 0 or not self._world.channel.on_main((self._folder(step) / RECORD).exists)

    def metrics(self, state: TrainState) -> dict[str, float]:
        """Return the held-out losses, when they are due."""
        step = state.progress.step
        return self._held_out_losses(state).flat() if self.due(step) or step == self._last_step else {}

    def run(self, state: TrainState) -> None:
        losses = self._held_out_losses(state)
        if self._cases:
            with state.averaged():
                self._sampler.from_models(state.models, self._requests(state.progress.step))
        self._conclude(state, losses)

    def run_on_result(self, state: TrainState) -> Path | None:
        """Validate the files that the run has left, and return the contact sheet. This is the end of `state`."""
        losses = self._held_out_losses(state)
        if self._cases:
            self._sample_result(state)
        self._conclude(state, losses)
        return self._folder(state.progress.step) / SHEET if self._cases else None

    def _held_out_losses(self, state: TrainState) -> HeldOutLosses:
        if not self._held_out:
            return HeldOutLosses({}, {})
        if (step := state.progress.step) not in self._losses:
            self._losses = {step: held_out_losses(state, self._algorithm, self._held_out, self._collate, self._world)}
        return self._losses[step]

    def _conclude(self, state: TrainState, losses: HeldOutLosses) -> None:
        """Score the samples, and record it all. The record comes last, so a resume repeats what was cut short."""
        if not (self._cases or self._held_out):
            return
        step, on_main = state.progress.step, self._world.channel.on_main
        by_case = self._by_case(step)
        scored = self._scorer(by_case)
        files: list[CaseFiles] = on_main(lambda: write_companions(by_case, scored, self._scorer))
        if by_case:
            on_main(lambda: self._write_sheet(step, by_case))
        scores = _as_scores(losses) | scored.scores
        # After any other step, the held-out losses are in the row of its update.
        row = losses.flat() if step == 0 else {}
        for name, score in scored.scores.items():
            row[f"validation_{name}"] = score.value
            row |= {} if score.error is None else {f"validation_{name}_error": score.error}
        on_main(lambda: self._reporter.log_validation(row))
        if scores:
            log.info(f"Step {step:,}: " + ", ".join(f"{name} {score}" for name, score in scores.items()))
        self._keeper.consider(state, scores)
        by_noise = {level: loss for level, loss in losses.by_noise.items() if math.isfinite(loss)}
        on_main(lambda: Record(step, scores, by_noise, files).write(self._folder(step)))

    def _sample_result(self, state: TrainState) -> None:
        run, requests = Path(self._config.output_dir), self._requests(state.progress.step)
        if state.models.samples_in_lockstep:
            self._read_result_into(state, run)
            with state.computing():
                self._sampler.from_models(state.models, requests)
            return
        state.release()
        pipeline = None
        with self._world.channel.together():
            if self._world.rank < len(requests):
                absent = self._sampler.absent_encoders(requests)
                pipeline = self._method.load_result(run, lambda given: self._base_pipeline(absent | given))
                pipeline.to(self._world.device)
        self._sampler.from_pipeline(pipeline, requests, tiled=state.models.layout.tiles_vae)

    def _base_pipeline(self, given: dict[str, Any]) -> Any:
        """Load the base around the given models, quantised as in training, since it may not fit otherwise."""
        family, models = self._method.family, dict(given)
        for name in family.model_names:
            if name not in models:
                blueprint = frozen_blueprint(family, name, self._config, token_tables=not self._method.adds_tokens)
                set_storage_dtypes(blueprint.model, frozen=family.storage_dtype(name))
                materialize(blueprint, self._world.device)
                list_stock_weights(blueprint.model)
                models[name] = blueprint.model
        return self._method.make_pipeline(models, {name: family.base.tokenizer(name) for name in family.tokenizers})

    def _read_result_into(self, state: TrainState, run: Path) -> None:
        """Have each rank read its own rows, since no stock loader can load what one device cannot hold."""
        weights = state.weights()
        for export in state.exports:
            folder = run / export.folder if self._method.leaves_pipeline else run
            stem = Path(export.filename).stem
            for path in [*folder.glob(export.filename), *folder.glob(f"{stem}-*-of-*.safetensors")]:
                for key, source in file_weights(path).items():
                    if key in export.keys:
                        overwrite(weights[export.keys[key]], source)
                        local(weights[export.keys[key]]).div_(export.scales.get(key, 1))

    def _folder(self, step: int) -> Path:
        return validation_folder(Path(self._config.output_dir), step)

    def _by_case(self, step: int) -> list[list[Request]]:
        suffix = self._method.family.sample_suffix
        return requests_by_case(self._cases, self._config, self._seed, self._folder(step), suffix)

    def _requests(self, step: int) -> list[Request]:
        return [request for requests in self._by_case(step) for request in requests]

    def _write_sheet(self, step: int, by_case: list[list[Request]]) -> None:
        rows = []
        for case, requests in zip(self._cases, by_case, strict=True):
            samples = [self._method.family.previews(request.path) for request in requests[:_MOST_ON_SHEET]]
            # Images share a row, and the frames of each video have their own.
            for shown in samples if samples[0][1:] else [[sample[0] for sample in samples]]:
                rows.append((case.prompt or f"step {step}", case.shown() + shown))
        write_picture(sheet := contact_sheet(rows), self._folder(step) / SHEET)
        self._reporter.log_image(step, sheet)


def _as_scores(losses: HeldOutLosses) -> dict[str, Score]:
    """Name the finite means as --keep_best does. Nothing says in which direction an algorithm's metrics improve."""
    named = {name if name == DENOISING_LOSS else f"validation_{name}": mean for name, mean in losses.means.items()}
    return {
        name: Score(mean, higher_is_better=False if name in HELD_OUT_LOSSES else None)
        for name, mean in named.items()
        if math.isfinite(mean)
    }
