"""When validation is due, and where its samples go."""

from itertools import islice
from pathlib import Path
from typing import Any

from shardtrain.data.index.items import each_of
from shardtrain.data.media.sheet import contact_sheet
from shardtrain.methods.low_precision import frozen_blueprint
from shardtrain.sharding.quantization.convert import list_stock_weights
from shardtrain.sharding.shards import local
from shardtrain.sharding.weights.lazy import file_weights
from shardtrain.sharding.weights.loading import materialize, overwrite, set_storage_dtypes
from shardtrain.training.evaluation.held_out import held_out_metrics
from shardtrain.training.evaluation.sampling import Request, Sampler
from shardtrain.training.output.folder import VALIDATION
from shardtrain.training.reporting.reporter import Reporter
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.build import Loaded
from shardtrain.training.setup.run_plan import RunPlan
from shardtrain.training.state import TrainState
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write
from shardtrain.utils.seeds import derive_seed

SHEET = "contact-sheet.png"


class Validator:
    """A run's samples and held-out loss. Every rank must call each method."""

    def __init__(self, runtime: Runtime, plan: RunPlan, loaded: Loaded, reporter: Reporter) -> None:
        config, duration = runtime.config, plan.data.duration
        self._config, self._world, self._reporter = config, runtime.world, reporter
        self._method, self._seed, self._held_out = plan.job.method, plan.start.seed, plan.data.held_out
        self._algorithm, self._cases, self._collate = plan.job.algorithm, loaded.cases, loaded.collate
        self._sampler = Sampler(runtime, self._method)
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
        if not (self._cases and self.due(step)):
            return False
        return step == 0 or not self._world.channel.on_main((self._folder(step) / SHEET).exists)

    def metrics(self, state: TrainState) -> dict[str, float]:
        """Return the held-out loss and its metrics, when they are due."""
        step = state.progress.step
        if not self._held_out or not (self.due(step) or step == self._last_step):
            return {}
        return held_out_metrics(state, self._algorithm, self._held_out, self._collate, self._world)

    def run(self, state: TrainState) -> None:
        if self._cases:
            with state.averaged():
                self._sampler.from_models(state.models, self._requests(state.progress.step))
            self._write_sheet(state.progress.step)

    def run_on_result(self, state: TrainState) -> Path | None:
        """Validate the files that the run has left, and return the contact sheet. This is the end of `state`."""
        if not self._cases:
            return None
        run, step = Path(self._config.output_dir), state.progress.step
        if state.models.samples_in_lockstep:
            self._read_result_into(state, run)
            with state.computing():
                self._sampler.from_models(state.models, self._requests(step))
        else:
            state.release()
            requests, pipeline = self._requests(step), None
            with self._world.channel.together():
                if self._world.rank < len(requests):
                    absent = self._sampler.absent_encoders(requests)
                    pipeline = self._method.load_result(run, lambda given: self._base_pipeline(absent | given))
                    pipeline.to(self._world.device)
            self._sampler.from_pipeline(pipeline, requests, tiled=state.models.layout.tiles_vae)
        self._write_sheet(step)
        return self._folder(step) / SHEET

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
        return Path(self._config.output_dir, VALIDATION, f"step-{step}")

    def _requests(self, step: int) -> list[Request]:
        config, folder = self._config, self._folder(step)
        return [
            # The same seeds at every step, so that what changes between sheets is the model.
            Request(
                case,
                derive_seed(self._seed, "validation", number, index),
                folder / f"prompt-{number}-image-{index}{self._method.family.sample_suffix}",
                config.validation_inference_steps,
            )
            for number, case in enumerate(self._cases)
            for index in range(config.num_validation_images)
        ]

    def _write_sheet(self, step: int) -> None:
        def write() -> None:
            made = (self._method.family.previews(request.path) for request in self._requests(step))
            rows = []
            for prompt, pictures, *_ in self._cases:
                given = [each for picture in pictures.values() for each in each_of(picture)]
                samples = list(islice(made, self._config.num_validation_images))
                # Images share a row, and the frames of each video have their own.
                for shown in samples if samples[0][1:] else [[sample[0] for sample in samples]]:
                    rows.append((prompt or f"step {step}", given + shown))
            sheet, path = contact_sheet(rows), self._folder(step) / SHEET
            try:
                with atomic_write(path) as scratch:
                    sheet.save(scratch, "PNG")
            except OSError as error:
                raise ShardtrainError(f"cannot write {path}: {error.strerror or error}") from error
            self._reporter.log_image(step, sheet)

        self._world.channel.on_main(write)
